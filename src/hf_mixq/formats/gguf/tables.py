"""Qwen4-Exp's table of n-grams. It is too large for a working copy, so it is rounded to nearest as it is saved."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hf_mixq.formats.gguf.files import GgufModel
from hf_mixq.formats.gguf.placement import Template
from hf_mixq.hf.model.structure import ModelStructure, block_tables
from hf_mixq.quant import QTensor, Scheme, round_to_nearest

TABLE = "per_layer_token_embd.weight"
LAZY_BYTES = 4 << 30  # llama.cpp leaves a larger one on the disk, and reads the rows that it needs


def has_table(structure: ModelStructure, model: nn.Module, gguf: GgufModel) -> bool:
    return TABLE in gguf.tensors and len(block_tables(structure, model)) == 1


def to_nearest(rows: Tensor, scheme: Scheme) -> QTensor:
    """Rounds each row by itself, so some rows give the same values as they do in the whole matrix."""
    return round_to_nearest(rows, scheme, torch.ones(rows.shape[-1], device=rows.device))


def rounded_tables(template: Template, model: nn.Module) -> dict[str, Callable[[Tensor], Tensor]]:
    """Returns, by the table's module, what the saved file will make of the rows that it looks up."""
    scheme = template.fixed.get(TABLE)
    if scheme is None:
        return {}

    def as_saved(rows: Tensor) -> Tensor:
        return to_nearest(rows.flatten(0, -2).float(), scheme).dequantize().view_as(rows).to(rows.dtype)

    return dict.fromkeys(block_tables(template.structure, model), as_saved)
