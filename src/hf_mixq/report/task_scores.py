"""lm-eval's scores, for a card's text and its `model-index`."""

from collections.abc import Mapping
from typing import Any

from hf_mixq.report.card_merge import join_card, split_card, with_generated, with_section
from hf_mixq.report.markdown import as_text, table

_SOURCE = "hf-mixq eval"


def with_error(value: float, error: float | None) -> str:
    return f"{value:.4g}" + ("" if error is None else f" ± {error:.2g}")


def with_scores(card: str, summary: Mapping[str, Any]) -> str:
    if not (scores := summary.get("tasks")):
        return card
    rows = [
        (
            *map(as_text, (one["task"], one["metric"])),
            f"{one['shots']}",
            f"{one['examples']:,}",
            with_error(one["value"], one["stderr"]),
            with_error(one["float_value"], one["float_stderr"]),
        )
        for one in scores
    ]
    lines = table([("Task", "Metric", "Shots", "Examples", "This checkpoint", "Float model"), *rows])
    method = "By lm-evaluation-harness, without the chat template. The errors are standard errors."
    metadata, body = split_card(card := with_section(card, "tasks", f"## Tasks\n\n{lines}\n\n{method}"))
    name, results = f"{summary['base_model'].split('/')[-1]}, {summary['bpw']:.2f} bpw", _results(scores)
    listed = metadata.get("model-index")
    # The Hub reads the first entry alone, so a user's own results join it.
    if theirs := [result for one in (listed if isinstance(listed, list) else ()) for result in _others(one)]:
        return join_card(metadata | {"model-index": [{"name": name, "results": results + theirs}]}, body)
    return with_generated(card, "model-index", [{"name": name, "results": results}])


def _others(entry: Any) -> list[Any]:
    results = entry.get("results") or () if isinstance(entry, dict) else ()
    return [result for result in results if _SOURCE not in str(result)]


def _results(scores: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {}
    for one in scores:
        dataset = {"name": one["task"], "type": one["dataset"], "args": {"num_few_shot": one["shots"]}}
        head = {"task": {"type": "text-generation"}, "dataset": dataset, "metrics": []}
        source = {"name": _SOURCE, "url": "https://github.com/EleutherAI/lm-evaluation-harness"}
        metrics = results.setdefault(one["task"], head | {"source": source})["metrics"]
        metrics.append({"type": one["metric"], "value": one["value"]})
        metrics += [] if one["stderr"] is None else [{"type": f"{one['metric']}_stderr", "value": one["stderr"]}]
    return list(results.values())
