"""The forward pass: squared inputs and token counts for every layer."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hf_mixq.model.hidden_states import HiddenStates
from hf_mixq.model.modules import is_dense
from hf_mixq.model.runner import Runner
from hf_mixq.model.tracing import require_finite
from hf_mixq.utils.distributed import ProcessGroup
from hf_mixq.utils.progress import track

Sums = dict[str, dict[str, Tensor]]


def collect_imatrix(
    runner: Runner, stream: HiddenStates, kept: Sequence[int], sums: Sums, group: ProcessGroup
) -> list[HiddenStates]:
    """Adds to `sums`. Returns the `kept` batches as they enter each block, and as they leave the last."""
    structure, entering = runner.structure, []
    for index in track(range(structure.depth), "Measuring inputs"):
        entering.append(stream.only(kept))
        block, found = runner.open(index), {}
        for layer in structure.by_block[index]:
            module = block.get_submodule(structure.local_name(layer.name))
            if is_dense(module):
                # One tensor holds the squares and, last, the count, so that processes can add both at once.
                found[layer.name] = torch.zeros(layer.columns + 1, dtype=torch.float64, device=runner.devices[index])
                module.register_forward_pre_hook(partial(_add_squares, found[layer.name]))
        stream.advance(block, index)
        group.sum(*found.values())
        _require_finite_block(found, stream, structure.block_name(index), block)
        for name, total in found.items():
            fields = sums.setdefault(name, {})
            fields["input_squares"] = fields.get("input_squares", 0) + total[:-1].float().cpu()
            fields["tokens"] = fields.get("tokens", 0) + total[-1].long().cpu()
    return [*entering, stream.only(kept)]


def _add_squares(total: Tensor, _: nn.Module, args: tuple[Tensor, ...]) -> None:
    inputs = args[0].flatten(0, -2).float()
    total[:-1] += inputs.square().sum(0)
    total[-1] += len(inputs)


def _require_finite_block(found: dict[str, Tensor], stream: HiddenStates, name: str, block: nn.Module) -> None:
    """Blames the earliest thing that can be blamed: a weight, then a layer's input, then the block's output."""
    for key, parameter in block.named_parameters():
        require_finite(parameter.sum(dtype=torch.float32), f"{name}.{key.removesuffix('.weight')}", "weights")
    for layer, total in found.items():
        require_finite(total.float(), layer, "input activations")
    for held in stream.hidden:
        require_finite(held.get().sum(dtype=torch.float32), name, "output activations")
