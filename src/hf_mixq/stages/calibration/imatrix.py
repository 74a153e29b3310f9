"""The forward pass: squared inputs and token counts for every layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.finite import require_all_finite
from hf_mixq.hf.model.hidden_states import HiddenStates
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.nn.grouped import Routes
from hf_mixq.quant import Layer
from hf_mixq.stages.calibration.ranges import RangeFinder
from hf_mixq.utils import ProcessGroup

Sums = dict[str, dict[str, Tensor]]  # by module, then by field of `Statistics`
RANGES = "ranges"  # a special key of `Sums`, whose value maps each module to its largest activations


def batch_shape(module: nn.Module) -> tuple[int, ...]:
    return tuple(module.get_parameter("weight").shape[:-2])


def over_tokens(rows: Tensor, routes: Routes | None) -> Tensor:
    return rows.sum(0) if routes is None else routes.sum(rows)


def routes_of(args: tuple[Any, ...]) -> Routes | None:
    return args[-1] if isinstance(args[-1], Routes) else None


class _Squares:
    def __init__(self, shape: tuple[int, ...], columns: int, device: torch.device) -> None:
        self.squares = torch.zeros(*shape, columns, device=device)
        self.tokens = torch.zeros(shape, dtype=torch.long, device=device)

    def hook(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        inputs = args[0].flatten(0, -2).float()
        routes = routes_of(args)
        self.squares += over_tokens(inputs.square(), routes)
        self.tokens += len(inputs) if routes is None else routes.counts


def block_imatrix(
    runner: Runner, index: int, layers: Sequence[Layer], stream: HiddenStates, group: ProcessGroup
) -> Sums:
    """Advances `stream` through one block, and gives the sums for `layers`."""
    block = runner.open(index)
    tallies: dict[str, _Squares] = {}
    for layer, module in runner.matmul_modules(block, layers).items():
        gate = f"{layer.expert_group}.gate_proj"
        if layer.role == "expert.up" and gate in tallies:  # up_proj has the same inputs as gate_proj
            tallies[layer.module_name] = tallies[gate]
        else:
            tallies[layer.module_name] = _Squares(batch_shape(module), layer.columns, runner.devices[index])
            module.register_forward_pre_hook(tallies[layer.module_name].hook)
    finder = RangeFinder(runner, block, index)
    stream.advance(block, index)
    for tally in dict.fromkeys(tallies.values()):
        group.sum(tally.squares, tally.tokens)
    _require_finite_block(tallies, stream, runner.structure.block_name(index), block)
    sums = {
        name: {"input_squares": tally.squares.cpu(), "tokens": tally.tokens.cpu()} for name, tally in tallies.items()
    }
    return sums | {RANGES: {name: torch.tensor(largest) for name, largest in finder.finish(group).items()}}


def token_counts(layers: Sequence[Layer], sums: Sums) -> dict[str, int]:
    """Returns how many tokens each layer saw. A module of experts has a count for each expert."""
    by_module: dict[str, Any] = {name: fields["tokens"].tolist() for name, fields in sums.items() if name != RANGES}
    return {
        layer.name: count[layer.expert.index] if layer.expert and isinstance(count, list) else count
        for layer in layers
        if (count := by_module.get(layer.module_name)) is not None
    }


def _require_finite_block(tallies: Mapping[str, _Squares], stream: HiddenStates, name: str, block: nn.Module) -> None:
    """Reports the earliest cause of a non-finite value: a weight, then a layer's input, then the block's output."""
    weights = ((f"{name}.{key.removesuffix('.weight')}", "weights", tensor) for key, tensor in block.named_parameters())
    inputs = ((layer, "input activations", tally.squares) for layer, tally in tallies.items())
    outputs = ((name, "output activations", cached.get()) for cached in stream.hidden)
    require_all_finite(suspect for suspects in (weights, inputs, outputs) for suspect in suspects)
