"""Prints and plots what `compare.py` measured. Results are keyed by METHOD:BPW."""

import re
import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from hf_mixq.cli.console import table

DOMAINS = ("encyclopedia", "chat", "code", "multilingual")
# "ext" is tuned with enable_alg_ext, and "ext-more-text" has the tokens of our best run too.
_TUNED = ("auto-round-tuned", "auto-round-ext")
RIVALS = {
    "fast": ("auto-round-untuned",),
    "fast-mkl": ("auto-round-untuned",),
    "default": (*_TUNED, "uniform", "rtn", "baseline"),
    "default-mkl": _TUNED,
    "best": (*_TUNED, "auto-round-ext-more-text"),
    "uniform": (),
    "rtn": (),
    "compressed-tensors": ("gptq", "default"),
    "mlx": ("mlx-convert",),
    "preset": ("gptq",),
    "nvfp4-fp8": (),
    "size": (),  # compressed-tensors, where size:116MB names the whole file
}
_LINES = {
    "auto-round-untuned": ("auto-round, untuned", "s--"),
    "auto-round-tuned": ("auto-round, tuned", "s--"),
    "auto-round-ext": ("auto-round, enable_alg_ext", "s--"),
    "auto-round-ext-more-text": ("auto-round, enable_alg_ext, more text", "s--"),
    "gptq": ("GPTQ", "D"),
    "fast": ("hf-mixq, fast", "o-"),
    "default": ("hf-mixq, default", "o-"),
    "best": ("hf-mixq, best", "o-"),
}


def mean_kl(result: dict, domains: tuple[str, ...] = DOMAINS[:3]) -> float:
    """Multilingual text loses several times as much as the others, and would decide a mean of all four."""
    return statistics.fmean(result["kl"][domain] for domain in domains)


def print_table(results: Mapping[str, dict], forward_seconds: float) -> None:
    rows = [("Run", "MB", *DOMAINS, "KL", "Perplexity", "Seconds", "CPU seconds", "Forward passes", "Peak MB")]
    for name, result in results.items():
        cost = ("",) * 4
        if seconds := result.get("seconds"):
            cost = (
                f"{seconds:.0f}",
                f"{result['cpu_seconds']:.0f}",
                f"{seconds / forward_seconds:.1f}",
                f"{result['peak_bytes'] / 1e6:.0f}",
            )
        divergences = (f"{value:.4f}" for value in (*result["kl"].values(), mean_kl(result)))
        rows.append((name, f"{result['bytes'] / 1e6:.1f}", *divergences, result["perplexity"], *cost))
    print(table(rows))


def print_ratios(results: Mapping[str, dict]) -> None:
    for name, ours in results.items():
        method, bpw = name.split(":")
        for rival in (rival for rival in RIVALS.get(method, ()) if f"{rival}:{bpw}" in results):
            theirs = results[f"{rival}:{bpw}"]
            line = f"{name} against {rival}: {mean_kl(ours) / mean_kl(theirs):.2f} × the KL"
            line += f" ({mean_kl(ours, DOMAINS) / mean_kl(theirs, DOMAINS):.2f} × with multilingual text)"
            if "seconds" in ours and "seconds" in theirs:
                line += f", {theirs['seconds'] / ours['seconds']:.1f} × as fast"
                line += f", {ours['cpu_seconds'] / theirs['cpu_seconds']:.2f} × the CPU time"
                line += f", {ours['peak_bytes'] / theirs['peak_bytes']:.2f} × the peak memory"
            print(line)


def plot(results: Mapping[str, dict], path: Path) -> None:
    """Size is in bits per weight: the files' bytes would hold it against a tool that saves its embedding in fp32."""
    figure = Figure(figsize=(6.4, 4.8), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="size, bits per weight", ylabel="held-out KL", yscale="log")
    for method, (label, style) in _LINES.items():
        runs = [name for name in results if re.fullmatch(rf"{method}:[\d.]+", name)]
        if points := sorted((float(name.split(":")[1]), mean_kl(results[name])) for name in runs):
            axes.plot(*zip(*points, strict=True), style, label=label)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.set_yticks([tick for tick in (0.02, 0.05, 0.1, 0.2, 0.5, 1) if axes.viewLim.containsy(tick)])
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    figure.savefig(path)
