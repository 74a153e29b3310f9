"""auto-round's Triton kernel, used for each scheme only after it has matched plain dequantization."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from hf_mixq.core.scheme import WORD, Scheme
from hf_mixq.errors import first_line, warn

_WIDTHS = (2, 4, 8)
_trusted: dict[tuple[Scheme, torch.dtype, torch.device], bool] = {}


def _triton(inputs: Tensor, parts: Mapping[str, Tensor], scheme: Scheme) -> Tensor:
    from auto_round_extension.triton.triton_utils_zp.dequant import quant_matmul_248

    groups = torch.arange(inputs.shape[1], dtype=torch.int32, device=inputs.device) // scheme.group_size
    return quant_matmul_248(inputs, parts["qweight"], parts["scales"], parts["qzeros"], groups, scheme.bits)


def multiply(inputs: Tensor, parts: Mapping[str, Tensor], scheme: Scheme, plain: Callable[[Tensor], Tensor]) -> Tensor:
    """`parts` are in the GPTQ layout, and `plain` is the reference and the fallback."""
    # The kernel reads whole words of zero points, and whole blocks of weights, without checking for the end.
    if scheme.bits not in _WIDTHS or parts["scales"].shape[1] % WORD or inputs.requires_grad:
        return plain(inputs)
    key = (scheme, inputs.dtype, inputs.device)
    if key not in _trusted:
        probe = torch.linspace(-1, 1, inputs.shape[1], device=inputs.device).to(inputs.dtype)[None]
        try:
            expected = plain(probe).float()
            _trusted[key] = bool((_triton(probe, parts, scheme) - expected).norm() <= 0.02 * expected.norm())
        except Exception as error:  # Triton can fail at import, while compiling or at launch, each in its own way
            warn(f"The Triton kernel is unusable ({first_line(error)}), so packed layers run on the slower plain path.")
            _trusted[key] = False
    return _triton(inputs, parts, scheme) if _trusted[key] else plain(inputs)
