"""The float model, opened for work: what every stage reads, and none changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel

from hf_mixq.stages.calibration.statistics import Needs
from hf_mixq.api.config import MixedQuantConfig, rules_of
from hf_mixq.core.task import Task
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq_spec.errors import MixqError, listing, warn
from hf_mixq.formats import FORMATS
from hf_mixq.formats.gguf.format import Template
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.auto import refuse_encoder_decoder
from hf_mixq.hf.model.finite import require_finite_weights
from hf_mixq.hf.model.key_mapping import KeyMapping, as_stored, map_keys
from hf_mixq.hf.model.memory import device_reserve
from hf_mixq.hf.model.offload import compute_device
from hf_mixq.hf.model.probe import as_observed, probe_ids
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure, context_length, find_structure, is_tower
from hf_mixq.hf.model.verify import verified
from hf_mixq.hf.encoding import encoder_for, follow_stop_tokens, with_pooling
from hf_mixq.publish.card_merge import CARD, split_card
from hf_mixq.stages.rounding.rounders import get_rounder
from hf_mixq.hf.sources import WeightSource
from hf_mixq.utils.cache import cache_root
from hf_mixq.utils.distributed import ProcessGroup
from hf_mixq.utils.io import fingerprint, require_writable


@dataclass(frozen=True)
class FloatModel:
    runner: Runner
    source: WeightSource
    names: KeyMapping
    encoder: Encoder
    seq_len: int
    identity: str  # stands for the weights, and for everything else that decides what the model computes
    cache: Path
    group: ProcessGroup
    template: Template | None = None  # for a GGUF file


def open_context(
    model: PreTrainedModel, config: MixedQuantConfig, source: WeightSource, group: ProcessGroup
) -> FloatModel:
    """Refuses a model that lacks weights or a tokenizer, or whose blocks can't be replayed."""
    refuse_encoder_decoder(source.origin.config, source.origin.name)
    names = map_keys(model, source.tensors)
    if missing := names.absent(model):
        raise MixqError(f"{source.origin.name} lacks {listing(missing, 3)}, which would be random. Download it again.")
    structure = with_pooling(as_stored(find_structure(model), names), model, source.origin)
    names = as_saved(names, model, structure.task, config)
    try:
        split_card(source.origin.side_files.get(CARD, b"").decode(errors="replace"))  # ours inherits its licence
    except MixqError as error:
        raise MixqError(f"{source.origin.name}: its {error}") from error
    require_writable(cache := cache_root(config.cache_dir))
    cache.mkdir(parents=True, exist_ok=True)
    devices = set(map(compute_device, model.get_submodule(structure.block_list).children()))
    runner = Runner(model, structure, ActivationCache(cache, max(map(reserve_for(model, structure, config), devices))))
    seq_len = fitted_length(config.seq_len, runner.context)
    encoder = encoder_for(runner, source.origin, config.tokenizer, config.trust_remote_code)
    require_finite_weights(model, names.unloaded)
    structure = as_observed(structure, verified(runner, probe_ids(encoder.vocabulary, seq_len)))
    follow_stop_tokens(model, source.origin, encoder, config)
    runner = Runner(model, structure, runner.store)
    settings = {**model.config.to_dict(), "quantization_config": None, "_name_or_path": None}
    arithmetic = (model.dtype, runner.device.type, torch.__version__, transformers.__version__)
    identity = fingerprint(source.fingerprint, type(model).__name__, structure.pooling, settings, arithmetic)
    return FloatModel(runner, source, names, encoder, seq_len, identity, cache, group)


def as_saved(names: KeyMapping, model: PreTrainedModel, task: Task, config: MixedQuantConfig) -> KeyMapping:
    """With only those of the tensors that the model doesn't load which the checkpoint will keep."""
    if task == Task.SCORE:  # without the head of the language model that it was made from
        names = replace(names, unloaded=[one for one in names.unloaded if one.key.startswith(model.base_model_prefix)])
    # Older checkpoints store each block's causal mask, which no runtime reads, and which can outweigh its weights.
    masks = {one.key for one in names.unloaded if len(one.shape) == 4 and one.shape[:2] == (1, 1) and "bias" in one.key}
    names = replace(names, unloaded=[one for one in names.unloaded if one.key not in masks])
    format = FORMATS[rules_of(config).runtime.formats[0]]
    if not format.keeps_spare_blocks:
        names = replace(names, unloaded=[one for one in names.unloaded if is_tower(one.key)])
    return names


def reserve_for(
    model: PreTrainedModel, structure: ModelStructure, config: MixedQuantConfig
) -> Callable[[torch.device], int]:
    text, for_gptq = model.config.get_text_config(), get_rounder(config.rounding).needs is Needs.HESSIANS
    seq_len = min(config.seq_len, context_length(text) or config.seq_len)
    return partial(device_reserve, structure, text, seq_len, model.dtype, for_gptq)


def fitted_length(seq_len: int, context: int | None) -> int:
    if context and seq_len > context:
        warn(f"seq_len={seq_len} is past the model's context; using {context}.")
    return min(seq_len, context or seq_len)
