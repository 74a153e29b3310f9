"""Draws plots as PNG bytes, and saves one beside a file of results."""

import io
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_mixq.spec import MixqError
from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.utils.io import replacing, require_new_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELLED_BLOCKS = 64


def width_mark(bits: float | None) -> str:
    """Returns one character for a width: a digit, "t" for ternary, "f" for float, or "." for no layer."""
    if bits is None:
        return "."
    if 1.5 < bits < 1.8:
        return "t"
    return "f" if bits > 15.5 else str(min(round(bits), 9))


def width_table(plan: Plan, local_name: Callable[[str], str]) -> dict[str, list[float | None]]:
    """Returns each kind of layer's width in each block. Experts are averaged."""
    cells = defaultdict(list)
    for layer, scheme in plan:
        if layer.block is not None and layer.role != "router":
            kind = f"{layer.expert.group}.{layer.expert.projection}" if layer.expert else layer.name
            cells[local_name(kind), layer.block].append(scheme.bits)
    depth = 1 + max(block for _, block in cells)
    table: dict[str, list[float | None]] = {}
    for (name, block), widths in cells.items():
        table.setdefault(name, [None] * depth)[block] = statistics.fmean(widths)
    return table


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and pyplot would change the user's backend

    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def _png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()


def bits_picture(table: Mapping[str, Sequence[float | None]]) -> bytes:
    """Draws a `width_table`."""
    widths = np.array(list(table.values()), float)  # None becomes NaN, which is left blank
    kinds, depth = widths.shape
    figure = _figure(min(max(2.6 + 0.22 * depth, 5), 16), 1.2 + 0.27 * kinds)
    axes = figure.add_subplot()
    axes.imshow(widths, cmap="YlGnBu", vmin=1, vmax=9, aspect="auto")
    axes.set_yticks(range(kinds), list(table), fontsize=8)
    axes.set_xticks(range(0, depth, max(depth // 15, 1)))
    axes.tick_params(labelsize=8)
    axes.set_xlabel("block")
    axes.set_title("Bits by block and layer", fontsize=10)
    if depth <= 2 * _MOST_LABELLED_BLOCKS:
        size = 8 if depth <= _MOST_LABELLED_BLOCKS else 6
        for (y, x), bits in np.ma.ndenumerate(np.ma.masked_invalid(widths)):
            axes.text(x, y, width_mark(bits), ha="center", va="center", size=size, color="w" if bits > 5 else "k")
    return _png(figure)


def trade_off_picture(allocation: Mapping[str, Any]) -> bytes:
    figure = _figure(6.4, 4.2)
    axes = figure.add_subplot()
    series = (
        ("mixed", allocation["maps"].values(), "target_label", -11),
        ("uniform", allocation["uniform"], "scheme", 5),
    )
    for label, entries, key, lift in series:
        points = sorted((entry["file_bytes"] / 1e6, entry["predicted_kl"], entry[key]) for entry in entries)
        sizes, divergences, _ = zip(*points, strict=True)
        axes.plot(sizes, divergences, "o-", label=label)
        for size, divergence, name in points:
            axes.annotate(name, (size, divergence), (lift, lift), textcoords="offset points", size=8)
    axes.set(xlabel="weight files (MB)", ylabel="predicted KL", yscale="log")
    axes.set_title(allocation["model"], parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    return _png(figure)


def comparison_picture(base: str, points: Sequence[tuple[str, int, float, Sequence[float]]]) -> bytes:
    """Plots KL against size. A point is a checkpoint's name, bytes, mean KL, and that mean's 95% interval."""
    figure = _figure(6.4, 4.2)
    axes = figure.add_subplot()
    for name, size, mean, (low, high) in points:
        axes.errorbar(size / 1e6, mean, [[mean - low], [high - mean]], fmt="o", capsize=3)
        axes.annotate(name, (size / 1e6, mean), (5, 5), textcoords="offset points", size=8, parse_math=False)
    axes.set(xlabel="weight files (MB)", ylabel="KL, with its 95% interval", yscale="log", xmargin=0.15)
    axes.set_title(base, parse_math=False)
    axes.grid(alpha=0.3, which="both")
    return _png(figure)


def require_new_results(path: Path, overwrite: bool, inputs: Sequence[Path], has_plot: bool = True) -> None:
    """Refuses, before the work, a place where a JSON file and the plot beside it can't or mustn't be written."""
    if path.suffix.lower() == ".png":
        raise MixqError(f"{path} would be overwritten by its own plot. Give a .json name, and the plot goes beside it.")
    require_new_file(path, overwrite, inputs)
    if has_plot:
        require_new_file(path.with_suffix(".png"), overwrite, inputs)


def write_plot(beside: Path, picture: bytes) -> None:
    with replacing(beside.with_suffix(".png")) as scratch:
        scratch.write_bytes(picture)
