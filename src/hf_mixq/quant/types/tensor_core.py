"""The types that tensor cores multiply directly, together with rounded activations: FP8, INT8, NVFP4 and MXFP4."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_mixq.quant import activations
from hf_mixq.quant.activations import FP8_BLOCK, MXFP4_GROUP, NVFP4_GROUP, NVFP4_RANGE
from hf_mixq.quant.levels import Levels
from hf_mixq.quant.minifloat import FP4, FP8, INT8, Int8, Minifloat, power_of_two
from hf_mixq.quant.qtensor import QTensor
from hf_mixq.quant.scheme import Grid, NamedType, Packing, Params, Peaks, Scheme, piece_size
from hf_mixq.quant.tensors import best_of, padded
from hf_mixq.quant.types.tensor_core_packing import BytePacking, NibblePacking

_ALIGNMENT = 16  # the 8-bit kernels need the number of inputs to be a multiple of this
# The scales that the fit tries, as a half-open range of FP8 codes. They count from the code of the scale that maps a
# group's largest weight to 6, FP4's largest value. About five codes higher, that weight maps to 4.
_NVFP4_TRIES = (-2, 7)
_MXFP4_TRIES = (-1, 2)
_ROOM = 3  # headroom above a tensor's largest weight: compensation moves weights, and the search widens scales


@dataclass(frozen=True, kw_only=True)
class TensorCoreType(NamedType):
    """A weight is a number of the type `element`, times a scale.

    If the type has `outer_scales`, they are its last parameter. A stored scale for the inputs is their last column.
    """

    element: Minifloat | Int8

    trainable = 0
    is_searched = False

    def __str__(self) -> str:
        is_usual = self.inputs == next(usual.inputs for usual in TYPES if usual.name == self.name)
        return self.name + ("" if is_usual else ", static inputs" if self.inputs else ", weights only")

    @property
    def precision(self) -> float:
        return 5.8 if self.element == FP8 else self.bits

    @property
    def levels(self) -> Levels:
        return self.element


@dataclass(frozen=True, kw_only=True)
class EightBit(TensorCoreType):
    """An FP8 or INT8 type, with a scale for each row or for each square block."""

    by_block: bool = False

    @property
    def packing(self) -> Packing:
        return BytePacking(self.has_input_scale, block=FP8_BLOCK if self.by_block else 0)

    def scaled_together(self, columns: int) -> int:
        return columns if self.element == INT8 else 1

    def outer_scales(self, weight: Tensor, peaks: Peaks | None, importance: Tensor | None = None) -> Tensor:
        if self.by_block:
            groups = weight.abs().unflatten(-1, (-1, FP8_BLOCK)).amax(-1)
            blocks = padded(groups, FP8_BLOCK, -2).unflatten(-2, (-1, FP8_BLOCK)).amax(-2)
            largest = blocks.repeat_interleave(FP8_BLOCK, -2)[..., : weight.shape[-2], :]
        else:
            largest = weight.abs().amax(-1, keepdim=True)
        steps = largest.float().clamp_min(1e-30) / (self.element.largest - 0.5)
        # Transformers casts scales to the model's dtype, and DeepGEMM on Blackwell rounds them to powers of two.
        # The scales are chosen so that those casts are exact.
        if self.element == INT8:
            return (steps * (1 + 2**-8)).bfloat16().float()
        least = 2 * power_of_two(steps)
        if self.by_block or importance is None:
            return least
        # A larger scale costs a float type no precision, but moves its grid, so several are worth trying.
        # With three mantissa bits in the scale, its products with FP8 values are exact in bf16.
        tries = []
        for step in range(8):
            scale = least * (1 + step / 8)
            error = (FP8.round_(weight / scale).mul_(scale) - weight).square_() @ importance[..., None]
            tries.append((-error, scale))
        return best_of(tries)[0]

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        return ()

    def group_scales(self, params: Params) -> Grid:
        return (params[0][..., :-1],) if self.has_input_scale else params


@dataclass(frozen=True, kw_only=True)
class FourBit(TensorCoreType):
    """Its first parameter is each group's scale as a byte: FP8 in NVFP4, and a power of two in MXFP4."""

    fits_late = reads_peaks = True

    @property
    def has_tensor_scale(self) -> bool:
        return self.group_size == NVFP4_GROUP

    @property
    def packing(self) -> Packing:
        return NibblePacking(self.has_input_scale, self.has_tensor_scale)

    def outer_scales(self, weight: Tensor, peaks: Peaks | None, importance: Tensor | None = None) -> Tensor | None:
        """Returns NVFP4's scale for the whole tensor, followed by any scale for the inputs. MXFP4 has neither.

        The tensor's scale is a power of two, so that every weight is exact in the bf16 that loaders unpack to.
        """
        if not self.has_tensor_scale:
            return None
        largest = weight.abs().amax().float() if peaks is None else peaks.weight.to(weight.device)
        scales = [power_of_two(largest.clamp_min(1e-20) * (2 * _ROOM / NVFP4_RANGE))]
        if self.has_input_scale:
            scales.append(torch.ones_like(largest) if peaks is None else NVFP4_RANGE / peaks.inputs.to(largest))
        return torch.stack(scales).expand(*weight.shape[:-1], -1)

    def holds(self, released: Scheme) -> bool:
        return isinstance(released, FourBit) and released.group_size == self.group_size

    def holding(self, matrix: QTensor) -> QTensor:
        """The result lacks any scale for the inputs, which only calibration can give."""
        return replace(matrix, scheme=self)

    def _scales(self, codes: Tensor) -> Tensor:
        return FP8.values(codes) if self.has_tensor_scale else (codes.float() - 127).exp2()

    def fit(self, groups: Tensor, emphasis: Tensor | None) -> Params:
        """Tries the storable scales around the one that fits each group's largest weight, and keeps the best."""
        groups = groups.float().contiguous()
        largest = groups.abs().amax(-1, keepdim=True)
        if self.has_tensor_scale:
            plain = FP8.codes(FP8.round_(largest / FP4.largest))
            tries = _NVFP4_TRIES
            limits = (1, 126)
        else:
            plain = (power_of_two(largest).log2() + 125).round_()
            tries = _MXFP4_TRIES
            limits = (1, 254)
        offsets = torch.arange(*tries if emphasis is not None else (1,), device=groups.device)
        codes = (plain + offsets.view(-1, *[1] * groups.ndim)).clamp_(*limits)
        errors = []
        for scales in self._scales(codes).split(max(1, piece_size(groups) // groups.numel())):
            squares = FP4.round_(groups / scales).mul_(scales).sub_(groups).square_()
            errors.append((squares if emphasis is None else squares.mul_(emphasis)).sum(-1))
        return (codes[..., 0].gather(0, torch.cat(errors).min(0, keepdim=True).indices)[0].to(torch.uint8),)

    def group_scales(self, params: Params) -> Grid:
        return (self._scales(params[0]) * (params[1][..., :1] if self.has_tensor_scale else 1),)


_NVFP4 = FourBit(4, NVFP4_GROUP, name="NVFP4", element=FP4, inputs=activations.NVFP4_INPUTS)
TYPES: tuple[TensorCoreType, ...] = (
    EightBit(8, _ALIGNMENT, name="FP8", element=FP8, inputs=activations.FP8_TOKENS),
    EightBit(8, FP8_BLOCK, name="FP8_BLOCK", element=FP8, inputs=activations.FP8_GROUPS, by_block=True),
    EightBit(8, _ALIGNMENT, name="W8A8", element=INT8, inputs=activations.INT8_TOKENS),
    _NVFP4,
    replace(_NVFP4, name="NVFP4A16", inputs=None),
    FourBit(4, MXFP4_GROUP, name="MXFP4", element=FP4, inputs=activations.MXFP4_INPUTS),
)
