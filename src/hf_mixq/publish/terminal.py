"""The few lines that a run prints when it ends, from the command and from Python."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hf_mixq.publish.memory import memory_text, placement_rows
from hf_mixq.publish.quality import Row, headline, is_uniform_better, tool_calls_text
from hf_mixq.spec import format_size

UNIFORM_IS_BETTER = "Uniform is better than this result. More calibration text, or more like its use, may help."


def table(rows: Collection[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


def loaders_text(loaders: Sequence[str]) -> str:
    return " and ".join(loaders) + ("" if " build " in loaders[0] else ", as a small copy")


def summary_rows(summary: Mapping[str, Any]) -> list[Row]:
    sizes = f"{format_size(summary['source_bytes'])} → {format_size(summary['result_bytes'])}"
    bits = "{whole_file_bpw:.2f} bits per weight, and {bpw:.2f} in the quantized layers".format(**summary)
    rows: list[Row] = [("Size", f"{sizes}: {bits}"), *_quality_rows(summary["quality"])]
    if serving := summary.get("serving"):
        rows.append(("Memory to serve", f"{memory_text(serving)} at {serving['context_tokens']:,} tokens"))
        if "ram_bytes" in serving:
            rows += placement_rows(serving["placement"], serving.get("unused_ram_bytes", 0))
    needs = summary["requirements"]
    rows.append(("Made for", summary["runtime"]))
    if needs.get("rehearsed_in"):
        rows.append(("Run in", loaders_text(needs["rehearsed_in"])))
    if needs["vllm_version"]:
        splits = ", ".join(map(str, needs["tensor_parallel_sizes"]))
        rows.append(("Tensor-parallel sizes", f"{splits}. Others may give wrong output without an error"))
    doubts = [*summary.get("warnings", ()), *([UNIFORM_IS_BETTER] if is_uniform_better(summary) else [])]
    return rows + [("Warning", doubt) for doubt in doubts]


def _quality_rows(quality: Mapping[str, Any] | None) -> list[Row]:
    title, value = headline(quality)
    if not quality or "top1_agreement" not in quality:
        return [(title, value)]
    rows: list[Row] = [
        (title, f"{value} from the float model, on {quality['tokens_compared']:,} held-out tokens; lower is better"),
        ("Same first choice", f"{quality['top1_agreement']:.1%} of those tokens"),
    ]
    if "tool_calls" in quality:
        rows.append(("Same tool call", tool_calls_text(quality["tool_calls"])))
    return rows
