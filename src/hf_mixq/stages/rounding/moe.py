"""GPTQ for a module of experts, a chunk of them at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.finite import require_finite
from hf_mixq.hf.model.memory import experts_at_once
from hf_mixq.hf.nn.grouped import Routes
from hf_mixq.hf.nn.moe import GroupedExperts
from hf_mixq.quant import Layer, QTensor, Scheme, Stack, add_gram, mirror
from hf_mixq.quant.gptq import round_rows, split_rows
from hf_mixq.quant.hessian import calibrate_asymmetrically, diagonal, plan_compensation, token_scales
from hf_mixq.quant.layer import PROJECTIONS
from hf_mixq.quant.qtensor import join_rows
from hf_mixq.quant.scheme import Peaks
from hf_mixq.stages.rounding.linear import Pair
from hf_mixq.utils import ProcessGroup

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


class RoutedTokens:
    """Stores the experts' inputs in both streams. Both follow the quantized one's routing, so their rows pair up."""

    def __init__(self, pairs: Iterable[Pair], count: int, module: GroupedExperts, store: ActivationCache) -> None:
        self.module = module
        self.device = module.down_proj.weight.device
        width = module.down_proj.weight.shape[1]
        self.pooled = torch.zeros(width, width, device=self.device)  # the upper triangle of all tokens' Hessian
        self._tables: list[Tensor] = []
        small = []
        done = 0
        for pair in pairs:
            add_gram(self.pooled, pair.actual * pair.scales)
            large = [part for part in (pair.actual, pair.exact, pair.owed) if part is not None]
            self._tables = self._tables or [store.table(count, width, self.device) for _ in large]
            for table, part in zip(self._tables, large, strict=True):
                table[done : done + len(part)].copy_(part)
            small.append((*pair.routing, pair.scales))
            done += len(pair.exact)
        self._choices, gates, scales = map(torch.cat, zip(*small, strict=True))
        gates = gates.float() * (self._choices < module.num_experts)
        self._input_gates = None
        if module.arithmetic.scales_inputs:
            self._input_gates = gates.flatten()
            gates = (gates != 0).float()
        # A gate is a token's routing weight for one expert. Each expert corrects gate / Σ gate² of the residual
        # stream's error, so that the gated sum of their outputs corrects all of it.
        self._shares = (gates / gates.square().sum(1, keepdim=True).clamp_min(1e-30)).flatten()
        self._emphasis = gates.abs() * scales.square()

    def select(self, first_round: int, lacking: Sequence[int]) -> None:
        """Sorts the tokens by expert. Tokens after the first `first_round` go only to the `lacking` experts."""
        count = self.module.num_experts  # as an expert's index, this number means that no expert takes the token
        choices = self._choices.clone()
        is_lacking = torch.zeros(count + 1, dtype=torch.bool).index_fill_(0, torch.tensor(lacking).long(), True)
        later = choices[first_round:].clamp_max_(count)
        later.masked_fill_(~is_lacking.to(self.device)[later], count)
        self._routes = Routes.of(choices, count)
        self.counts: list[int] = self._routes.counts.tolist()

    def pieces(self, chunk: Sequence[int], with_owed: bool) -> Iterator[Piece]:
        """Yields each expert's tokens, padded to one length. Experts in order of falling counts need little padding."""
        counts = [self.counts[expert] for expert in chunk]
        experts = torch.tensor(chunk, device=self.device)
        for start in range(0, max(counts), _PIECE):
            active = slice(max(place for place, count in enumerate(counts) if count > start) + 1)
            rows, valid = self._routes.padded(experts[active], start, min(_PIECE, max(counts) - start))
            places = self._routes.places[rows]
            tokens = (places // self._choices.shape[1]).flatten()
            gathered = [
                table.index_select(0, tokens.to(table.device)).to(self.device).unflatten(0, rows.shape)
                for table in self._tables[: 3 if with_owed else 2]
            ]
            if self._input_gates is not None:
                for inputs in gathered[:2]:
                    inputs.mul_(self._input_gates[places, None])
            for owed in gathered[2:]:
                owed.mul_(self._shares[places, None])
            scales = (self._emphasis.flatten()[places].sqrt() * valid)[..., None]
            yield Piece(active, scales, *gathered)


def _weights(
    module: GroupedExperts, projections: Sequence[str], experts: Sequence[int], part: str = "weight"
) -> Tensor:
    """Returns the projections' weights or biases, joined as [experts, rows of all the projections, ...]."""
    index = torch.tensor(experts, device=module.down_proj.weight.device)
    return torch.cat([module.get_parameter(f"{name}.{part}").index_select(0, index) for name in projections], 1)


def _shrink_toward(prior: Tensor, hessians: Tensor, seen: Tensor) -> Tensor:
    """Blends each Hessian with `prior`, in place. Returns what each was multiplied by."""
    own_share = seen / (seen + POOL_TOKENS_A_COLUMN * len(prior))
    factor = own_share / diagonal(hessians).mean(-1).clamp_min(1e-30)[:, None, None]
    hessians.mul_(factor).addcmul_(1 - own_share, prior / prior.diagonal().mean().clamp_min(1e-30))
    return factor


class ExpertRounder:
    def __init__(
        self,
        layers: Sequence[Layer],
        exact: GroupedExperts,
        actual: GroupedExperts,
        schemes: Mapping[str, Scheme],
        peaks: Mapping[str, Peaks],
        covariances: Tensor | None,
        group: ProcessGroup,
    ) -> None:
        """`covariances` are those of the gradients at the module's output, which all down projections write to."""
        self.covariances = covariances
        self.exact = exact
        self.actual = actual
        self.schemes = schemes
        self.group = group
        self.layers = {(layer.expert.index, layer.expert.projection): layer for layer in layers if layer.expert}
        self.name = layers[0].expert_group or ""
        self._share = slice(group.rank, None, group.size)
        self.peaks = {projection: peaks[layer.module_name] for (_, projection), layer in self.layers.items()}
        down = next((layer for layer in layers if layer.role == "expert.down"), None)
        self._round_inner = down and schemes[down.name].input_rounding(peaks[down.module_name])

    def run(self, tokens: RoutedTokens) -> Iterator[tuple[Stack, QTensor]]:
        """Yields the experts' rounded stacks. The caller must put each into the quantized block before the next."""
        self.group.sum(tokens.pooled)
        require_finite(tokens.pooled.diagonal(), self.name, "input activations")
        counts = [sum(shares) for shares in zip(*self.group.gather(tokens.counts), strict=True)]
        order = sorted({expert for expert, _ in self.layers}, key=lambda expert: (-counts[expert], expert))
        _, hidden, inner = self.exact.down_proj.weight.shape
        size = max(min(self.group.gather(experts_at_once(hidden, inner, tokens.device))), self.group.size)
        # Each expert's Hessian is blended with a prior. Gate and up projections take the Hessian of all tokens. Inner
        # channels differ from expert to expert, so a down projection takes the identity.
        steps = (
            (self.exact.arithmetic.readers, self._at_input, mirror(tokens.pooled), POOL_WORTH),
            (_WRITER, self._at_down, torch.eye(inner, device=tokens.device), 1),
        )
        for chunk in (order[start : start + size] for start in range(0, len(order), size)):
            seen = torch.tensor([float(counts[expert]) for expert in chunk], device=tokens.device)[:, None, None]
            for projections, moments, prior, worth in steps:
                hessians, drifts = moments(tokens, chunk)
                self.group.sum(hessians, drifts)
                require_finite(drifts.sum(), self.name, "input activations")
                drifts *= _shrink_toward(prior, mirror(hessians), seen)
                yield from self._round(chunk, projections, hessians, drifts, worth * seen[self._share, 0])
                del hessians, drifts

    def _at_input(self, tokens: RoutedTokens, chunk: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns the upper triangles of the Hessians, and the drifts that `calibrate_asymmetrically` takes."""
        weight = _weights(self.exact, self.exact.arithmetic.readers, chunk).float()
        count, rows, columns = weight.shape
        mean_tokens = sum(tokens.counts[expert] for expert in chunk) / len(chunk)
        # Multiply by the weight once at the end, and not for each piece, where that takes fewer operations.
        is_late = (mean_tokens + rows) * columns < 2 * mean_tokens * rows
        hessians = weight.new_zeros(count, columns, columns)
        drifts = torch.zeros_like(hessians if is_late else weight)
        for piece in tokens.pieces(chunk, with_owed=False):
            gap = piece.exact.sub_(piece.actual).mul_(piece.scales)
            inputs = piece.actual.mul_(piece.scales)
            add_gram(hessians[piece.experts], inputs)
            drifts[piece.experts].baddbmm_(gap.mT if is_late else weight[piece.experts] @ gap.mT, inputs)
        return hessians, weight @ drifts if is_late else drifts

    def _at_down(self, tokens: RoutedTokens, chunk: Sequence[int]) -> tuple[Tensor, Tensor]:
        readers = [_weights(module, self.exact.arithmetic.readers, chunk) for module in (self.exact, self.actual)]
        weight = _weights(self.exact, _WRITER, chunk).float()
        has_bias = self.exact.down_proj.bias is not None
        combine = self.exact.arithmetic.combine
        bias = _weights(self.exact, self.exact.arithmetic.readers, chunk, "bias")[:, None] if has_bias else None
        hessians = weight.new_zeros(len(chunk), weight.shape[2], weight.shape[2])
        drifts = torch.zeros_like(weight)
        for piece in tokens.pieces(chunk, with_owed=True):
            outputs = (
                rows.to(reader.dtype) @ reader[piece.experts].mT
                for rows, reader in zip((piece.exact, piece.actual), readers, strict=True)
            )
            outputs = (output if bias is None else output.add_(bias[piece.experts]) for output in outputs)
            exact, actual = (combine(output.flatten(0, 1)).float() for output in outputs)
            actual = self._round_inner(actual) if self._round_inner else actual
            exact, actual = (rows.unflatten(0, piece.scales.shape[:2]) for rows in (exact, actual))
            scales = piece.scales * token_scales(exact, actual, valid=piece.scales[..., 0] > 0)
            gap = exact.sub_(actual)
            down = weight[piece.experts].mT
            missed = gap @ down if piece.owed is None else piece.owed.baddbmm_(gap, down)
            inputs = actual.mul_(scales)
            add_gram(hessians[piece.experts], inputs)
            drifts[piece.experts].baddbmm_(missed.mul_(scales).mT, inputs)
        return hessians, drifts

    def _round(
        self, chunk: Sequence[int], projections: Sequence[str], hessians: Tensor, drifts: Tensor, seen: Tensor
    ) -> Iterator[tuple[Stack, QTensor]]:
        """Rounds `projections` for the experts in `chunk`.

        Each process factorizes the Hessians of its share of the experts, and rounds in one batch the experts that have
        the same scheme.
        """
        jobs: dict[tuple[Scheme, tuple[str, ...]], list[int]] = defaultdict(list)
        for place, expert in enumerate(self.group.shard(chunk)):
            alike = defaultdict(list)
            for projection in projections:
                if layer := self.layers.get((expert, projection)):
                    alike[self.schemes[layer.name]].append(projection)
            for scheme, names in alike.items():
                jobs[scheme, tuple(names)].append(place)
        results = []
        if jobs:
            mine = self.group.shard(chunk)
            weight = _weights(self.exact, projections, mine).float()
            moved = calibrate_asymmetrically(weight, hessians[self._share], drifts[self._share], seen).chunk(
                len(projections), 1
            )
            compensation = plan_compensation(hessians[self._share], (scheme for scheme, _ in jobs), seen)
            for (scheme, together), places in jobs.items():
                index = slice(None) if len(places) == len(mine) else torch.tensor(places, device=weight.device)
                targets = {name: moved[projections.index(name)][index] for name in together}
                rows = moved[0].shape[1]
                importance = compensation.importance[index]
                maybe_outer = (
                    scheme.outer_scales(target, self.peaks[name], importance) for name, target in targets.items()
                )
                outer = [scales for scales in maybe_outer if scales is not None]
                covariances = self.covariances if projections == _WRITER else None
                joined = split_rows(
                    torch.cat(list(targets.values()), 1), covariances, torch.cat(outer, 1) if outer else None
                )
                rounded = join_rows(round_rows(joined, scheme, compensation[index]))
                for number, name in enumerate(together):
                    stack = Stack(tuple(self.layers[mine[place], name] for place in places))
                    results.append((stack, rounded[:, number * rows : (number + 1) * rows]))
        if self.group.size > 1:
            results = [(stack, matrix.map(torch.clone).to("cpu")) for stack, matrix in results]
        return (result for share in self.group.gather(results) for result in share)
