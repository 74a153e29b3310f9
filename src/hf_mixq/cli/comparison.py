"""Several checkpoints side by side, as text for a terminal."""

import itertools
import math
import os
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hf_mixq.cli.console import held_out_row, table
from hf_mixq.publish.quality import (
    format_kl,
    headline,
    output_figures,
    score_rows,
    side_by_side,
    tool_calls_text,
    with_interval,
)
from hf_mixq.spec import format_size

_WIDTH = 56
_HEIGHT = 12
Point = tuple[str, int, float, Sequence[float]]


def points_of(entries: Sequence[Mapping[str, Any]]) -> list[Point]:
    """Returns a point for each entry with a positive KL, since a logarithmic axis can show no other."""
    return [
        (entry["name"], entry["file_bytes"], entry["quality"]["mean_kl_divergence"], entry["quality"]["mean_kl_ci95"])
        for entry in entries
        if entry.get("quality", {}).get("mean_kl_divergence", 0) > 0
    ]


def without_folders(entries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Shortens absolute paths to the last parts that tell them apart, since the results may be published."""
    paths = {entry["name"]: Path(entry["name"]).parts[1:] for entry in entries if os.path.isabs(entry["name"])}
    distinct = set(paths.values())
    kept = 1
    while len({parts[-kept:] for parts in distinct}) < len(distinct):
        kept += 1
    public = [dict(entry) for entry in entries]
    for entry in public:
        name = entry["name"]
        if name in paths:
            entry["name"] = "/".join(paths[name][-kept:])
        if "error" in entry:
            entry["error"] = entry["error"].replace(name, entry["name"])
    return public


def _brief_figures(quality: Mapping[str, Any]) -> dict[str, str]:
    """Returns the main figures, under titles that are short enough to head columns."""
    if "texts_compared" in quality:
        return output_figures(quality)
    shown = {
        "KL (95% interval)": with_interval(quality),
        **{name: format_kl(domain["mean_kl_divergence"]) for name, domain in quality.get("by_domain", {}).items()},
        "Top-1": f"{quality['top1_agreement']:.1%}",
        "Perplexity": f"× {quality['perplexity_ratio']:.3f}",
    }
    if "tool_calls" in quality:
        shown["Same tool call"] = "{same} of {calls}".format(**quality["tool_calls"])
    loops = quality.get("loops")
    if loops:
        shown[f"Loops (float: {loops['reference']})"] = "{candidate} of {answers}".format(**loops)
    return shown


def _row_for_each(checkpoints: Mapping[str, Mapping[str, str]]) -> str:
    """Lays out each checkpoint's cells in a row. The cells' keys are the titles of the columns."""
    titles, *rows = zip(*side_by_side(checkpoints), strict=True)
    return table([("Checkpoint", *titles[1:]), *rows])


def _place(value: float, values: Sequence[float], room: int) -> int:
    """Returns where `value` lies on an axis of `room` characters that spans `values`."""
    return round(np.interp(value, (min(values), max(values)), (0, room - 1)))


def _plot(points: Sequence[Point]) -> str:
    _, sizes, means, _ = zip(*points, strict=True)
    heights = [math.log(mean) for mean in means]
    cells = [[""] * _WIDTH for _ in range(_HEIGHT)]
    for mark, size, mean, _ in points:
        cells[-1 - _place(math.log(mean), heights, _HEIGHT)][_place(size, sizes, _WIDTH)] += mark
    rows = [["", "|" + "".join(cell or " " for cell in row)] for row in cells]
    rows[0][0] = f"{max(means):.4f}"
    rows[-1][0] = f"{min(means):.4f}"
    rows.append(["", "+" + "-" * _WIDTH])
    rows.append(["", format_size(min(sizes)).ljust(_WIDTH - 8) + format_size(max(sizes))])
    return f"KL against size; the KL axis is logarithmic\n{table(rows)}"


def comparison_text(document: Mapping[str, Any]) -> str:
    failures = [f"{entry['name']} failed: {entry['error']}" for entry in document["checkpoints"] if "error" in entry]
    entries = [entry for entry in document["checkpoints"] if "error" not in entry]
    if not entries:
        return "\n\n".join(failures)
    entries.sort(key=lambda entry: entry["file_bytes"])
    # A letter stands for each checkpoint in the plot and in the table of scores.
    marked = list(zip(itertools.cycle(string.ascii_uppercase), entries))
    cells = {
        f"{mark}  {entry['name']}": {"Size": format_size(entry["file_bytes"]), **_brief_figures(entry["quality"])}
        for mark, entry in marked
    }
    parts = [table([("Base", document["base"]), held_out_row(entries[0]["quality"])]), _row_for_each(cells)]
    points = points_of([entry | {"name": mark} for mark, entry in marked])
    if len(points) > 1:
        parts.append(_plot(points))
    if "tasks" in entries[0]:
        parts.append(table(score_rows({mark: entry["tasks"] for mark, entry in marked})))
    return "\n\n".join(parts + failures)


def family_text(sizes: Mapping[str, Mapping[str, Any]], others: Sequence[Mapping[str, Any]] = ()) -> str:
    done = {size["output"]: _family_cells(size) for size in sizes.values() if "error" not in size}
    for other in others:
        done[other["name"]] = {"Size": format_size(other["file_bytes"]), **_quality_cells(other["quality"])}
    failures = [f"{label} failed: {size['error']}" for label, size in sizes.items() if "error" in size]
    if not done:
        return "\n".join(failures)
    if failures:
        failures.append("The others are saved. Run the same command again to make what is missing.")
    return "\n".join([_row_for_each(done), *failures])


def _quality_cells(quality: Mapping[str, Any] | None) -> dict[str, str]:
    cells = dict([headline(quality)])
    if quality and "tool_calls" in quality:
        cells["Same tool call"] = tool_calls_text(quality["tool_calls"])
    return cells


def _family_cells(size: Mapping[str, Any]) -> dict[str, str]:
    cells = {"Size": format_size(size["result_bytes"]), "Bits per weight": f"{size['bpw']:.3f}"}
    cells |= _quality_cells(size["quality"])
    if "seconds" in size:
        cells["Time"] = f"{size['seconds']['total']:.0f} s"
    elif size.get("reused"):
        cells["Time"] = "done before"
    return cells
