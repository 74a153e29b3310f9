"""Estimates how much rounding error GPTQ will compensate for. A block's Hessians are dropped once it is measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.tracing import Stage
from hf_mixq.hf.nn.moe import GroupedExperts
from hf_mixq.quant import add_gram, mirror
from hf_mixq.quant.gptq import unabsorbed_row_energy, unabsorbed_row_share
from hf_mixq.quant.hessian import diagonal, token_scales, unabsorbed_energy, unabsorbed_share
from hf_mixq.utils import ProcessGroup

# These factors on the diagonal of the gradients' covariance are tried as extra damping, on top of the usual damping.
_DIAGONAL_FACTORS = (1.0, 2.0, 5.0)
_SAMPLED_EXPERTS = 2  # the down projections of this many experts stand for those of all
_MOST_SHARES = 4  # a sampled expert reads at most this many times the average expert's tokens from a batch


@dataclass
class Folds:
    """Compensation is fitted to the first samples, and validated on the next few, which are held back from the fit."""

    validation: range  # the numbers of the samples that are held back
    running: int = 0  # a sample of the batch that the model is running. No batch has samples of two folds


class FoldedSum:
    """Adds xᵀx to `total` for rows x. The rows of the validation fold are kept apart instead."""

    def __init__(self, total: Tensor, folds: Folds) -> None:
        self.total = total
        self._folds = folds
        self._unseen = [total[..., :0, :]]

    def add(self, rows: Tensor) -> None:
        if self._folds.running in self._folds.validation:
            self._unseen.append(rows)
        else:
            add_gram(self.total, rows)

    def take_unseen(self) -> Tensor:
        unseen = torch.cat(self._unseen, -2)
        self._unseen.clear()
        return unseen


def input_hessians(block: nn.Module, stages: Sequence[Stage], folds: Folds) -> dict[tuple[str, ...], FoldedSum]:
    """Hooks a block, to sum each input's Hessian over the folds. The keys name the modules that read that input."""
    hessians: dict[tuple[str, ...], FoldedSum] = {}
    for stage in stages:
        name = stage.names[0]
        module = block.get_submodule(name)
        if isinstance(module, GroupedExperts):
            readers = tuple(f"{name}.{reader}" for reader in module.arithmetic.readers)
            hessians[readers] = _input_hessian(module, module.readers[0], folds)
            sampled = min(_SAMPLED_EXPERTS, module.num_experts)
            hessians[(f"{name}.down_proj",)] = _input_hessian(module.down_proj, module.down_proj, folds, sampled)
        else:
            hessians[stage.names] = _input_hessian(module, module, folds, evens=stage.is_relative)
    return hessians


def _input_hessian(module: nn.Module, reader: nn.Module, folds: Folds, *experts: int, evens: bool = False) -> FoldedSum:
    """Hooks the input of `module`, which `reader` multiplies. With a number of `experts`, each gets its own Hessian."""
    weight = reader.get_parameter("weight")
    hessian = FoldedSum(torch.zeros(*experts, weight.shape[-1], weight.shape[-1], device=weight.device), folds)

    def add(_: nn.Module, args: tuple[Any, ...]) -> None:
        if folds.running >= folds.validation.stop:
            return
        inputs = args[0].detach().flatten(0, -2)
        if experts:
            length = min(len(inputs), math.ceil(_MOST_SHARES * len(inputs) / len(weight)))
            rows, valid = args[1].padded(slice(*experts), 0, length)
            inputs = inputs[rows]
            # Experts are not validated, so both folds go into their Hessians. Rounding blends an expert's Hessian with
            # one over all experts' tokens, and validation would not reflect that.
            add_gram(hessian.total, inputs.float() * token_scales(inputs, valid=valid))
        else:
            hessian.add(inputs.float() * token_scales(inputs, evens=evens))

    module.register_forward_pre_hook(add)
    return hessian


def validated_shares(
    hessian: Tensor, unseen: Tensor, fitted_share: float, group: ProcessGroup, tokens: float = math.inf
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the share of each column's error that GPTQ leaves on other text, each column's Σx², and the overfit.

    Compensation overfits, the more so the wider the layer. Let e be the error that it would leave with unlimited text,
    and c a constant of the layer. Fitted to n tokens, it leaves about e − c/n on those tokens and e + c/n on others.
    The two folds give e and c, and so the error on other text once all N tokens of the calibration text are used. The
    overfit is c/N ÷ e.

    `hessian` is this process's sum over the fitted fold, and is overwritten. `unseen` holds this process's inputs x
    from the validation fold, one row for each token.
    """
    group.sum(hessian)
    on_fitted, on_unseen = unabsorbed_energy(mirror(hessian), unseen, tokens)
    fitted = diagonal(hessian).sum(-1)
    validated = unseen.square().sum((-2, -1))
    add_gram(hessian.div_(group.size), unseen)
    group.sum(hessian, on_unseen, validated)
    shares = unabsorbed_share(mirror(hessian), tokens)
    variances = diagonal(hessian).clone()
    left, limit = (
        torch.lerp(on_fitted / fitted, on_unseen / validated, (1 + share) / 2) for share in (fitted_share, 0)
    )
    is_validated = (fitted > 0) & (validated > 0) & (limit > 0)
    # The whole layer gets one factor, since the validation fold is too small to tell its columns apart.
    factor = left * variances.sum(-1) / (shares * variances).sum(-1)
    return shares * factor.where(is_validated, 1.0)[..., None], variances, (left / limit - 1).where(is_validated, 0.0)


def validated_row_shares(covariance: Tensor, unseen: Tensor, group: ProcessGroup) -> Tensor:
    """Returns each row's discount on other text, and damps the gradients' covariance as much as suits that text.

    In a model's last blocks, the gradients follow the tokens that the text predicts, so a fit to one text is worth
    little on another.

    `covariance` is the upper triangle of all processes' sum without the validation fold, and `unseen` holds this
    process's gradients from that fold. Afterwards, `covariance` has both triangles, is damped, and includes the
    validation fold.
    """
    mirror(covariance)
    energies = [unabsorbed_row_energy(_with_diagonal(covariance, factor), unseen) for factor in _DIAGONAL_FACTORS]
    costs = torch.stack(energies)
    unseen_covariance = torch.zeros_like(covariance)
    add_gram(unseen_covariance, unseen)
    group.sum(costs, unseen_covariance)
    plain_cost = unseen_covariance.trace()
    covariance += mirror(unseen_covariance)
    best = costs.min(0)
    factors = torch.tensor(_DIAGONAL_FACTORS, device=covariance.device)
    covariance.diagonal().mul_(factors.gather(0, best.indices[None]))
    shares = unabsorbed_row_share(covariance)
    expected = (shares * covariance.diagonal()).sum() / covariance.trace()
    return shares * torch.where(plain_cost > 0, best.values / plain_cost / expected, 1.0)


def _with_diagonal(covariance: Tensor, factor: float) -> Tensor:
    changed = covariance.clone()
    changed.diagonal().mul_(factor)
    return changed
