"""Builds a small model with random weights that has every kind of block of a large one."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_mixq.hf.isolation import is_shortage
from hf_mixq.hf.model.auto import other_class
from hf_mixq.hf.model.settings import rope_switch, sliding_window
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.model.tasks import output_of
from hf_mixq.hf.model.usage import probe_ids
from hf_mixq.spec import MixqError, first_line

Fields = dict[str, Any]
SMALL = 10_000_000  # a copy with this few weights is cut no further
LARGEST = 400_000_000  # a copy with more weights than this is never run
VOCABULARY = 256
# Query and key weights are drawn larger than the rest: with evenly spread attention, a wrong rope or window would
# hardly show in the logits.
_ATTENTION_GAIN = 1.2
_QUERIES_OR_KEYS = re.compile(r"\.(q|k|qkv|q_b|kv_b|kv_a)_proj|query_key_value|c_attn")
_DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|depth|num_blocks|(en|de)coder_layers"
_WIDTH = r"hidden_size|n_embd|d_model|embed_dim"
_WITH_WIDTH = rf"{_WIDTH}|word_embed_proj_dim|lru_width|mamba_d_ssm|ple_embed_dim"
_WITH_WIDTH += r"|(\w+_)?n_?groups|n_head|\w*_heads|num_query_groups"
# Each of these cuts maps patterns for a config's fields to the largest value that those fields keep.
_FEWER_EXPERTS = {
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok|top_k_experts|moe_(k|top_?k)": 2,
    r"n_group|topk_group": 1,
}
_SMALLER_VOCABULARY = {r"\w*vocab_size\w*": VOCABULARY, r"(pad|bos|eos)_token_id": 1}
_THINNER = {
    r"hidden_size_per_layer_input": 32,
    r"ngram_vocab_size_base": VOCABULARY,
    r"split_ngram_parts": 2,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|(q|kv)_lora_rank": 128,
}


class NoMiniature(MixqError):
    """No way of shrinking the config gives a small model that runs."""


@dataclass(frozen=True)
class Cutting:
    """Says how to shrink a model, so that a short text is enough to compare a runtime's output with the copy's."""

    window: int | None = None  # a longer sliding window is shortened to this
    # If the rope's scaling changes at a longer text length than this, that length is lowered to about this one.
    rope_switch: int | None = None
    keeps_depth_and_vocabulary: bool = False
    finish: Callable[[Fields], Fields] = dict  # changes the language model's config once it has been cut


def miniature(model: PreTrainedModel, structure: ModelStructure, cutting: Cutting) -> PreTrainedModel:
    """Returns a small copy of the model, made by cutting down the sizes in its config.

    Config fields mean different things in different architectures, so each cut (fewer experts, fewer blocks and so on)
    is a guess. A cut is kept if the blocks still have every kind of parameter. If the result doesn't run, we try again,
    leaving out each cut in turn.
    """
    fields = _in_text(_float_fields(model), partial(_with_short_reach, model.config.get_text_config(), cutting))
    shape = _Shape(model, structure)
    cuts: list[Callable[[Fields], Fields]] = [partial(_at_most, _FEWER_EXPERTS)]
    if not cutting.keeps_depth_and_vocabulary:
        cuts += [shape.shallowest, partial(_at_most, _SMALLER_VOCABULARY)]
    cuts += [_smaller_towers, partial(_at_most, _THINNER)]
    problem = f"no cut brings it under {LARGEST:,} weights"
    for spared in (None, *cuts):
        small = fields
        for cut in cuts:
            if cut is not spared and shape.weights(small) > SMALL:
                smaller = cut(small)
                small = smaller if shape.is_kept(smaller) else small
        narrower = filter(shape.is_kept, _narrower(small)) if shape.weights(small) > SMALL else ()
        for candidate in (*narrower, small):
            if shape.weights(candidate) <= LARGEST:
                try:
                    return _filled(shape.build(_in_text(candidate, cutting.finish)))
                except Exception as error:  # each architecture fails in its own way on sizes that don't agree
                    if is_shortage(error):
                        raise
                    problem = first_line(error)
    raise NoMiniature(f"found no small copy of it that runs ({problem:.200})")


def whole_miniature(small: PreTrainedModel, stored: Mapping[str, Any]) -> PreTrainedModel | None:
    """Builds the multimodal model of the config `stored` around `small`, with small towers and without weights.

    Returns None unless `small` is the language model of such a config.
    """
    if small.config.get_text_config() is not small.config:
        return None
    whole = other_class(small, stored)
    if not whole:
        return None
    fields = _smaller_towers(_float_fields(whole)) | {"text_config": small.config.to_dict()}
    with torch.device("meta"):
        return type(whole)(type(whole.config).from_dict(fields))


def _float_fields(model: PreTrainedModel) -> Fields:
    fields = model.config.to_dict()
    fields.pop("quantization_config", None)
    return fields


class _Shape:
    """Builds models of the real one's class from changed configs, and compares them with it."""

    def __init__(self, model: PreTrainedModel, structure: ModelStructure) -> None:
        self._model = model
        self._structure = structure
        self._kinds = self._kinds_of(model)

    def build(self, fields: Fields) -> PreTrainedModel:
        config = type(self._model.config).from_dict(copy.deepcopy(fields))
        if not self._structure.tied:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return type(self._model)(config)

    def weights(self, fields: Fields) -> int:
        with torch.device("meta"):
            return int(self.build(fields).num_parameters())

    def is_kept(self, fields: Fields) -> bool:
        try:
            with torch.device("meta"):
                return self._kinds_of(self.build(fields)) >= self._kinds
        except Exception:  # a config class raises whatever its own checks run into
            return False

    def shallowest(self, fields: Fields) -> Fields:
        """Returns the config with the fewest blocks that still has every kind of parameter."""
        depth = self._structure.depth
        cut = (_in_text(fields, partial(_with_depth, depth=depth, kept=kept)) for kept in _DEPTHS if kept < depth)
        return next(filter(self.is_kept, cut), fields)

    def _kinds_of(self, model: PreTrainedModel) -> set[str]:
        blocks = model.get_submodule(self._structure.block_list).children()
        return {re.sub(r"\.\d+\.", ".", name) for block in blocks for name, _ in block.named_parameters()}


@torch.no_grad()
def _filled(model: PreTrainedModel) -> PreTrainedModel:
    """Draws weights that fp16 holds exactly, and that are large enough for a fault in any layer to show in logits."""
    for name, parameter in model.float().eval().named_parameters():
        if parameter.ndim >= 2:
            gain = _ATTENTION_GAIN if _QUERIES_OR_KEYS.search(name) else 0.6
            parameter.normal_(0, gain / max(parameter.shape[-1], 64) ** 0.5)
        elif not parameter.any():
            parameter.normal_(0, 0.02)
        parameter.copy_(parameter.half())
    for table in model.modules():
        if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
            table.weight[table.padding_idx] = 0  # some models zero this row whenever they are loaded
    ids = probe_ids(min(model.config.get_text_config().vocab_size, VOCABULARY))
    if not output_of(model(input_ids=ids, use_cache=False)).isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def _changed(fields: Fields, pattern: str, change: Callable[[int], int]) -> Fields:
    def apply(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [apply(item) for item in value]
        return change(value) if type(value) is int and value > 0 else value

    changed = dict(fields)
    for key, value in fields.items():
        if isinstance(value, dict):
            changed[key] = _changed(value, pattern, change)
        elif re.fullmatch(pattern, str(key)):
            changed[key] = apply(value)
    return changed


def _at_most(limits: Mapping[str, int], fields: Fields) -> Fields:
    for pattern, most in limits.items():
        fields = _changed(fields, pattern, partial(min, most))
    return fields


def _in_text(fields: Fields, change: Callable[[Fields], Fields]) -> Fields:
    text = fields.get("text_config")
    return fields | {"text_config": change(text)} if isinstance(text, dict) else change(fields)


def _with_short_reach(config: object, cutting: Cutting, fields: Fields) -> Fields:
    if cutting.window and sliding_window(config):
        fields = _at_most({"sliding_window": cutting.window}, fields)
    switch = rope_switch(config)
    if cutting.rope_switch and switch and switch > cutting.rope_switch:
        # The original and the extended context length shrink by the same factor, since LongRoPE uses their ratio.
        shrink = partial(_divided, switch // cutting.rope_switch)
        fields = _changed(fields, "(original_)?max_position_embeddings", shrink)
    return fields


def _with_depth(section: Fields, depth: int, kept: int) -> Fields:
    def cut(key: str, value: Any) -> Any:
        if re.fullmatch(_DEPTH, key) and value == depth:
            return kept
        is_list = isinstance(value, list | tuple)
        is_pattern = isinstance(value, str) and key.endswith("pattern")
        if (is_list or is_pattern) and len(value) == depth:  # it has an entry for each block
            return value[:kept]
        if is_list and re.search("layer|block|index", key) and all(type(item) is int for item in value):
            return [item for item in value if item < kept]
        if key == "per_layer_config" and isinstance(value, dict):
            return {index: entry for index, entry in value.items() if int(index) < kept}
        return value

    section = {key: cut(key, value) for key, value in section.items()}
    return _at_most({"num_kv_shared_layers": kept // 2, "moe_layer_end_index": kept - 1}, section)


def _stated(section: Fields, pattern: str) -> int:
    """Returns the first field whose name matches `pattern`, or else 1."""
    return next((value for key, value in section.items() if re.fullmatch(pattern, key)), 1)


def _smaller_towers(fields: Fields) -> Fields:
    return fields | {
        key: _with_depth(tower, _stated(tower, _DEPTH), 1)
        for key, tower in fields.items()
        if re.match("vision|audio", key) and isinstance(tower, dict)
    }


def _narrower(fields: Fields) -> Iterator[Fields]:
    """Yields narrower configs, the narrowest first. Heads keep their size, so their number falls with the width."""
    width = _stated(fields.get("text_config") or fields, _WIDTH)
    for factor in range(width // 128, 1, -1):
        if width % (32 * factor) == 0:
            yield _in_text(fields, partial(_changed, pattern=_WITH_WIDTH, change=partial(_divided, factor)))


def _divided(factor: int, value: int) -> int:
    return max(value // factor, 1)
