"""Compensation rounding for a module of experts, a chunk of them at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_mixq.algorithms.gptq import round_columns
from hf_mixq.algorithms.hessian import (
    add_gram,
    calibrate_asymmetrically,
    diagonal,
    mirror,
    plan_compensation,
    token_scales,
)
from hf_mixq.core.qtensor import QTensor
from hf_mixq.core.scheme import Scheme
from hf_mixq.model.activation_cache import ActivationCache
from hf_mixq.model.memory import EXPERT_CHUNK_BYTES
from hf_mixq.model.tracing import require_finite
from hf_mixq.nn.moe import Experts, routes
from hf_mixq.sequential.inputs import Pair
from hf_mixq.utils.distributed import ProcessGroup

POOL_TOKENS_A_COLUMN = 0.25  # how much of the pooled Hessian each expert gets, counted in its own tokens
_COPIES = 6  # of a Hessian-sized tensor that one expert needs at the peak


@dataclass(frozen=True)
class _Routed:
    """The tokens of one batch that the quantized stream sends to one expert. Both streams follow that routing."""

    expert: int
    exact: Tensor
    actual: Tensor
    owed: Tensor | None
    emphasis: Tensor  # how much each token counts


class ExpertRounder:
    def __init__(
        self, name: str, exact: Experts, actual: Experts, schemes: Mapping[str, Scheme], group: ProcessGroup
    ) -> None:
        self.name, self.exact, self.actual, self.schemes, self.group = name, exact, actual, schemes, group
        self.inner, self.hidden = self._weight(0, "gate_proj").shape
        self.device = self._weight(0, "gate_proj").device

    def _weight(self, expert: int, projection: str) -> Tensor:
        return self.exact[expert].get_parameter(f"{projection}.weight")

    def run(self, pairs: Iterable[Pair], store: ActivationCache) -> Iterator[tuple[str, QTensor]]:
        """The caller must put each result into the quantized block before it asks for the next."""
        pooled = torch.zeros(self.hidden, self.hidden, device=self.device)
        held = []
        for pair in pairs:
            add_gram(pooled, pair.actual * pair.scales)
            large = [None if part is None else store.put(part) for part in (pair.exact, pair.actual, pair.owed)]
            held.append((large, pair.routing, pair.scales[:, 0]))
        self.group.sum(pooled)
        require_finite(pooled.diagonal(), self.name, "input activations")
        pooled = mirror(pooled)

        def routed(chunk: range) -> Iterator[_Routed]:
            for large, (choices, gates), scales in held:
                exact, actual, owed = (None if part is None else part.get().to(self.device) for part in large)
                assert exact is not None and actual is not None
                gates = gates.float()
                # Experts that each add their gate's share of what is owed make up all of it between them.
                shares = gates / gates.square().sum(1, keepdim=True).clamp_min(1e-30)
                for expert, tokens, slots in routes(choices, self.actual.num_experts):
                    if expert in chunk:
                        mine = None if owed is None else owed[tokens] * shares[tokens, slots, None]
                        emphasis = gates[tokens, slots].abs() * scales[tokens] ** 2
                        yield _Routed(expert, exact[tokens], actual[tokens], mine, emphasis)

        size = max(1, EXPERT_CHUNK_BYTES // (4 * _COPIES * self.hidden * max(self.hidden, 2 * self.inner)))
        size = max(size, self.group.size)  # so that every process has an expert to round
        for start in range(0, self.actual.num_experts, size):
            chunk = range(start, min(start + size, self.actual.num_experts))
            yield from self._round(chunk, ("gate_proj", "up_proj"), routed(chunk), self._at_input, pooled)
            yield from self._round(chunk, ("down_proj",), routed(chunk), self._at_down, None)

    def _at_input(self, tokens: _Routed) -> tuple[Tensor, Tensor, Tensor]:
        """A layer's inputs in both streams, and a gap that is still to be multiplied by its weight."""
        return tokens.exact, tokens.actual, tokens.exact - tokens.actual

    def _at_down(self, tokens: _Routed) -> tuple[Tensor, Tensor, Tensor]:
        """A layer's inputs in both streams, and the gap in its outputs."""
        weight = self._weight(tokens.expert, "down_proj")
        exact = self.exact.activate(tokens.expert, tokens.exact.to(weight.dtype)).float()
        actual = self.actual.activate(tokens.expert, tokens.actual.to(weight.dtype)).float()
        missed = (exact - actual) @ weight.float().T
        return exact, actual, missed if tokens.owed is None else missed + tokens.owed

    def _round(
        self,
        chunk: range,
        projections: tuple[str, ...],
        routed: Iterable[_Routed],
        observe: Callable[[_Routed], tuple[Tensor, Tensor, Tensor]],
        pooled: Tensor | None,
    ) -> Iterator[tuple[str, QTensor]]:
        columns = self.inner if pooled is None else self.hidden
        hessians = torch.zeros(len(chunk), columns, columns, device=self.device)
        drifts = torch.zeros(len(chunk), self.hidden, columns, device=self.device)
        counts = torch.zeros(len(chunk), 1, 1, device=self.device)
        for tokens in routed:
            exact, inputs, gap = observe(tokens)
            place = tokens.expert - chunk.start
            scales = tokens.emphasis.sqrt()[:, None] * token_scales(exact, inputs)
            inputs = inputs * scales
            add_gram(hessians[place], inputs)
            drifts[place].addmm_((gap * scales).T, inputs)
            counts[place] += len(inputs)
        self.group.sum(hessians, drifts, counts)

        # Inner channels differ from expert to expert, so all that a down projection can lean on is their mean.
        prior = torch.eye(columns, device=self.device) if pooled is None else pooled
        own = counts / (counts + POOL_TOKENS_A_COLUMN * columns)
        factor = own / diagonal(hessians).mean(-1).clamp_min(1e-30)[:, None, None]
        hessians = mirror(hessians).mul_(factor).addcmul_(1 - own, prior / prior.diagonal().mean().clamp_min(1e-30))
        drifts *= factor

        jobs: dict[tuple[Scheme, tuple[str, ...]], list[int]] = defaultdict(list)
        for expert in chunk:
            alike = defaultdict(list)
            for projection in projections:
                if scheme := self.schemes.get(f"{self.name}.{expert}.{projection}"):
                    alike[scheme].append(projection)
            for scheme, names in alike.items():
                jobs[scheme, tuple(names)].append(expert)
        for (scheme, together), experts in jobs.items():
            mine = []
            if share := self.group.shard(experts):
                places = [expert - chunk.start for expert in share]
                weight = torch.stack([torch.cat([self._weight(e, name) for name in together]) for e in share]).float()
                hessian, drift = hessians[places], drifts[places] if pooled is None else weight @ drifts[places]
                rounded = round_columns(
                    calibrate_asymmetrically(weight, hessian, drift), scheme, plan_compensation(hessian)
                )
                mine = [rounded[place].map(torch.clone).to("cpu") for place in range(len(share))]
            for expert, matrix in zip(experts, self.group.unshard(mine), strict=True):
                rows = len(matrix.codes) // len(together)
                for place, name in enumerate(together):
                    yield f"{self.name}.{expert}.{name}", matrix[place * rows : (place + 1) * rows].to(self.device)
