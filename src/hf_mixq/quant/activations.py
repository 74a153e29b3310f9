"""Rounds a layer's inputs as a kernel does before it multiplies them, and as compressed-tensors simulates it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.minifloat import FP4, FP8, INT8, Int8, Minifloat, power_of_two
from hf_mixq.quant.tensors import padded

NVFP4_GROUP = 16
MXFP4_GROUP = 32
FP8_BLOCK = 128
_HOST_PIECE = 1 << 16
NVFP4_RANGE = FP8.largest * FP4.largest  # the largest product of an FP4 value and its group's FP8 scale


@dataclass(frozen=True)
class Activations:
    element: Minifloat | Int8
    group_size: int = 0  # how many inputs share a scale; 0 for a whole token
    is_static: bool = False  # whether the checkpoint holds a scale for the whole tensor

    def round(self, inputs: Tensor, scale: Tensor | None = None) -> Tensor:
        """Rounds with the stored `scale`, or else with one computed from `inputs`. Gradients pass straight through."""
        if not inputs.numel():
            return inputs
        rows = inputs.detach().float()
        if self.element == FP4 and self.is_static and scale is None:
            scale = NVFP4_RANGE / rows.abs().max().clamp_min(1e-30)
        if scale is None or scale.numel() == 1:  # a CPU rounds the rows in pieces that stay in its cache
            size = max(_HOST_PIECE // rows.shape[-1], 1) if rows.is_cpu else rows.numel()
            rounded = torch.cat([self._rounded(piece, scale) for piece in rows.flatten(0, -2).split(size)]).view_as(
                rows
            )
        else:
            rounded = self._rounded(rows, scale)
        if inputs.requires_grad:
            return inputs + (rounded - inputs).detach().to(inputs.dtype)
        return rounded.to(inputs.dtype)

    def _rounded(self, rows: Tensor, scale: Tensor | None) -> Tensor:
        columns = rows.shape[-1]
        size = self.group_size or columns
        groups = padded(rows, size).unflatten(-1, (-1, size))  # if the file pads the layer, the added inputs are zeros
        steps = self._steps(groups.abs().amax(-1, keepdim=True), None if scale is None else scale.to(rows.device))
        return self.element.round_(groups / steps.clamp_min(1e-30)).mul_(steps).flatten(-2)[..., :columns]

    def _steps(self, peaks: Tensor, scale: Tensor | None) -> Tensor:
        if self.element != FP4:
            return peaks / self.element.largest if scale is None else scale
        if scale is None:  # MXFP4's scale is the least power of two with which the group's peak is under 7 × scale
            return power_of_two((peaks.view(torch.int32) + (1 << 21)).view(torch.float32)) / 4
        return FP8.round_(peaks / FP4.largest * scale) / scale


FP8_TOKENS = Activations(FP8)
FP8_GROUPS = Activations(FP8, FP8_BLOCK)
INT8_TOKENS = Activations(INT8)
NVFP4_INPUTS = Activations(FP4, NVFP4_GROUP, is_static=True)
MXFP4_INPUTS = Activations(FP4, MXFP4_GROUP)
# On a CPU, llama.cpp rounds inputs in groups as long as the blocks of the weights' type, which hold 32 or 256 weights.
# On a GPU it never rounds them more coarsely than that.
GGML_INPUTS = {block: Activations(INT8, block) for block in (32, 256)}
INPUT_TYPES = (FP8_TOKENS, FP8_GROUPS, INT8_TOKENS, NVFP4_INPUTS, MXFP4_INPUTS, *GGML_INPUTS.values())


def ggml_inputs(block: int) -> Activations:
    """Returns how llama.cpp rounds the inputs of a type with blocks of this many weights, on a CPU."""
    return GGML_INPUTS.get(block, GGML_INPUTS[32])
