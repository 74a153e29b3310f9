"""How a model reads its inputs and pools its outputs, as its side files say."""

import functools
import os
from dataclasses import replace
from typing import Any

from transformers import AutoProcessor, PreTrainedModel

from hf_mixq.core.task import Task
from hf_mixq.data.encoder import Encoder
from hf_mixq.errors import MixqError, first_line
from hf_mixq.model.runner import Runner
from hf_mixq.model.structure import ModelStructure, is_other_sense
from hf_mixq.model.tasks import pooling_of
from hf_mixq.sources.origin import Origin, is_one_of, load_tokenizer


def with_pooling(structure: ModelStructure, model: PreTrainedModel, origin: Origin) -> ModelStructure:
    is_pooled = structure.task == Task.EMBEDDING
    return replace(structure, pooling=pooling_of(model.config, origin.companions)) if is_pooled else structure


def encoder_for(runner: Runner, origin: Origin, given: Any, trust_remote_code: bool) -> Encoder:
    """`given` is the user's tokenizer or processor, its name, or None."""
    if isinstance(given, str | os.PathLike):
        tokenizer = load_tokenizer(given, trust_remote_code)
    else:
        tokenizer = origin.tokenizer(trust_remote_code) if given is None else getattr(given, "tokenizer", given)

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
        hasattr(given, "image_processor") or any(is_one_of(name, ["*processor*.json"]) for name in origin.companions)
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
