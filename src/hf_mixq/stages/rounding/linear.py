"""GPTQ for linear layers that read the same input, from the float model's stream and the quantized one's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.staging import StagedBlock
from hf_mixq.hf.model.tracing import Stage, norm_gains, root_mean_square
from hf_mixq.quant import QTensor, Scheme, Stack, add_gram, mirror
from hf_mixq.quant.gptq import Rows, round_rows, split_rows
from hf_mixq.quant.hessian import Compensation, calibrate_asymmetrically, plan_compensation, token_scales
from hf_mixq.quant.qtensor import join_rows
from hf_mixq.stages.rounding.block import OpenBlock
from hf_mixq.stages.rounding.float_stream import FloatStream
from hf_mixq.utils import ProcessGroup

_SMALL_GAIN = 0.3  # the correction is damped in channels whose gain is under about this share of the norm's median gain


@dataclass(frozen=True)
class Pair:
    """One batch at a stage's input, as fp32 rows of tokens."""

    exact: Tensor  # in the float model
    actual: Tensor  # in the model as quantized so far
    # For a stage of experts, each token's experts and routing weights in the quantized stream.
    routing: tuple[Tensor, ...]
    owed: Tensor | None  # what the stage's output would have to add to bring the residual stream back to float
    scales: Tensor  # what each token's rows are multiplied by before they are summed
    product: Tensor | None = None  # `exact` times the float weights, if the float stream has computed that already
    is_further: bool = False  # whether the batch is past the first round, and so only for experts that lack tokens

    def to(self, device: torch.device) -> "Pair":
        """Moves what experts read, which leaves out `product`."""
        routing = tuple(part.to(device) for part in self.routing)
        owed = None if self.owed is None else self.owed.to(device)
        return Pair(
            self.exact.to(device), self.actual.to(device), routing, owed, self.scales.to(device), None, self.is_further
        )


@dataclass(frozen=True)
class Twins:
    """Holds a block's float copy and its quantized copy, each with its own stream of activations."""

    exact: FloatStream
    float_block: nn.Module
    actual: StagedBlock

    def pairs(self, stage: Stage, batches: int, round_inputs: Callable[[Tensor], Tensor]) -> Iterator[Pair]:
        """Yields each batch's inputs to `stage`. The weights get fitted to what `round_inputs` makes of them."""
        for batch in range(batches):
            (exact, *_), exact_residual, product = self.exact.reach(stage, batch)
            (actual, *routing), residual, _ = self.actual.reach(stage, batch)
            owed = None
            residuals = []
            if exact_residual is not None and residual is not None:
                owed = (exact_residual.float() - residual.float()) / stage.multiplier
                residuals = [exact_residual, residual]
                if stage.norm and product is not None:
                    owed = _before_norm(owed, self.float_block.get_submodule(stage.norm), product)
            # A token can become an attention sink in one stream alone, so it is scaled down if it is huge in either.
            scales = token_scales(exact, actual, *residuals, evens=stage.is_relative) * self.exact.weights[batch] ** 0.5
            # Asymmetric calibration needs the small difference between this float output and the output on the
            # quantized inputs. So the product is reused only on a CPU, which computes it in full fp32.
            product = product if exact.is_cpu else None
            is_further = batch >= self.exact.first_batches
            yield Pair(exact.float(), round_inputs(actual).float(), tuple(routing), owed, scales, product, is_further)


def _before_norm(change: Tensor, norm: nn.Module, inputs: Tensor) -> Tensor:
    """Returns what must be added to an RMS norm's inputs to add `change` to its outputs, to first order."""
    gains = norm_gains(norm, inputs)
    # A channel whose gain is near zero can't carry a correction, and trying would blow its row up.
    damping = (_SMALL_GAIN * gains.abs().median()).square().clamp_min(1e-30)
    return change * root_mean_square(inputs) * (gains / (gains.square() + damping))


def round_dense(
    block: OpenBlock, weights: Mapping[Stack, Tensor], pairs: Iterable[Pair], group: ProcessGroup
) -> dict[Stack, QTensor]:
    layers = [stack.first for stack in weights]
    weight = torch.cat([matrix.float() for matrix in weights.values()])
    hessian, drift, tokens = _moments(weight, pairs, group)
    require_finite(hessian.diagonal() + drift[0], layers[0].name, "input activations")
    moved = calibrate_asymmetrically(weight, hessian, drift, tokens).split([layer.rows for layer in layers])
    del weight, drift
    compensation = plan_compensation(hessian, (block.schemes[layer.name] for layer in layers), tokens)
    del hessian
    return round_stacks(block, dict(zip(weights, moved, strict=True)), compensation, group)


def round_stacks(
    block: OpenBlock, targets: Mapping[Stack, Tensor], compensation: Compensation, group: ProcessGroup
) -> dict[Stack, QTensor]:
    """Rounds the `targets` of stacks that read the same input, whether they are dense layers or experts.

    The rows of all stacks with one scheme are rounded together, and the processes of `group` share them out.
    """
    pieces: dict[Scheme, list[tuple[Stack, Rows]]] = defaultdict(list)
    for stack, target in targets.items():
        layer = stack.first
        scheme = block.schemes[layer.name]
        outer = scheme.outer_scales(target, block.peaks[layer.module_name], compensation.importance)
        # All experts' down projections write to their module's output, so they take the covariance of that.
        output = layer.expert.group if layer.expert and layer.role == "expert.down" else layer.module_name
        covariances = block.statistics[output].row_covariance
        pieces[scheme] += ((stack, rows) for rows in split_rows(target, covariances, outer, group.size))
    parts = defaultdict(list)
    for scheme, owned in pieces.items():
        mine = round_rows([rows for _, rows in group.shard(owned)], scheme, compensation)
        mine = [part.to("cpu") for part in mine] if group.size > 1 else mine
        for (stack, _), part in zip(owned, group.unshard(mine), strict=True):
            parts[stack].append(part)
    return {stack: join_rows(parts[stack]) for stack in targets}


def _moments(weight: Tensor, pairs: Iterable[Pair], group: ProcessGroup) -> tuple[Tensor, Tensor, int]:
    """Returns the Hessian of the quantized stream's inputs, the drift, and the number of tokens.

    The drift is (float output − output on quantized inputs)ᵀ · quantized inputs, for asymmetric calibration.
    """
    rows, columns = weight.shape
    hessian = weight.new_zeros(columns, columns)
    drift = torch.zeros_like(weight)
    late = None
    tokens = 0
    has_products = False
    for pair in pairs:
        tokens += len(pair.actual)
        inputs = pair.actual * pair.scales
        add_gram(hessian, inputs)
        if pair.product is not None:
            missed = pair.product * pair.scales
            has_products = True
        elif pair.owed is None and 2 * rows > columns:  # then it is cheaper to multiply by the weight once, at the end
            late = weight.new_zeros(columns, columns) if late is None else late
            late.addmm_((pair.exact - pair.actual).mul_(pair.scales).T, inputs)
            continue
        else:
            missed = (pair.exact - pair.actual).mul_(pair.scales) @ weight.T
        drift.addmm_((missed if pair.owed is None else missed.addcmul_(pair.owed, pair.scales)).T, inputs)
    if late is not None:
        drift.addmm_(weight, late)
    mirror(hessian)
    # `pair.product` is the whole float output, so the output on the quantized inputs must still be subtracted.
    if has_products:
        drift.addmm_(weight, hessian, alpha=-1)
    group.sum(hessian, drift)
    return hessian, drift, sum(group.gather(tokens))
