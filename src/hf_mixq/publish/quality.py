"""Text, tables and measured quality, as the card and the terminal show them."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hf_mixq.spec import format_size
from hf_mixq.spec.reports import TaskScore

Row = tuple[str, ...]
_SAME_SIZE = 0.01  # a checkpoint that is larger by at most this share counts as the same size
_CLEARLY = 1.02  # a KL that is higher by more than this factor is clearly worse
_OUTPUT_FIGURES = {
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


def output_figures(quality: Mapping[str, Any]) -> dict[str, str]:
    """Returns the figures of an embedding or scoring model by title, and none for a model that predicts tokens."""
    return {
        title.format(**quality): format(quality[key], form)
        for key, (title, form) in _OUTPUT_FIGURES.items()
        if quality.get(key) is not None
    }


def _decimals(kl: float) -> int:
    """A very small KL gets more decimals, so that it doesn't read as zero."""
    return 6 if 0 < kl < 0.001 else 4


def format_kl(kl: float) -> str:
    return f"{kl:.{_decimals(kl)}f}"


def with_interval(quality: Mapping[str, Any]) -> str:
    mean = quality["mean_kl_divergence"]
    return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(mean, *quality["mean_kl_ci95"], n=_decimals(mean))


def tool_calls_text(calls: Mapping[str, Any]) -> str:
    return "{same} of {calls} ({:.0%} to {:.0%})".format(*calls["ci95"], **calls)


def figures(quality: Mapping[str, Any]) -> dict[str, str]:
    """Returns all measured figures by title. The first is the one that ranks checkpoints."""
    shown = output_figures(quality)
    if shown:
        return shown
    shown["Mean KL divergence"] = with_interval(quality)
    for domain, part in quality.get("by_domain", {}).items():
        shown[f"KL, {domain}"] = with_interval(part)
    spans = quality.get("by_position", ())
    if len(spans) > 1:
        shown |= {"KL, tokens {first:,} to {last:,}".format(**span): with_interval(span) for span in spans}
    perplexity = "{candidate_perplexity:.2f} (× {perplexity_ratio:.3f})".format(**quality)
    shown |= {
        "99th-percentile KL": format_kl(quality["p99_kl_divergence"]),
        "Same first choice": f"{quality['top1_agreement']:.1%}",
        "First choice in the float model's top five": f"{quality['top5_agreement']:.1%}",
        f"Perplexity; the float model has {quality['reference_perplexity']:.2f}": perplexity,
    }
    if "tool_calls" in quality:
        shown["Same tool call, name and arguments"] = tool_calls_text(quality["tool_calls"])
    loops = quality.get("loops")
    if loops:
        counts = "{candidate} of {answers}; {reference} for the float model".format(**loops)
        shown[f"Answers of {loops['tokens']} tokens that loop"] = counts
    return shown


def side_by_side(columns: Mapping[str, Mapping[str, str]]) -> list[Row]:
    """Returns a header with the names of `columns`, and a row for each title that any of them has."""
    titles = dict.fromkeys(itertools.chain(*columns.values()))
    return [("", *columns), *((title, *(column.get(title, "") for column in columns.values())) for title in titles)]


def beside_uniform(summary: Mapping[str, Any]) -> list[Row]:
    """Returns a checkpoint's figures, with those of uniform quantization if that was measured."""
    columns = {f"This checkpoint, {format_size(summary['result_bytes'])}": figures(summary["quality"])}
    uniform = summary.get("uniform")
    if uniform:
        size = format_size(summary["result_bytes"] + uniform["added_bytes"])
        bits = f" ({uniform['bpw']:.2f} bits per weight)" if "bpw" in uniform else ""  # an older report lacks it
        columns[f"Uniform {uniform['scheme']}{bits}, {size}"] = figures(uniform["quality"])
    return side_by_side(columns)


def score_rows(columns: Mapping[str, Sequence[TaskScore]], escape: Callable[[str], str] = str) -> list[Row]:
    """Returns lm-eval's scores, with a column for each checkpoint. All were scored on the same tasks."""
    rows = [("Task", "Metric", "Shots", "Examples", *columns, "Float model")]
    for scores in zip(*columns.values(), strict=False):
        first = scores[0]
        rows.append(
            (
                escape(first["task"]),
                escape(first["metric"]),
                str(first["shots"]),
                f"{first['examples']:,}",
                *(_with_error(score["value"], score["stderr"]) for score in scores),
                _with_error(first["float_value"], first["float_stderr"]),
            )
        )
    return rows


def _with_error(value: float, error: float | None) -> str:
    return f"{value:.4g}" + ("" if error is None else f" ± {error:.2g}")


def headline(quality: Mapping[str, Any] | None) -> tuple[str, str]:
    """Returns the title and value of the figure that ranks checkpoints."""
    if not quality:
        return "Quality", "not measured"
    return next(iter(figures(quality).items()))


def compared(quality: Mapping[str, Any] | None, first: Mapping[str, Any] | None) -> str:
    """Returns the figure that ranks checkpoints, with a remark if `quality` and `first` come from different texts."""
    keys = ("dataset", "tokens_compared", "texts_compared")
    is_other_text = quality and (not first or any(quality.get(key) != first.get(key) for key in keys))
    return headline(quality)[1] + (", on other text" if is_other_text else "")


def is_uniform_within_noise(summary: Mapping[str, Any]) -> bool:
    """Whether uniform quantization wins, but with a KL that lies within the result's own 95% interval."""
    if not loses_to_uniform(summary):
        return False
    return bool(summary["uniform"]["quality"]["mean_kl_divergence"] >= summary["quality"]["mean_kl_ci95"][0])


def is_uniform_better(summary: Mapping[str, Any]) -> bool:
    return loses_to_uniform(summary) and not is_uniform_within_noise(summary)


def loses_to_uniform(summary: Mapping[str, Any]) -> bool:
    """Whether uniform quantization, at about this size or less, has a clearly lower KL."""
    uniform = summary.get("uniform")
    if not uniform or uniform["added_bytes"] > _SAME_SIZE * summary["result_bytes"]:
        return False
    return bool(summary["quality"]["mean_kl_divergence"] > _CLEARLY * uniform["quality"]["mean_kl_divergence"])
