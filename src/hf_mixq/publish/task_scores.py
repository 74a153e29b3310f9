"""lm-eval's scores, for a card's text and its `model-index`."""

from collections.abc import Mapping
from typing import Any

from hf_mixq.publish.card_merge import SCORES_SOURCE, join_card, split_card, with_generated, with_section, without_scores
from hf_mixq.publish.markdown import as_text, table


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
    listed = without_scores(metadata).get("model-index")
    # The Hub reads the first entry alone, so the scores join a user's own.
    if isinstance(listed, list) and listed and isinstance(first := listed[0], dict):
        joined = first | {"results": [*(first.get("results") or ()), *results]}
        return join_card(metadata | {"model-index": [joined, *listed[1:]]}, body)
    return with_generated(card, "model-index", [{"name": name, "results": results}])


def _results(scores: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {}
    for one in scores:
        dataset = {"name": one["task"], "type": one["dataset"], "args": {"num_few_shot": one["shots"]}}
        head = {"task": {"type": "text-generation"}, "dataset": dataset, "metrics": []}
        source = {"name": SCORES_SOURCE, "url": "https://github.com/EleutherAI/lm-evaluation-harness"}
        metrics = results.setdefault(one["task"], head | {"source": source})["metrics"]
        metrics.append({"type": (kind := one["metric"].replace(", ", "_")), "value": one["value"]})
        metrics += [] if one["stderr"] is None else [{"type": f"{kind}_stderr", "value": one["stderr"]}]
    return list(results.values())
