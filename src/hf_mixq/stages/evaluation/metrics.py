"""Compares two models' predictions, embeddings or scores. A figure that too few texts leave undefined is None."""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

# Neighbouring tokens' errors are correlated, so the confidence interval treats this many tokens as one observation.
_SPAN = 64
Z95 = 1.96
_POSITIONS = (0, *(128 * 4**power for power in range(9)))
NEIGHBOURS = 10
# At most one nearest neighbour is compared for every this many texts. With more, most would match by chance.
_TEXTS_A_NEIGHBOUR = 5
_ROWS_AT_ONCE = 1024


class Comparison:
    def __init__(self) -> None:
        self._columns: dict[str, list[Tensor]] = defaultdict(list)  # by domain

    def add(self, reference: Tensor, candidate: Tensor, next_ids: Tensor, positions: Tensor, domain: str = "") -> None:
        """Adds tokens to the comparison, from both models' logits as [tokens, vocabulary].

        `next_ids` is −1 where a sample ends.
        """
        reference = reference.log_softmax(-1)
        candidate = candidate.to(reference.device).log_softmax(-1)
        next_ids = next_ids.to(reference.device)[:, None]
        positions = positions.to(reference.device)
        rank = (reference > reference.gather(1, candidate.argmax(-1, keepdim=True))).sum(-1)
        losses = [-log_probs.gather(1, next_ids.clamp_min(0))[:, 0] for log_probs in (reference, candidate)]
        gaps = candidate.neg_().add_(reference)
        divergence = gaps.masked_fill_(reference.exp_() == 0, 0).mul_(reference).sum(-1)
        columns = [divergence, positions, rank == 0, rank < 5, next_ids[:, 0] >= 0, *losses]
        self._columns[domain].append(torch.stack(columns))

    def summary(self) -> dict[str, Any]:
        tables = {domain: torch.cat(columns, 1).cpu().double() for domain, columns in self._columns.items()}
        divergence, _, top1, top5, scored, *losses = torch.cat(list(tables.values()), 1)
        by_domain = {domain: _divergence([table[0]]) for domain, table in tables.items() if domain}
        reference, candidate = (float(loss[scored > 0].mean().clamp_max(700).exp()) for loss in losses)
        return {
            **_divergence([table[0] for table in tables.values()]),
            **({"by_domain": by_domain} if by_domain else {}),
            "by_position": _by_position(list(tables.values())),
            "p99_kl_divergence": float(divergence.quantile(0.99)),
            "top1_agreement": float(top1.mean()),
            "top5_agreement": float(top5.mean()),
            "reference_perplexity": reference,
            "candidate_perplexity": candidate,
            "perplexity_ratio": candidate / reference,
        }


def _by_position(tables: list[Tensor]) -> list[dict[str, Any]]:
    """Returns the KL for each range of token positions.

    `tables` has a table for each domain of the text, in which row 0 has the tokens' KL and row 1 their positions.
    """
    ranges = []
    last = int(max(table[1].max() for table in tables))
    for start, stop in itertools.pairwise(_POSITIONS):
        parts = [part for table in tables if len(part := table[0, (table[1] >= start) & (table[1] < stop)])]
        if sum(map(len, parts)) >= _SPAN:
            ranges.append({"first": start + 1, "last": min(stop, last + 1), **_divergence(parts)})
    return ranges


def _divergence(domains: list[Tensor]) -> dict[str, Any]:
    """Returns the mean KL and its 95% interval, from each domain's KL by token.

    Each domain's share of the text is fixed, so the differences between domains are no part of the standard error.
    """
    tokens = sum(map(len, domains))
    variance = 0.0
    freedom = 0
    for domain in domains:
        spans = domain.tensor_split(max(len(domain) // _SPAN, min(len(domain), 8)))
        deviations = torch.stack([(span - domain.mean()).sum() for span in spans])
        variance += float(deviations.square().sum()) * len(spans) / max(len(spans) - 1, 1)
        freedom += len(spans) - 1
    mean = float(torch.cat(domains).mean())
    margin = _student95(max(freedom, 1)) * math.sqrt(variance) / tokens
    interval = [max(mean - margin, 0.0), mean + margin]
    return {"tokens_compared": tokens, "mean_kl_divergence": mean, "mean_kl_ci95": interval}


def _student95(freedom: int) -> float:
    """Returns Student's quantile, by its series in 1 / `freedom`. A short text has few spans, and a wider interval."""
    return Z95 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3 + 1.59 / freedom**4


def compare_embeddings(reference: Tensor, candidate: Tensor) -> dict[str, Any]:
    """Compares both models' embeddings, given as one row of length 1 for each text."""
    cosines = (reference * candidate).sum(1)
    count = min(NEIGHBOURS, len(reference) // _TEXTS_A_NEIGHBOUR)
    theirs, ours = (_neighbours(vectors, count) for vectors in (reference, candidate))
    return {
        "texts_compared": len(reference),
        "mean_cosine_similarity": float(cosines.mean()),
        "min_cosine_similarity": float(cosines.min()),
        "neighbours": count,
        "neighbour_overlap": float((ours[:, :, None] == theirs[:, None]).any(2).double().mean()) if count else None,
    }


def _neighbours(vectors: Tensor, count: int) -> Tensor:
    nearest = []
    for rows in torch.arange(len(vectors)).split(_ROWS_AT_ONCE):
        nearest.append((vectors[rows] @ vectors.T).scatter_(1, rows[:, None], -math.inf).topk(count).indices)
    return torch.cat(nearest)


def compare_scores(reference: Tensor, candidate: Tensor) -> dict[str, Any]:
    """Compares both models' scores, given as [texts, labels]. Each correlation is found by label and then averaged."""
    is_choice = reference.shape[1] > 1
    return {
        "texts_compared": len(reference),
        "score_pearson": _correlation(reference, candidate),
        "score_spearman": _correlation(_ranks(reference), _ranks(candidate)),
        "mean_score_error": float((reference - candidate).abs().mean()),
        "label_agreement": float((reference.argmax(1) == candidate.argmax(1)).double().mean()) if is_choice else None,
    }


def _ranks(scores: Tensor) -> Tensor:
    """Ranks the texts by their score for each label. Equal scores share the mean of their ranks."""
    ordered = scores.T.sort().values.contiguous()
    by_label = scores.T.contiguous()
    return (torch.searchsorted(ordered, by_label) + torch.searchsorted(ordered, by_label, right=True)).T / 2


def _correlation(first: Tensor, second: Tensor) -> float | None:
    first, second = (values.double() - values.double().mean(0) for values in (first, second))
    correlation = float(((first * second).sum(0) / (first.norm(dim=0) * second.norm(dim=0))).nanmean())
    return correlation if math.isfinite(correlation) else None
