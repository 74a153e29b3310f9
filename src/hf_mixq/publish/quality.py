"""Text, tables and measured quality, as the card and the terminal show them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_SAME_SIZE = 0.01  # a checkpoint that is larger by at most this share counts as the same size
_CLEARLY = 1.02  # a KL that is higher by more than this factor is clearly worse
_ROWS = {
    "mean_cosine_similarity": ("Mean cosine similarity to the float embedding", ".5f"),
    "min_cosine_similarity": ("Lowest cosine similarity", ".5f"),
    "neighbour_overlap": ("Same {neighbours} nearest neighbours", ".1%"),
    "score_pearson": ("Pearson correlation of the scores", ".5f"),
    "score_spearman": ("Spearman correlation", ".5f"),
    "mean_score_error": ("Mean absolute difference", ".4g"),
    "label_agreement": ("Same label", ".1%"),
}


def as_text(name: object) -> str:
    """Escapes `name`, so that Markdown shows it as it is."""
    markup = r"[^\w .,:/-]|(?<![^\W_])_|_(?![^\W_])|^-|:(?=//)|(?<=www)\.|(?<=\d)\.(?= )"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", " ".join(str(name).split()))


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def output_rows(quality: Mapping[str, Any]) -> list[tuple[str, str]]:
    known = {key: row for key, row in _ROWS.items() if quality.get(key) is not None}
    return [(title.format(**quality), format(quality[key], form)) for key, (title, form) in known.items()]


def with_interval(quality: Mapping[str, Any]) -> str:
    mean = quality["mean_kl_divergence"]
    digits = 6 if 0 < mean < 0.0005 else 4
    return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(mean, *quality["mean_kl_ci95"], n=digits)


def position_rows(quality: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [
        ("KL, tokens {first:,} to {last:,}".format(**span), with_interval(span))
        for span in quality.get("by_position", ())
    ]
    return rows if len(rows) > 1 else []


def loop_rows(quality: Mapping[str, Any]) -> list[tuple[str, str]]:
    loops = quality.get("loops")
    if not loops:
        return []
    return [
        (
            "Answers of {tokens} tokens that loop".format(**loops),
            "{candidate} of {answers}; {reference} for the float model".format(**loops),
        )
    ]


def text_rows(quality: Mapping[str, Any]) -> list[tuple[str, str]]:
    perplexity = "{candidate_perplexity:.2f} (× {perplexity_ratio:.3f})".format(**quality)
    return [
        ("Mean KL divergence", with_interval(quality)),
        *((f"KL, {domain}", with_interval(figures)) for domain, figures in quality.get("by_domain", {}).items()),
        *position_rows(quality),
        ("99th-percentile KL", f"{quality['p99_kl_divergence']:.3f}"),
        ("Same first choice", f"{quality['top1_agreement']:.1%}"),
        ("First choice in the float model's top five", f"{quality['top5_agreement']:.1%}"),
        (f"Perplexity; the float model has {quality['reference_perplexity']:.2f}", perplexity),
        *loop_rows(quality),
    ]


def headline(quality: Mapping[str, Any] | None) -> tuple[str, str]:
    """Returns the title and value of the figure that ranks checkpoints."""
    if not quality:
        return "Quality", "not measured"
    return (output_rows(quality) or text_rows(quality))[0]


def compared(quality: Mapping[str, Any] | None, first: Mapping[str, Any] | None) -> str:
    """Returns the figure that ranks checkpoints, with a remark if `quality` and `first` come from different texts."""
    texts = [
        (figures.get("dataset"), figures.get("tokens_compared"), figures.get("texts_compared"))
        for figures in (quality, first)
        if figures
    ]
    return headline(quality)[1] + (", on other text" if quality and (not first or texts[0] != texts[1]) else "")


def is_uniform_within_noise(summary: Mapping[str, Any]) -> bool:
    """Whether uniform quantization's KL lies within the result's own 95% interval."""
    low, high = summary["quality"]["mean_kl_ci95"]
    return bool(low <= summary["uniform"]["quality"]["mean_kl_divergence"] <= high)


def loses_to_uniform(summary: Mapping[str, Any]) -> bool:
    """Whether uniform quantization, at about this size or less, has a clearly lower KL."""
    uniform = summary.get("uniform")
    if not uniform or uniform["added_bytes"] > _SAME_SIZE * summary["result_bytes"]:
        return False
    return bool(summary["quality"]["mean_kl_divergence"] > _CLEARLY * uniform["quality"]["mean_kl_divergence"])
