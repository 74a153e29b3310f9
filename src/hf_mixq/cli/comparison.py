"""Several checkpoints side by side, as text for a terminal."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_mixq.cli.console import quality_rows, score_rows, table
from hf_mixq.publish.quality import headline, output_rows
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
    depths = range(1, 1 + max(map(len, paths.values()), default=0))
    kept = next((depth for depth in depths if len({parts[-depth:] for parts in paths.values()}) == len(paths)), 1)

    def shortened(entry: Mapping[str, Any]) -> dict[str, Any]:
        name = entry["name"]
        short = "/".join(paths[name][-kept:]) if name in paths else name
        error = {"error": entry["error"].replace(name, short)} if "error" in entry else {}
        return {**entry, "name": short, **error}

    return list(map(shortened, entries))


def _figures(quality: Mapping[str, Any]) -> dict[str, str]:
    if rows := output_rows(quality):
        return dict(rows)
    domains = {name: f"{domain['mean_kl_divergence']:.4f}" for name, domain in quality.get("by_domain", {}).items()}
    rest = {"Top-1": f"{quality['top1_agreement']:.1%}", "Perplexity": f"× {quality['perplexity_ratio']:.3f}"}
    if loops := quality.get("loops"):
        rest[f"Loops (float: {loops['reference']})"] = "{candidate} of {answers}".format(**loops)
    return {"KL (95% interval)": headline(quality)[1], **domains, **rest}


def _plot(points: Sequence[Point], marks: Mapping[str, str]) -> str:
    def places(values: Sequence[float], room: int) -> list[int]:
        return [round((room - 1) * (value - min(values)) / ((max(values) - min(values)) or 1)) for value in values]

    names, sizes, means, _ = zip(*points, strict=True)
    rows = [[""] * _WIDTH for _ in range(_HEIGHT)]
    for name, x, y in zip(names, places(sizes, _WIDTH), places([*map(math.log, means)], _HEIGHT), strict=True):
        rows[-1 - y][x] += marks[name]
    labels = [f"{max(means):.4f}", *[""] * (_HEIGHT - 2), f"{min(means):.4f}"]
    lines = [
        f"{label:>8} |{''.join(cell or ' ' for cell in row)}".rstrip() for label, row in zip(labels, rows, strict=True)
    ]
    ends = f"{format_size(min(sizes)):<{_WIDTH // 2}}{format_size(max(sizes)):>{_WIDTH // 2}}"
    return "\n".join(
        ["KL against size; the KL axis is logarithmic", *lines, f"{'':>8} +{'-' * _WIDTH}", f"{'':>10}{ends}"]
    )


def comparison_text(document: Mapping[str, Any]) -> str:
    entries = [entry for entry in document["checkpoints"] if "error" not in entry]
    entries.sort(key=lambda entry: entry["file_bytes"])
    marks = {entry["name"]: chr(ord("A") + number % 26) for number, entry in enumerate(entries)}
    parts = []
    if entries:
        figures = [_figures(entry["quality"]) for entry in entries]
        titles = dict.fromkeys(title for cells in figures for title in cells)
        rows = [
            (
                marks[entry["name"]],
                entry["name"],
                format_size(entry["file_bytes"]),
                *(cells.get(key, "") for key in titles),
            )
            for entry, cells in zip(entries, figures, strict=True)
        ]
        parts.append(table([("Base", document["base"]), quality_rows(entries[0]["quality"])[0]]))
        parts.append(table([("", "Checkpoint", "Size", *titles), *rows]))
    points = points_of(entries)
    if len(points) > 1:
        parts.append(_plot(points, marks))
    if entries and "tasks" in entries[0]:
        parts.append(table(score_rows({marks[entry["name"]]: entry["tasks"] for entry in entries})))
    failures = [f"{entry['name']} failed: {entry['error']}" for entry in document["checkpoints"] if "error" in entry]
    return "\n\n".join(parts + failures)


def family_text(sizes: Mapping[str, Mapping[str, Any]]) -> str:
    done = [size for size in sizes.values() if "error" not in size]
    failures = [f"{label} failed: {size['error']}" for label, size in sizes.items() if "error" in size]
    if not done:
        return "\n".join(failures)
    rows = [("Folder", "Size", "Bits per weight", headline(done[0]["quality"])[0], "")]
    for size in done:
        reused = "done before" if size.get("reused") else ""
        rows.append(
            (
                size["output"],
                format_size(size["result_bytes"]),
                f"{size['bpw']:.3f}",
                headline(size["quality"])[1],
                f"{size['seconds']['total']:.0f} s" if "seconds" in size else reused,
            )
        )
    if failures:
        failures.append("The others are saved. Run the same command again to make what is missing.")
    return "\n".join([table(rows), *failures])
