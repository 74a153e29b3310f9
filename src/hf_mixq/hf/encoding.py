"""How a model reads its inputs and pools its outputs, as its side files say."""

import copy
import functools
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers import AutoProcessor, PreTrainedModel

from hf_mixq.hf.saved_config import add_stop_tokens
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq.core.task import Task
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq_spec.errors import MixqError, first_line
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure, is_other_sense
from hf_mixq.hf.model.tasks import pooling_of
from hf_mixq.hf.sources.origin import Origin, overlaid
from hf_mixq.hf.sources.side_files import PROCESSOR_FILES, TEMPLATE
from hf_mixq.hf.sources.tokenizers import load_tokenizer, require_sound_template, saved_files, stop_tokens


def with_pooling(structure: ModelStructure, model: PreTrainedModel, origin: Origin) -> ModelStructure:
    is_pooled = structure.task == Task.EMBEDDING
    return replace(structure, pooling=pooling_of(model.config, origin.side_files)) if is_pooled else structure


def encoder_for(runner: Runner, origin: Origin, given: Any, trust_remote_code: bool) -> Encoder:
    """`given` is the user's tokenizer or processor, its name, or None."""
    tokenizer = origin.tokenizer(trust_remote_code) if given is None else _given(origin, given, trust_remote_code)
    require_sound_template(tokenizer, origin.name)

    @functools.cache
    def processor() -> Any:
        if hasattr(given, "image_processor"):
            return given
        try:
            with origin.side_folder() as folder:
                return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (ImportError, OSError, ValueError) as error:
            raise MixqError(
                f"The dataset has images, but the processor of {origin.name} doesn't load: {first_line(error):.300} "
                "Install what it needs, or pass one as tokenizer=."
            ) from error

    model, task = runner.model, runner.structure.task
    has_processor = any(map(is_other_sense, runner.structure.modules)) and (
        hasattr(given, "image_processor") or bool(origin.side_files.keys() & PROCESSOR_FILES)
    )
    return Encoder(
        tokenizer,
        len(model.get_input_embeddings().get_parameter("weight")),
        task,
        reads_pairs=task == Task.SCORE and model.config.num_labels == 1,
        processor=processor if has_processor else None,
        keep=lambda tensor: runner.store.put(tensor).get,
        context=runner.context,
    )


def _given(origin: Origin, given: Any, trust_remote_code: bool) -> Any:
    is_name = isinstance(given, str | os.PathLike)
    tokenizer = load_tokenizer(given, trust_remote_code, given) if is_name else getattr(given, "tokenizer", given)
    if not tokenizer.chat_template:  # then a processor may have one
        inherited = overlaid(origin.side_files, saved_files(tokenizer), origin.config).get(TEMPLATE, b"").decode()
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = getattr(given, "chat_template", None) or inherited or None
    return tokenizer


def side_files(origin: Origin, encoder: Encoder, config: MixedQuantConfig) -> dict[str, bytes]:
    """The source's side files, with those of a given tokenizer or processor in place of its own."""
    if config.tokenizer is None:
        return origin.side_files
    of_processor = saved_files(config.tokenizer) if hasattr(config.tokenizer, "tokenizer") else {}
    return overlaid(origin.side_files, of_processor | saved_files(encoder.tokenizer), origin.config)


def follow_stop_tokens(model: PreTrainedModel, origin: Origin, encoder: Encoder, config: MixedQuantConfig) -> None:
    """A fine-tune's tokenizer may end a turn with a token at which its base never stopped."""
    if encoder.task != Task.TEXT or (config.tokenizer is None and origin.base is None):
        return
    before = None
    with suppress(MixqError):  # the base has no tokenizer of its own
        before = stop_tokens((origin.base or origin).tokenizer(config.trust_remote_code))
    if (tokens := stop_tokens(encoder.tokenizer)) != before:
        add_stop_tokens(model, tokens)
