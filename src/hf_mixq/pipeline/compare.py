"""Judges any saved checkpoint against its float base."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_mixq.checkpoint.gguf_check import fetch_gguf
from hf_mixq.checkpoint.load import ForeignFormat, load
from hf_mixq.core.task import Task
from hf_mixq.data.load import require_dataset
from hf_mixq.errors import MixqError, first_line
from hf_mixq.evaluation.data import held_out
from hf_mixq.evaluation.gguf import as_candidate
from hf_mixq.evaluation.reference import Reference
from hf_mixq.model.activation_cache import ActivationCache
from hf_mixq.model.auto import auto_class, explained, open_model, read_config
from hf_mixq.model.precision import in_fp32
from hf_mixq.model.runner import Runner
from hf_mixq.model.structure import find_structure, outline
from hf_mixq.pipeline.context import fitted_length
from hf_mixq.pipeline.encoding import encoder_for, with_pooling
from hf_mixq.sources.loading import base_of, open_source
from hf_mixq.sources.origin import coding_of, quantization_of
from hf_mixq.utils.cpu_matmul import fast_matmuls
from hf_mixq.utils.gguf_files import GgufModel


@torch.no_grad()
@fast_matmuls()
def compare(
    checkpoint: str,
    base: str,
    *,
    dataset: Any = None,
    column: str | None = None,
    samples: int | None = None,
    seq_len: int = 512,
    tokenizer: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    if dataset is not None:
        require_dataset(dataset, "eval_dataset")
    _, plain, plain_options = base_of(base, **options)
    ours, gguf = read_config(plain, **plain_options), fetch_gguf(checkpoint)
    candidate_file, theirs = gguf and GgufModel.open(gguf), ours if gguf else read_config(checkpoint, **options)
    coding_of(ours.to_dict(), f"The base, {base},")
    auto_class(ours)  # refuses a kind of model that can't be compared, before any weights load
    if ours.get_text_config().vocab_size != theirs.get_text_config().vocab_size:
        raise MixqError(f"{checkpoint} and {base} have different vocabularies. Give the model that it was made from.")
    store = ActivationCache()
    # The checkpoint knows what it was quantized as, where its base could be opened as several things.
    made_for = (quantization_of(theirs.to_dict()).get("hf_mixq") or {}).get("task")
    model, source = open_source(base, made_for and Task(made_for), **options)
    runner = Runner(model, with_pooling((find_structure if gguf else outline)(model), model, source.origin), store)
    encoder = encoder_for(runner, source.origin, tokenizer, options.get("trust_remote_code", False))
    text = held_out(dataset, encoder, column, fitted_length(seq_len, runner.context), samples, runner.context)
    if candidate_file:
        shipped = as_candidate(runner := in_fp32(runner), candidate_file, base)
        return Reference(runner, text).judge(runner, *shipped)
    candidate = _open_candidate(
        checkpoint, any(hasattr(theirs, key) for key in ("quantization_config", "quantization")), options
    )
    if (structure := replace(outline(candidate), pooling=runner.structure.pooling)).task != runner.structure.task:
        raise MixqError(
            f"{checkpoint} is a {type(candidate).__name__}, but {base} a {type(model).__name__}. Give its own base."
        )
    return Reference(runner, text).judge(in_fp32(Runner(candidate, structure, store)))


def _open_candidate(name: str, is_quantized: bool, options: dict[str, Any]) -> PreTrainedModel:
    """With our modules if they can read it, which is exact and fast, and otherwise as Transformers would."""
    if is_quantized:
        try:
            return load(name, **{"dtype": "auto", **options})
        except ForeignFormat:
            if hasattr(read_config(name, **options), "quantization"):  # MLX, which Transformers doesn't read either
                raise
    try:
        with explained(name):
            model, info = open_model(name, output_loading_info=True, **options)
    except ImportError as error:
        raise MixqError(f"Could not load {name}: {first_line(error)}") from error
    if info["missing_keys"]:
        raise MixqError(f"{name} loads without {sorted(info['missing_keys'])[0]}, so it would run on random weights.")
    return model
