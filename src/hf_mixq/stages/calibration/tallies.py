"""Hooks that add up one module's Fisher statistics while the backward pass goes through it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.nn.grouped import Routes
from hf_mixq.quant import add_gram
from hf_mixq.quant.activations import INPUT_TYPES
from hf_mixq.stages.calibration.compensation import Fold, validated_row_shares
from hf_mixq.stages.calibration.imatrix import over_tokens, routes_of
from hf_mixq.utils import ProcessGroup


class Tally:
    """Accumulates one module's sums. Its forward hook leaves a hook on the output, which sees the gradient."""

    emphasis = 0.5  # in the Hessian, a token's input is multiplied by its squared gradient norm to this power

    def __init__(
        self, sizes: dict[str, tuple[int, ...]], device: torch.device, input_types: Sequence[int] = ()
    ) -> None:
        self.sums = {field: torch.zeros(size, device=device) for field, size in sizes.items()}
        self.input_types = input_types
        self.fold: Fold | None = None  # the fold of the batch that is running
        self.unseen: list[Tensor] = []  # the validation fold's tokens, kept out of the Hessian or the covariance

    def watch(self, module: nn.Module) -> None:
        module.register_forward_hook(self.hook)
        if self.input_types:
            module.register_forward_pre_hook(self._tap_inputs)

    def hook(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(self._add, args[0].detach(), routes_of(args)))

    def _tap_inputs(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Gives the layer its own view of its input, so the hook sees no gradient from other layers that read it."""
        inputs = args[0].view_as(args[0])
        if inputs.requires_grad:
            inputs.register_hook(partial(self._add_input_errors, inputs.detach(), routes_of(args)))
        return inputs, *args[1:]

    def _add_input_errors(self, inputs: Tensor, routes: Routes | None, gradient: Tensor) -> None:
        inputs = inputs.flatten(0, -2).float()
        for place in self.input_types:
            errors = INPUT_TYPES[place].round(inputs).sub_(inputs).mul_(gradient.flatten(0, -2))
            costs = errors.square_().sum(1, keepdim=True)
            self.sums["input_errors"][..., place] += over_tokens(costs, routes)[..., 0]

    def _add(self, inputs: Tensor, routes: Routes | None, gradient: Tensor) -> None:
        sums = self.sums
        inputs = inputs.flatten(0, -2).float()
        gradient = gradient.flatten(0, -2).float()
        squares = gradient.square()
        energy = squares.sum(1)
        sums["output_energy"] += over_tokens(squares, routes)
        if routes is None:
            sums["gradient_tokens"] += len(energy)
            sums["weighted_inputs"] += energy @ inputs.square()
        else:
            sums["gradient_tokens"] += routes.counts
            sums["weighted_inputs"] += routes.sum(inputs.square().mul_(energy[:, None]))
        if "hessian" in sums:
            self.add_rows(inputs * energy.pow(self.emphasis)[:, None])
        if "row_covariance" in sums:
            self._add_covariance(gradient, energy)

    def add_rows(self, rows: Tensor) -> None:
        if self.fold is Fold.VALIDATION:
            self.unseen.append(rows)
        else:
            add_gram(self.sums["hessian"], rows)

    def _add_covariance(self, gradient: Tensor, energy: Tensor) -> None:
        # A few tokens have huge gradients. Dividing each gradient by the square root of its norm makes the estimate
        # hold on other text.
        tempered = gradient * energy.clamp_min(1e-30).pow(-0.25)[:, None]
        if self.fold is Fold.VALIDATION:
            self.unseen.append(tempered)
            return
        blocks = self.sums["row_covariance"]
        for total, rows in zip(blocks, tempered.chunk(len(blocks), 1), strict=True):
            add_gram(total, rows)

    def row_shares(self, group: ProcessGroup) -> Tensor:
        """Finishes the covariance of the gradients, and returns each row's discount under compensation across rows."""
        blocks = self.sums["row_covariance"]
        unseen = torch.cat([blocks.new_zeros(0, blocks.shape[:2].numel()), *self.unseen])
        self.unseen.clear()
        parts = zip(blocks, unseen.tensor_split(len(blocks), 1), strict=True)
        return torch.cat([validated_row_shares(covariance, gradients, group) for covariance, gradients in parts])


class ExpertsTally(Tally):
    """Watches a whole module of experts. They all write to its output, so one covariance serves them."""

    def hook(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        def add(gradient: Tensor) -> None:
            rows = gradient.float()
            self._add_covariance(rows, rows.square().sum(1))

        if output.requires_grad:
            output.register_hook(add)


class TowerTally(Tally):
    emphasis = 0.25  # lower than in `Tally`, since a few patches have nearly all of an image's gradient

    def hook(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:  # type: ignore[override]
        """Makes the output require a gradient, since nothing before a tower's first layer does."""
        # A layer that runs but gets no gradient still counts as measured, with a cost of zero.
        self.sums["gradient_tokens"].clamp_min_(1)
        output = output if output.requires_grad else output + output.new_zeros((), requires_grad=True)
        super().hook(module, args, output)
        return output


class TextTally(Tally):
    """Sums the weight gradient over each text's tokens before squaring it, for cases where the tokens' errors add up.

    The errors add up if the model has one output for each text. They also add up in attention, unless GPTQ compensates
    for the part that all tokens have in common.
    """

    def _add(self, inputs: Tensor, routes: Routes | None, gradient: Tensor) -> None:
        if inputs.ndim != 3:  # the texts can't be told apart
            return super()._add(inputs, routes, gradient)
        for rows, deltas in zip(inputs, gradient, strict=True):
            squares = (deltas.float().T @ rows.float()).square_()
            self.sums["output_energy"] += squares.sum(1)
            self.sums["weighted_inputs"] += squares.sum(0)
        self.sums["gradient_tokens"] += inputs.shape[:2].numel()
        return None
