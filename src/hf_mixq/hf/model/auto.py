"""Opens a model by name for the command line and `plan`, with one clear error for each way to fail."""

import copy
import itertools
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from hf_mixq.hf.internals import optional_file, original_conversions
from hf_mixq.hf.model.tasks import KINDS, Task, is_encoder
from hf_mixq.spec import MixqError
from hf_mixq.utils import read_json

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
            raise MixqError(
                f"{name} has no weights as safetensors or pytorch_model.bin, the kinds that hf-mixq reads."
            ) from error
        raise MixqError(f"Could not load {name}: {' '.join(str(error).split()) or repr(error):.400}") from error


def _is_ours(error: BaseException) -> bool:
    """Tells whether the error came from a call back into hf-mixq, so that the user's files aren't blamed for it."""
    packages = [frame.f_globals["__name__"].partition(".")[0] for frame, _ in traceback.walk_tb(error.__traceback__)]
    inner = itertools.dropwhile(lambda package: package != "transformers", packages)
    return "hf_mixq" in inner


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in HUB_OPTIONS and key != "trust_remote_code"}


def has_file(name: str | Path, file: str, **hub: Any) -> bool:
    """Tells whether the model has the file. For a model on the Hub, this downloads the file."""
    try:
        return optional_file(name, file, **hub) is not None
    except (OSError, ValueError):  # a bad name is reported later, when `read_config` opens the model
        return False


def read_config(name: str | Path, **options: Any) -> PreTrainedConfig:
    config_file = os.path.join(name, options.get("subfolder") or "", "config.json")
    if not os.fspath(name):
        raise MixqError("The model's name is empty. Give a model's folder or its Hub id.")
    if os.path.exists(name):
        if not os.path.isfile(config_file):
            raise MixqError(f"{name} is not a model folder: it has no config.json. Check the path.")
        read_json(Path(config_file))  # on invalid JSON our error gives the line, which Transformers' doesn't
    elif str(name).startswith((".", "/", "~")) or str(name).count("/") > 1:
        raise MixqError(f"{name} is not there. Give a model's folder or its Hub id.")
    hub = {key: value for key, value in options.items() if key in HUB_OPTIONS}
    with explained(name, Exception):  # a config class raises whatever its own checks run into
        return AutoConfig.from_pretrained(name, **{"trust_remote_code": False, **hub})


def refuse_encoder_decoder(config: Mapping[str, Any], name: object) -> None:
    """Refuses an encoder-decoder model.

    AutoModelForCausalLM would load just the decoder of some such models, and change the config to match.
    """
    if config.get("is_encoder_decoder"):
        raise MixqError(f"{name} is an encoder-decoder model. {KINDS}")


def stated_task(name: str | Path, task: Task | None = None, **options: Any) -> Task | None:
    """Returns `task`, or else the embedding task if sentence-transformers' modules.json is beside the weights."""
    return task or (Task.EMBEDDING if has_file(name, "modules.json", **hub_options(options)) else None)


def auto_class(config: PreTrainedConfig, task: Task | None = None) -> Any:
    """Returns the Auto class for the model's task. For a multimodal model, it is the one that loads the towers too."""
    refuse_encoder_decoder(config.to_dict(), f"A {config.model_type} model")
    quantization = getattr(config, "quantization_config", None)
    ours = quantization.get("hf_mixq") if isinstance(quantization, dict) else None
    named = " ".join(config.architectures or ())
    kind = type(config)
    if isinstance(ours, dict):
        task = ours.get("task", Task.TEXT)
    elif "ForSequenceClassification" in named:
        task = Task.SCORE
    elif task is None and is_encoder(config) and kind in MODEL_MAPPING and not re.search("CausalLM|LMHead", named):
        if other := re.search(r"\w+For(?!MaskedLM|PreTraining)\w+", named):
            raise MixqError(f"The model is a {other[0]}. {KINDS}")
        task = Task.EMBEDDING
    if task in (Task.EMBEDDING, Task.SCORE):
        return AutoModel if task == Task.EMBEDDING else AutoModelForSequenceClassification
    if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "text_config"):
        return AutoModelForImageTextToText
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
        raise MixqError(f"A {config.model_type} model is no causal language model. {KINDS}")
    return AutoModelForCausalLM


def has_own_code(model: PreTrainedModel) -> bool:
    """Tells whether the model runs remote code. If so, the user has trusted it, or it would not be running."""
    return type(model).__module__.startswith(f"{TRANSFORMERS_DYNAMIC_MODULE_NAME}.")


def open_model(name: str | Path, task: Task | None = None, **options: Any) -> PreTrainedModel:
    loader = auto_class(options.get("config") or read_config(name, **options), stated_task(name, task, **options))
    # With `use_safetensors` unset, Transformers asks the Hub to convert a repository that has only pickled weights.
    safe = ["model.safetensors", "model.safetensors.index.json"]
    pickled = ["pytorch_model.bin", "pytorch_model.bin.index.json"]
    weights_file = next((file for file in safe + pickled if has_file(name, file, **hub_options(options))), None)
    # On a GPU it would also fetch kernels from the Hub, which fails offline.
    options = {"use_safetensors": weights_file not in pickled, "use_kernels": False, **options}
    try:
        with original_conversions():
            return loader.from_pretrained(name, **{"trust_remote_code": False, **options})
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise MixqError(f"The weights of {name} don't have the shapes that its config.json gives.") from error


def empty_model(config: PreTrainedConfig, trust_remote_code: bool = False, loader: Any = None) -> PreTrainedModel:
    """Builds the model on the meta device, without any weights."""
    with torch.device("meta"):
        dtype = config.dtype or torch.float32
        return (loader or auto_class(config)).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def opens_both_ways(stored_config: Mapping[str, Any]) -> bool:
    """Tells whether AutoModelForCausalLM opens this multimodal checkpoint, as its language model alone."""
    if "text_config" not in stored_config or stored_config.get("model_type") not in CONFIG_MAPPING:
        return False
    config_class = CONFIG_MAPPING[stored_config["model_type"]]
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
    return causal not in (None, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(config_class, causal))


def other_class(model: PreTrainedModel, stored_config: Mapping[str, Any]) -> PreTrainedModel | None:
    """Builds, without weights, the other class that can open a multimodal checkpoint, or returns None.

    For the whole multimodal model, that is its language model alone. For the language model, it is the whole model.
    """
    text = model.config.get_text_config()
    if text is not model.config:
        config = model.config if opens_both_ways(stored_config) else text
        is_known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        return empty_model(copy.deepcopy(config), loader=AutoModelForCausalLM) if is_known else None
    if "text_config" not in stored_config or stored_config.get("model_type") not in CONFIG_MAPPING:
        return None
    whole = CONFIG_MAPPING[stored_config["model_type"]].from_dict(copy.deepcopy(dict(stored_config)))
    is_known = type(whole) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return empty_model(whole, loader=AutoModelForImageTextToText) if is_known else None
