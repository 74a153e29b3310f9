"""The figures of an embedding or scoring model, as the card and the terminal show them."""

from collections.abc import Mapping
from typing import Any

_ROWS = {
    "mean_cosine_similarity": ("Mean cosine similarity to the float embedding", ".5f"),
    "min_cosine_similarity": ("Lowest cosine similarity", ".5f"),
    "neighbour_overlap": ("Same {neighbours} nearest neighbours", ".1%"),
    "score_pearson": ("Pearson correlation of the scores", ".5f"),
    "score_spearman": ("Spearman correlation", ".5f"),
    "mean_score_error": ("Mean absolute difference", ".4g"),
    "label_agreement": ("Same label", ".1%"),
}


def output_rows(quality: Mapping[str, Any]) -> list[tuple[str, str]]:
    known = {key: row for key, row in _ROWS.items() if quality.get(key) is not None}
    return [(title.format(**quality), format(quality[key], form)) for key, (title, form) in known.items()]
