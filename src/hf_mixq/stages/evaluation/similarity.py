"""Compares two models' embeddings or scores, [texts, width]. A figure that too few texts leave undefined is None."""

import math
from typing import Any

import torch
from torch import Tensor

NEIGHBOURS = 10
_TEXTS_A_NEIGHBOUR = 5  # among fewer, most would be neighbours by chance
_ROWS_AT_ONCE = 1024


def compare_embeddings(reference: Tensor, candidate: Tensor) -> dict[str, Any]:
    """Both have unit length."""
    cosines, count = (reference * candidate).sum(1), min(NEIGHBOURS, len(reference) // _TEXTS_A_NEIGHBOUR)
    theirs, ours = (_neighbours(vectors, count) for vectors in (reference, candidate))
    return {
        "texts_compared": len(reference),
        "mean_cosine_similarity": float(cosines.mean()),
        "min_cosine_similarity": float(cosines.min()),
        "neighbours": count,
        "neighbour_overlap": float((ours[:, :, None] == theirs[:, None]).any(2).double().mean()) if count else None,
    }


def _neighbours(vectors: Tensor, count: int) -> Tensor:
    found = []
    for rows in torch.arange(len(vectors)).split(_ROWS_AT_ONCE):
        found.append((vectors[rows] @ vectors.T).scatter_(1, rows[:, None], -math.inf).topk(count).indices)
    return torch.cat(found)


def compare_scores(reference: Tensor, candidate: Tensor) -> dict[str, Any]:
    """With several labels, each correlation is the mean of the labels' own."""
    is_choice = reference.shape[1] > 1
    return {
        "texts_compared": len(reference),
        "score_pearson": _correlation(reference, candidate),
        "score_spearman": _correlation(_ranks(reference), _ranks(candidate)),
        "mean_score_error": float((reference - candidate).abs().mean()),
        "label_agreement": float((reference.argmax(1) == candidate.argmax(1)).double().mean()) if is_choice else None,
    }


def _ranks(scores: Tensor) -> Tensor:
    """Equal scores share the mean of their places."""
    ordered, by_label = scores.T.sort().values.contiguous(), scores.T.contiguous()
    return (torch.searchsorted(ordered, by_label) + torch.searchsorted(ordered, by_label, right=True)).T / 2


def _correlation(first: Tensor, second: Tensor) -> float | None:
    first, second = (values.double() - values.double().mean(0) for values in (first, second))
    found = float(((first * second).sum(0) / (first.norm(dim=0) * second.norm(dim=0))).nanmean())
    return found if math.isfinite(found) else None
