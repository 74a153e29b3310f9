"""Several checkpoints side by side, as text for a terminal."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_mixq.cli.console import quality_rows, score_rows, table
from hf_mixq.publish.quality import headline, output_rows
from hf_mixq.spec import format_size

_WIDTH, _HEIGHT = 56, 12
Point = tuple[str, int, float, Sequence[float]]


def points_of(entries: Sequence[Mapping[str, Any]]) -> list[Point]:
    """Those that a logarithmic axis of KL can show."""
    known = [one for one in entries if one.get("quality", {}).get("mean_kl_divergence", 0) > 0]
    return [
        (one["name"], one["file_bytes"], one["quality"]["mean_kl_divergence"], one["quality"]["mean_kl_ci95"])
        for one in known
    ]


def without_folders(entries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For a file that may be published: of absolute paths, only the last parts that tell them apart."""
    paths = {one["name"]: Path(one["name"]).parts[1:] for one in entries if os.path.isabs(one["name"])}
    depths = range(1, 1 + max(map(len, paths.values()), default=0))
    kept = next((depth for depth in depths if len({parts[-depth:] for parts in paths.values()}) == len(paths)), 1)

    def shortened(entry: Mapping[str, Any]) -> dict[str, Any]:
        short = "/".join(paths[name][-kept:]) if (name := entry["name"]) in paths else name
        error = {"error": entry["error"].replace(name, short)} if "error" in entry else {}
        return {**entry, "name": short, **error}

    return list(map(shortened, entries))


def _figures(quality: Mapping[str, Any]) -> dict[str, str]:
    if rows := output_rows(quality):
        return dict(rows)
    domains = {name: f"{own['mean_kl_divergence']:.4f}" for name, own in quality.get("by_domain", {}).items()}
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
    entries = sorted((one for one in document["checkpoints"] if "error" not in one), key=lambda one: one["file_bytes"])
    marks, parts = {one["name"]: chr(ord("A") + number % 26) for number, one in enumerate(entries)}, []
    if entries:
        figures = [_figures(one["quality"]) for one in entries]
        titles = dict.fromkeys(title for own in figures for title in own)
        rows = [
            (marks[one["name"]], one["name"], format_size(one["file_bytes"]), *(own.get(key, "") for key in titles))
            for one, own in zip(entries, figures, strict=True)
        ]
        parts.append(table([("Base", document["base"]), quality_rows(entries[0]["quality"])[0]]))
        parts.append(table([("", "Checkpoint", "Size", *titles), *rows]))
    if len(points := points_of(entries)) > 1:
        parts.append(_plot(points, marks))
    if entries and "tasks" in entries[0]:
        parts.append(table(score_rows({marks[one["name"]]: one["tasks"] for one in entries})))
    failures = [f"{one['name']} failed: {one['error']}" for one in document["checkpoints"] if "error" in one]
    return "\n\n".join(parts + failures)


def family_text(sizes: Mapping[str, Mapping[str, Any]]) -> str:
    done = [one for one in sizes.values() if "error" not in one]
    rows = [
        (
            one["output"],
            format_size(one["result_bytes"]),
            f"{one['bpw']:.3f}",
            headline(one["quality"])[1],
            f"{one['seconds']['total']:.0f} s" if "seconds" in one else "done before" * one.get("reused", False),
        )
        for one in done
    ]
    header = ("Folder", "Size", "Bits per weight", headline(done[0]["quality"] if done else None)[0], "")
    failures = [f"{label} failed: {one['error']}" for label, one in sizes.items() if "error" in one]
    again = ["The others are saved. Run the same command again to make what is missing."] * bool(failures and done)
    return "\n".join([table([header, *rows])] * bool(done) + failures + again)
