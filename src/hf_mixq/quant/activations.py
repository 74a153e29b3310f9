"""How a kernel rounds a layer's inputs before it multiplies them. It is what compressed-tensors simulates."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.minifloat import FP4, FP8, INT8, Minifloat, power_of_two

NVFP4_GROUP, MXFP4_GROUP, FP8_BLOCK = 16, 32, 128
NVFP4_RANGE = FP8.largest * FP4.largest  # of a code times its group's scale


@dataclass(frozen=True)
class Activations:
    element: Minifloat
    group_size: int = 0  # of the inputs that share a scale; 0 for a whole token
    is_static: bool = False  # then the checkpoint holds a scale for the tensor

    def round(self, inputs: Tensor, scale: Tensor | None = None) -> Tensor:
        """`scale` is the stored one; without it, the one that suits these inputs. Gradients pass straight through."""
        groups = inputs.detach().float().unflatten(-1, (-1, self.group_size or inputs.shape[-1]))
        steps = self._steps(groups.abs().amax(-1, keepdim=True), scale).clamp_min(1e-30) if groups.numel() else 1.0
        rounded = self.element.round_(groups / steps).mul_(steps).flatten(-2).to(inputs.dtype)
        return inputs + (rounded - inputs).detach() if inputs.requires_grad else rounded

    def _steps(self, peaks: Tensor, scale: Tensor | None) -> Tensor:
        if self.element != FP4:
            return peaks / self.element.largest if scale is None else scale.to(peaks.device)
        if self.group_size == MXFP4_GROUP:  # from 7 steps on, the next power of two is taken
            return power_of_two((peaks.view(torch.int32) + (1 << 21)).view(torch.float32)) / 4
        scale = NVFP4_RANGE / peaks.max().clamp_min(1e-30) if scale is None else scale.to(peaks.device)
        return FP8.round_(peaks / FP4.largest * scale) / scale


INPUT_TYPES = FP8_TOKENS, FP8_GROUPS, INT8_TOKENS, NVFP4_INPUTS, MXFP4_INPUTS = (
    Activations(FP8),
    Activations(FP8, FP8_BLOCK),
    Activations(INT8),
    Activations(FP4, NVFP4_GROUP, is_static=True),
    Activations(FP4, MXFP4_GROUP),
)
