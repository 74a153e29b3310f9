"""Opens a model by name for the command line and the planner, with one clear error for each way to fail."""

import itertools
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from hf_mixq.errors import MixqError
from hf_mixq.model.key_mapping import original_conversions
from hf_mixq.utils.io import read_json

HUB_OPTIONS = ("revision", "token", "trust_remote_code", "cache_dir", "local_files_only", "subfolder")


@contextmanager
def explained(name: object, *other_errors: type[Exception]) -> Iterator[None]:
    caught: tuple[type[Exception], ...] = (OSError, ValueError, SafetensorError, *other_errors)
    try:
        yield
    except caught as error:
        if not other_errors and _is_ours(error):
            raise
        if "trust_remote_code" in str(error):
            raise MixqError(f"{name} needs its own code. If you trust it, pass --trust-remote-code.") from error
        if "no file named" in str(error) or "does not appear to have a file named model" in str(error):
            raise MixqError(f"{name} has no safetensors weights, and hf-mixq reads no other kind.") from error
        raise MixqError(f"Could not load {name}: {' '.join(str(error).split()) or repr(error):.400}") from error


def _is_ours(error: BaseException) -> bool:
    """Loading calls back into hf-mixq, whose own faults must not be put down to the user's files."""
    packages = [frame.f_globals["__name__"].partition(".")[0] for frame, _ in traceback.walk_tb(error.__traceback__)]
    inner = itertools.dropwhile(lambda package: package != "transformers", packages)
    return "hf_mixq" in inner


def read_config(name: str | Path, **options: Any) -> PreTrainedConfig:
    config_file = os.path.join(name, options.get("subfolder") or "", "config.json")
    if not os.fspath(name):
        raise MixqError("The model's name is empty. Give a model's folder or its Hub id.")
    if os.path.exists(name):
        if not os.path.isfile(config_file):
            raise MixqError(f"{name} is not a model folder: it has no config.json. Check the path.")
        read_json(Path(config_file))  # names the line of a fault, which Transformers doesn't
    elif str(name).startswith((".", "/", "~")) or str(name).count("/") > 1:
        raise MixqError(f"{name} is not there. Give a model's folder or its Hub id.")
    hub = {key: value for key, value in options.items() if key in HUB_OPTIONS}
    with explained(name, Exception):  # a config class raises whatever its own checks run into
        return AutoConfig.from_pretrained(name, **{"trust_remote_code": False, **hub})


def refuse_encoder_decoder(config: Mapping[str, Any], name: object) -> None:
    """AutoModelForCausalLM takes some of these for their decoder alone, and changes the config to match."""
    if config.get("is_encoder_decoder"):
        raise MixqError(f"{name} is an encoder-decoder model. hf-mixq quantizes causal language models only.")


def auto_class(config: PreTrainedConfig) -> Any:
    """The class that keeps a multimodal model whole."""
    refuse_encoder_decoder(config.to_dict(), f"A {config.model_type} model")
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "text_config"):
        return AutoModelForImageTextToText
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
        raise MixqError(f"A {config.model_type} model is no causal language model, which is what hf-mixq quantizes.")
    return AutoModelForCausalLM


def has_own_code(model: PreTrainedModel) -> bool:
    """If so, the user has trusted it, or it would not be running."""
    return type(model).__module__.startswith(f"{TRANSFORMERS_DYNAMIC_MODULE_NAME}.")


def open_model(name: str | Path, **options: Any) -> PreTrainedModel:
    loader = auto_class(options.get("config") or read_config(name, **options))
    try:
        with original_conversions():
            return loader.from_pretrained(name, **{"trust_remote_code": False, "use_safetensors": True, **options})
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise MixqError(f"The weights of {name} don't have the shapes that its config.json gives.") from error


def empty_model(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """The architecture without any weights."""
    with torch.device("meta"):
        dtype = config.dtype or torch.float32
        return auto_class(config).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
