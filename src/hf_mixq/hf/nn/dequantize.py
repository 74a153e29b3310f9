"""Dequantizes packed weights.

On CUDA a Triton kernel does the work, once a test has shown that it gives the same results as torch for that scheme.
"""

import torch
from torch import Tensor

from hf_mixq.quant import BitPacking, Packed
from hf_mixq.quant.types.ternary import TritPacking
from hf_mixq.utils.devices import kernel_works

_PROBED_ROWS = 160
_trusted: dict[tuple[object, ...], bool] = {}


def plain(packed: Packed, dtype: torch.dtype, rows: range) -> Tensor:
    if len(rows) == packed.size[0] or packed.codes.ndim > 2:
        return packed.matrix()[..., rows.start : rows.stop, :].dequantize().to(dtype)
    chosen = torch.arange(rows.start, rows.stop, device=packed.codes.device)
    return packed.packing.unpack(packed.parts, packed.scheme, chosen).dequantize().to(dtype)


def _kernel(packed: Packed, dtype: torch.dtype, rows: range) -> Tensor:
    from hf_mixq.hf.nn.dequantize_triton import dequantize

    return dequantize(packed, dtype, rows)


def is_trusted(packed: Packed, dtype: torch.dtype) -> bool:
    def matches() -> bool:
        rows = range(min(_PROBED_ROWS, packed.size[0]))
        expected = plain(packed, dtype, rows).float()
        return bool((_kernel(packed, dtype, rows) - expected).norm() <= 0.01 * expected.norm())

    key = (packed.scheme, packed.packing, dtype, packed.codes.device)
    if key not in _trusted:
        _trusted[key] = kernel_works("Triton", matches, "packed layers are slower")
    return _trusted[key]


def dequantized(packed: Packed, dtype: torch.dtype, rows: range | None = None) -> Tensor:
    """Returns the float weights of `rows`, or of all rows, as [..., rows, columns]."""
    is_fast = (
        packed.codes.is_cuda and isinstance(packed.packing, BitPacking | TritPacking) and is_trusted(packed, dtype)
    )
    return (_kernel if is_fast else plain)(packed, dtype, rows or range(packed.size[0]))
