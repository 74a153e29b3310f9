"""GPTQ for a module of experts, a chunk of them at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.memory import experts_at_once
from hf_mixq.hf.model.offload import is_out_of_memory
from hf_mixq.hf.nn.grouped import Routes
from hf_mixq.hf.nn.moe import GroupedExperts
from hf_mixq.quant import Layer, QTensor, Scheme, Stack, add_gram, mirror
from hf_mixq.quant.hessian import calibrate_asymmetrically, diagonal, plan_compensation, token_scales
from hf_mixq.quant.layer import PROJECTIONS
from hf_mixq.stages.rounding.block import OpenBlock
from hf_mixq.stages.rounding.linear import Pair, round_stacks
from hf_mixq.utils import ProcessGroup
from hf_mixq.utils.devices import moved

_PIECE = 512  # how many of each expert's tokens are processed at a time
# An expert's Hessian is blended with the one pooled over all tokens, which counts as this many tokens for each column.
POOL_TOKENS_A_COLUMN = 0.25
POOL_WORTH = 8  # the blended Hessian is treated as if the expert had seen this many times its tokens
_WRITER = PROJECTIONS[2:]


@dataclass(frozen=True)
class Piece:
    """Holds the next few tokens of each expert in a chunk of experts, as [experts, tokens, ...] tensors.

    It covers only the chunk's first experts, since the others have no tokens left.
    """

    experts: slice
    scales: Tensor  # what each token's rows are multiplied by before they are summed; 0 for padding
    actual: Tensor
    exact: Tensor
    owed: Tensor | None = None


def of_all_processes(pairs: Iterator[Pair], count: int, group: ProcessGroup) -> Iterator[Pair]:
    """Yields every process's batches, given this one's `count` `pairs`.

    The tokens travel to the process that owns an expert, since Hessians would take bytes for each expert.
    """
    if group.size == 1:
        yield from pairs
        return
    for _ in range(max(group.gather(count))):
        own = next(pairs, None)
        yield from filter(None, group.gather(own and own.to(torch.device("cpu"))))


class RoutedTokens:
    """Stores the experts' inputs in both streams. Both follow the quantized one's routing, so their rows pair up."""

    def __init__(
        self,
        pairs: Iterable[Pair],
        count: int,
        lacking: Sequence[int],
        module: GroupedExperts,
        store: ActivationCache,
    ) -> None:
        """Sorts the `count` tokens by expert. Those past the first round go only to the `lacking` experts."""
        experts, width, _ = module.down_proj.weight.shape
        self.device = module.down_proj.weight.device
        self.pooled = torch.zeros(width, width, device=self.device)  # the upper triangle of all tokens' Hessian
        self._tables: list[Tensor] = []
        small = []
        done = 0
        for given in pairs:
            pair = given.to(self.device)
            add_gram(self.pooled, pair.actual * pair.scales)
            large = [part for part in (pair.actual, pair.exact, pair.owed) if part is not None]
            self._tables = self._tables or [store.table(count, width, module.down_proj.weight) for _ in large]
            for table, part in zip(self._tables, large, strict=True):
                table[done : done + len(part)].copy_(part.to(table.dtype))
            small.append((*pair.routing, pair.scales, torch.full_like(pair.scales, pair.is_further, dtype=torch.bool)))
            done += len(pair.exact)
        choices, gates, scales, is_further = map(torch.cat, zip(*small, strict=True))
        gates = gates.float() * (choices < experts)  # an index past the last expert means that none takes the token
        self._top_k = choices.shape[1]
        self._input_gates = None
        if module.arithmetic.scales_inputs:
            self._input_gates = gates.flatten()
            gates = (gates != 0).float()
        # A gate is a token's routing weight for one expert. Each expert corrects gate / Σ gate² of the residual
        # stream's error, so that the gated sum of their outputs corrects all of it.
        self._shares = (gates / gates.square().sum(1, keepdim=True).clamp_min(1e-30)).flatten()
        self._emphasis = (gates.abs() * scales.square()).flatten()
        choices.masked_fill_(is_further & torch.isin(choices, torch.tensor(lacking).to(choices), invert=True), experts)
        self._routes = Routes.of(choices, experts)
        self.counts: list[int] = self._routes.counts.tolist()

    def pieces(self, chunk: Sequence[int], with_owed: bool) -> Iterator[Piece]:
        """Yields each expert's tokens, padded to one length. Experts in order of falling counts need little padding."""
        counts = [self.counts[expert] for expert in chunk]
        experts = torch.tensor(chunk, device=self.device)
        for start in range(0, max(counts), _PIECE):
            active = slice(max(place for place, count in enumerate(counts) if count > start) + 1)
            rows, valid = self._routes.padded(experts[active], start, min(_PIECE, max(counts) - start))
            places = self._routes.places[rows]
            tokens = (places // self._top_k).flatten()
            gathered = [
                moved(table.index_select(0, tokens.to(table.device)), self.device).float().unflatten(0, rows.shape)
                for table in self._tables[: 3 if with_owed else 2]
            ]
            if self._input_gates is not None:
                for inputs in gathered[:2]:
                    inputs.mul_(self._input_gates[places, None])
            for owed in gathered[2:]:
                owed.mul_(self._shares[places, None])
            scales = (self._emphasis[places].sqrt() * valid)[..., None]
            yield Piece(active, scales, *gathered)


def _weights(
    module: GroupedExperts, projections: Sequence[str], experts: Sequence[int], part: str = "weight"
) -> Tensor:
    """Returns the projections' weights or biases, joined as [experts, rows of all the projections, ...]."""
    linears = [getattr(module, name) for name in projections]
    return torch.cat(
        [linear.take(experts) if part == "weight" else linear.bias[list(experts)] for linear in linears], 1
    )


def _shrink_toward(prior: Tensor, hessians: Tensor, seen: Tensor) -> Tensor:
    """Blends each Hessian with `prior`, in place. Returns what each was multiplied by."""
    own_share = seen / (seen + POOL_TOKENS_A_COLUMN * len(prior))
    factor = own_share / diagonal(hessians).mean(-1).clamp_min(1e-30)[:, None, None]
    hessians.mul_(factor).addcmul_(1 - own_share, prior / prior.diagonal().mean().clamp_min(1e-30))
    return factor


def _inner_channels(module: GroupedExperts, chunk: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """Returns a function from the inputs of a `Piece` of `chunk` to the inputs of the down projections."""
    readers = module.arithmetic.readers
    weight = _weights(module, readers, chunk)
    bias = None if module.down_proj.bias is None else _weights(module, readers, chunk, "bias")

    def run(rows: Tensor) -> Tensor:
        outputs = rows.to(weight.dtype) @ weight[: len(rows)].mT
        if bias is not None:
            outputs += bias[: len(rows), None]
        return module.arithmetic.combine(outputs.flatten(0, 1)).float().unflatten(0, rows.shape[:2])

    return run


class _Step(NamedTuple):
    """Describes the projections of an expert that read the same input."""

    projections: Sequence[str]
    moments: Callable[[Sequence[int]], tuple[Tensor, Tensor]]  # gives a chunk's Hessians and drifts
    prior: Tensor
    worth: float  # how many tokens each of an expert's own counts for, once its Hessian is blended with `prior`


@dataclass
class ExpertRounder:
    block: OpenBlock  # its `layers` are only the experts'
    exact: GroupedExperts
    actual: GroupedExperts
    tokens: RoutedTokens
    group: ProcessGroup
    _most_at_once: int | None = None  # set once memory has run out

    def run(self, name: str) -> Iterator[tuple[Stack, QTensor]]:
        """Yields the rounded stacks of the experts that this process owns.

        The caller must put each into the quantized block before it takes the next.
        """
        tokens = self.tokens
        counts = tokens.counts
        layers = {(layer.expert.index, layer.expert.projection): layer for layer in self.block.layers if layer.expert}
        order = sorted({expert for expert, _ in layers}, key=lambda expert: (-counts[expert], expert))
        mine = self.group.shard(order)
        _, hidden, inner = self.exact.down_proj.weight.shape
        size = experts_at_once(hidden, inner, tokens.device)
        # Each expert's Hessian is blended with a prior. Gate and up projections take the Hessian of all tokens. Inner
        # channels differ from expert to expert, so a down projection takes the identity.
        steps = (
            _Step(self.exact.arithmetic.readers, self._at_input, mirror(tokens.pooled), POOL_WORTH),
            _Step(_WRITER, self._at_down, torch.eye(inner, device=tokens.device), 1),
        )
        for start in range(0, len(mine), size):
            for step in steps:
                waiting = mine[start : start + size]
                while waiting:
                    chunk = waiting[: self._most_at_once]
                    rounded = self._within_memory(partial(self._round_chunk, name, layers, chunk, step), len(chunk))
                    if rounded is not None:
                        waiting = waiting[len(chunk) :]
                        yield from rounded.items()
                    del rounded

    def _within_memory(self, work: Callable[[], dict[Stack, QTensor]], experts: int) -> dict[Stack, QTensor] | None:
        """Returns None if memory ran out, after halving the number of experts to take from then on."""
        try:
            return work()
        except (MemoryError, RuntimeError) as error:
            if experts == 1 or not is_out_of_memory(error):
                raise
        self._most_at_once = experts // 2
        return None

    def _round_chunk(
        self, name: str, layers: Mapping[tuple[int, str], Layer], chunk: Sequence[int], step: _Step
    ) -> dict[Stack, QTensor]:
        tokens = self.tokens
        seen = torch.tensor([float(tokens.counts[expert]) for expert in chunk], device=tokens.device)[:, None, None]
        hessians, drifts = step.moments(chunk)
        # One test covers both tensors, so that the device is waited for only once.
        require_finite(drifts.sum() + step.prior.diagonal().mean(), name, "input activations")
        drifts *= _shrink_toward(step.prior, mirror(hessians), seen)
        return self._round(layers, chunk, step.projections, hessians, drifts, step.worth * seen[:, 0])

    def _at_input(self, chunk: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns the upper triangles of the Hessians, and the drifts that `calibrate_asymmetrically` takes."""
        weight = _weights(self.exact, self.exact.arithmetic.readers, chunk).float()
        count, rows, columns = weight.shape
        mean_tokens = sum(self.tokens.counts[expert] for expert in chunk) / count
        # Multiply by the weight once at the end, and not for each piece, where that takes fewer operations.
        is_late = (mean_tokens + rows) * columns < 2 * mean_tokens * rows
        hessians = weight.new_zeros(count, columns, columns)
        drifts = torch.zeros_like(hessians if is_late else weight)
        for piece in self.tokens.pieces(chunk, with_owed=False):
            gap = piece.exact.sub_(piece.actual).mul_(piece.scales)
            inputs = piece.actual.mul_(piece.scales)
            add_gram(hessians[piece.experts], inputs)
            drifts[piece.experts].baddbmm_(gap.mT if is_late else weight[piece.experts] @ gap.mT, inputs)
        return hessians, weight @ drifts if is_late else drifts

    def _at_down(self, chunk: Sequence[int]) -> tuple[Tensor, Tensor]:
        run_exact = _inner_channels(self.exact, chunk)
        run_actual = _inner_channels(self.actual, chunk)
        round_inputs = self.block.input_rounding(layer for layer in self.block.layers if layer.role == "expert.down")
        weight = _weights(self.exact, _WRITER, chunk).float()
        count, _, columns = weight.shape
        hessians = weight.new_zeros(count, columns, columns)
        drifts = torch.zeros_like(weight)
        for piece in self.tokens.pieces(chunk, with_owed=True):
            exact = run_exact(piece.exact)
            actual = round_inputs(run_actual(piece.actual))
            scales = piece.scales * token_scales(exact, actual, valid=piece.scales[..., 0] > 0)
            gap = exact.sub_(actual)
            down = weight[piece.experts].mT
            missed = gap @ down if piece.owed is None else piece.owed.baddbmm_(gap, down)
            inputs = actual.mul_(scales)
            add_gram(hessians[piece.experts], inputs)
            drifts[piece.experts].baddbmm_(missed.mul_(scales).mT, inputs)
        return hessians, drifts

    def _round(
        self,
        layers: Mapping[tuple[int, str], Layer],
        experts: Sequence[int],
        projections: Sequence[str],
        hessians: Tensor,
        drifts: Tensor,
        seen: Tensor,
    ) -> dict[Stack, QTensor]:
        """Rounds `projections` for `experts`. Those that have the same scheme are rounded in one batch."""
        batches: dict[tuple[Scheme, tuple[str, ...]], list[int]] = defaultdict(list)
        for place, expert in enumerate(experts):
            alike = defaultdict(list)
            for name in projections:
                if layer := layers.get((expert, name)):
                    alike[self.block.schemes[layer.name]].append(name)
            for scheme, names in alike.items():
                batches[scheme, tuple(names)].append(place)
        if not batches:
            return {}
        weight = _weights(self.exact, projections, experts).float()
        moved = calibrate_asymmetrically(weight, hessians, drifts, seen).chunk(len(projections), 1)
        compensation = plan_compensation(hessians, (scheme for scheme, _ in batches), seen)
        rounded: dict[Stack, QTensor] = {}
        for (_, together), places in batches.items():
            index = slice(None) if len(places) == len(experts) else torch.tensor(places, device=weight.device)
            targets = {}
            for name in together:
                stack = Stack(tuple(layers[experts[place], name] for place in places))
                targets[stack] = moved[projections.index(name)][index]
            # This process works as a group of its own, since the experts are shared out already.
            rounded |= round_stacks(self.block, targets, compensation[index], ProcessGroup())
        return rounded
