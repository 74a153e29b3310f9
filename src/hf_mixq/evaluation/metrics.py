"""Compares two models' predictions, a slice of tokens at a time."""

import math
from typing import Any

import torch
from torch import Tensor

_SPAN = 64  # neighbouring tokens err together, so the interval treats a span of them as one observation
_Z95 = 1.96


class Comparison:
    def __init__(self) -> None:
        self._columns: list[Tensor] = []

    def add(self, reference: Tensor, candidate: Tensor, next_ids: Tensor) -> None:
        """Logits [tokens, vocabulary]; `next_ids` is −1 where a sample ends."""
        reference, candidate = reference.log_softmax(-1), candidate.to(reference.device).log_softmax(-1)
        next_ids = next_ids.to(reference.device)[:, None]
        choice = candidate.argmax(-1, keepdim=True)
        rank = (reference > reference.gather(1, choice)).sum(-1)
        losses = [-both.gather(1, next_ids.clamp_min(0))[:, 0] for both in (reference, candidate)]
        probabilities = reference.exp()
        divergence = torch.where(probabilities > 0, probabilities * (reference - candidate), 0).sum(-1)
        self._columns.append(torch.stack([divergence, rank == 0, rank < 5, next_ids[:, 0] >= 0, *losses]))

    def summary(self) -> dict[str, Any]:
        divergence, top1, top5, scored, *losses = torch.cat(self._columns, 1).cpu().double()
        mean = float(divergence.mean())
        spans = divergence.tensor_split(max(len(divergence) // _SPAN, min(len(divergence), 8)))
        deviations = torch.stack([(span - mean).sum() for span in spans])
        error = float(deviations.norm()) / len(divergence) * math.sqrt(len(spans) / max(len(spans) - 1, 1))
        reference, candidate = (float(loss[scored > 0].mean().clamp_max(700).exp()) for loss in losses)
        return {
            "tokens_compared": len(divergence),
            "mean_kl_divergence": mean,
            "mean_kl_ci95": [max(mean - _Z95 * error, 0.0), mean + _Z95 * error],
            "p99_kl_divergence": float(divergence.quantile(0.99)),
            "top1_agreement": float(top1.mean()),
            "top5_agreement": float(top5.mean()),
            "reference_perplexity": reference,
            "candidate_perplexity": candidate,
            "perplexity_ratio": candidate / reference,
        }
