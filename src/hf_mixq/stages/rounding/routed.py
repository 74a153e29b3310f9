"""The tokens at a module of experts, held so that any expert's can be read without a pass over the others'."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.quant.hessian import add_gram
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.nn.grouped import Routes
from hf_mixq.hf.nn.moe import GroupedExperts
from hf_mixq.stages.rounding.inputs import Pair

_PIECE = 512  # tokens of each expert at a time


@dataclass(frozen=True)
class Piece:
    """[experts, tokens, ...] for the first experts of a chunk. The others have no tokens left."""

    experts: slice
    scales: Tensor  # what each token's rows are multiplied by before they are summed; 0 for padding
    actual: Tensor
    exact: Tensor
    owed: Tensor | None = None


class RoutedTokens:
    """Both streams follow the quantized stream's routing."""

    def __init__(self, pairs: Iterable[Pair], count: int, module: GroupedExperts, store: ActivationCache) -> None:
        self.module, self.device, width = module, module.down_proj.weight.device, module.down_proj.weight.shape[1]
        self.pooled = torch.zeros(width, width, device=self.device)  # the upper half of all tokens' Hessian
        self._tables: list[Tensor] = []
        small, done = [], 0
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
            self._input_gates, gates = gates.flatten(), (gates != 0).float()
        # Experts that each add their gate's share of what is owed make up all of it between them.
        self._shares = (gates / gates.square().sum(1, keepdim=True).clamp_min(1e-30)).flatten()
        self._emphasis = gates.abs() * scales.square()

    def select(self, first_round: int, lacking: Sequence[int]) -> None:
        """Tokens past `first_round` go only to the `lacking` experts."""
        count, choices = self.module.num_experts, self._choices.clone()
        is_lacking = torch.zeros(count + 1, dtype=torch.bool).index_fill_(0, torch.tensor(lacking).long(), True)
        later = choices[first_round:].clamp_max_(count)
        later.masked_fill_(~is_lacking.to(self.device)[later], count)
        self._routes = Routes.of(choices, count)
        self.counts: list[int] = self._routes.counts.tolist()

    def pieces(self, chunk: Sequence[int], with_owed: bool) -> Iterator[Piece]:
        """Little is padding if the chunk's experts are in order of falling counts."""
        counts, experts = [self.counts[expert] for expert in chunk], torch.tensor(chunk, device=self.device)
        for start in range(0, max(counts), _PIECE):
            active = slice(max(place for place, count in enumerate(counts) if count > start) + 1)
            rows, valid = self._routes.padded(experts[active], start, min(_PIECE, max(counts) - start))
            places = self._routes.places[rows]
            tokens = (places // self._choices.shape[1]).flatten()
            found = [
                table.index_select(0, tokens.to(table.device)).to(self.device).unflatten(0, rows.shape)
                for table in self._tables[: 2 + with_owed]
            ]
            if self._input_gates is not None:
                for inputs in found[:2]:
                    inputs.mul_(self._input_gates[places, None])
            for owed in found[2:]:
                owed.mul_(self._shares[places, None])
            scales = (self._emphasis.flatten()[places].sqrt() * valid)[..., None]
            yield Piece(active, scales, *found)
