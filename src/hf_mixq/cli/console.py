"""Results as text for a terminal."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from hf_mixq.formats.common.checkpoint import Verdict
from hf_mixq.publish.card import with_error
from hf_mixq.publish.quality import loop_rows, loses_to_uniform, output_rows, position_rows, with_interval
from hf_mixq.spec import format_size


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


def outline_text(document: Mapping[str, Any], indent: str = "", are_sizes: bool = False) -> str:
    lines = []
    for key, value in document.items():
        if isinstance(value, Mapping):
            lines += [f"{indent}{key}:", outline_text(value, f"{indent}  ", "bytes" in str(key))] if value else []
        elif value is not None and value != []:
            is_size = type(value) is int and 0 <= value < 2**63 and (str(key).endswith("bytes") or are_sizes)
            shown = format_size(value) if is_size else f"{value:.6g}" if isinstance(value, float) else value
            lines.append(f"{indent}{key}: {shown}")
    return "\n".join(lines)


def quality_rows(quality: Mapping[str, Any]) -> list[tuple[str, str]]:
    if "texts_compared" in quality:
        return [("Held-out text", f"{quality['dataset']}, {quality['texts_compared']:,} texts"), *output_rows(quality)]
    perplexity = "{reference_perplexity:.2f} → {candidate_perplexity:.2f} (× {perplexity_ratio:.3f})".format(**quality)
    return [
        ("Held-out text", f"{quality['dataset']}, {quality['tokens_compared']:,} tokens"),
        ("KL", f"{with_interval(quality)}; 99th percentile {quality['p99_kl_divergence']:.3f}"),
        *((f"KL, {domain}", with_interval(figures)) for domain, figures in quality.get("by_domain", {}).items()),
        *position_rows(quality),
        ("Agreement", f"top-1 {quality['top1_agreement']:.1%}, top-5 {quality['top5_agreement']:.1%}"),
        ("Perplexity", perplexity),
        *loop_rows(quality),
    ]


def score_rows(columns: Mapping[str, Sequence[Mapping[str, Any]]]) -> list[tuple[str, ...]]:
    rows = [("Task", "Metric", "Float model", *columns)]
    for scores in zip(*columns.values(), strict=False):
        first = scores[0]
        cells = (with_error(score["value"], score["stderr"]) for score in scores)
        rows.append((first["task"], first["metric"], with_error(first["float_value"], first["float_stderr"]), *cells))
    return rows


def _checkpoint_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    needs = summary["requirements"]
    bpw = "{bpw:.4f} in the quantized layers, {whole_file_bpw:.2f} over the whole file".format(**summary)
    rows = [
        ("Size", f"{format_size(summary['source_bytes'])} → {format_size(summary['result_bytes'])}"),
        ("Bits per weight", bpw),
        ("Layers by width", ", ".join(f"{count} at {width}" for width, count in summary["histogram"].items())),
    ]
    if summary["quality"]:
        rows += quality_rows(summary["quality"])
    if uniform := summary.get("uniform"):
        size = format_size(summary["result_bytes"] + uniform["added_bytes"])
        rows.append(("Uniform KL", f"{with_interval(uniform['quality'])}, at {uniform['scheme']} and {size}"))
        if loses_to_uniform(summary):
            rows.append(("", "That is better than this result. More calibration text, or more like its use, may help."))
    if "calibration" in summary:
        rows.append(("Calibration", summary["calibration"]))
    overfit = summary.get("overfit")
    if overfit is not None:
        rows.append(
            (
                "Overfit",
                f"{overfit:.0%} of the KL. Four times the text would lower the KL by about {0.75 * overfit:.0%}",
            )
        )
    if not summary["quality"] and summary.get("predicted_kl") is not None:
        rows.append(("Predicted KL", f"{summary['predicted_kl']:.4f}"))
    if serving := summary.get("serving"):
        rows.append(
            ("Memory to serve", f"{format_size(serving['total_bytes'])} at {serving['context_tokens']:,} tokens")
        )
    if loaders := needs.get("rehearsed_in"):
        rows.append(("Run in", " and ".join(loaders) + ("" if " build " in loaders[0] else ", as a small copy")))
    rows.append(("Made for", f"{', '.join(needs['runtimes'])}, by hf-mixq's tables. `hf-mixq check` runs what it can"))
    if needs["vllm_version"]:
        kernels = f" Kernels: {'; '.join(needs['vllm_kernels'])}." if needs["vllm_kernels"] else ""
        splits = ", ".join(map(str, needs["tensor_parallel_sizes"]))
        rows.append(("vLLM", f"{needs['vllm_version']} or later.{kernels} Tensor-parallel sizes: {splits}"))
        rows.append(("", "Other tensor-parallel sizes may give wrong output without an error."))
        rows += [("GPUs", line) for line in needs.get("gpus", ())]
        if "vllm-marlin" not in needs["runtimes"] and not needs.get("gpus"):
            rows.append(("", "For ROCm or an older vLLM, use --runtime vllm-marlin."))
    return rows


def checkpoint_text(summary: Mapping[str, Any]) -> str:
    base = summary.get("merged_into")
    merged = f", merged into {base['name']}" if base else ""
    made = f"hf-mixq {summary['hf_mixq_version']}, for {summary['runtime']}"
    rows = [("Base", summary["base_model"] + merged), ("Made by", made), *_checkpoint_rows(summary)]
    rows += [("Warning", doubt) for doubt in summary.get("warnings", ())]
    scores = [table(score_rows({"This checkpoint": summary["tasks"]}))] if summary.get("tasks") else []
    return "\n\n".join([table(rows), *scores])


def _stages(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{stage} {spent:.0f}" for stage, spent in seconds.items() if stage != "total" and spent >= 0.5)


def summary_text(summary: Mapping[str, Any]) -> str:
    rows = [("Saved to", summary["output"]), *_checkpoint_rows(summary)]
    seconds = summary["seconds"]
    peaks = ", ".join(f"{format_size(peak)} {place}" for place, peak in summary["peak_memory_bytes"].items())
    rows += [("Time", f"{seconds['total']:.0f} s ({_stages(seconds)})"), ("Peak memory", peaks)]
    return f"Bits by layer, one character a block:\n{table(list(summary['bits_by_layer'].items()))}\n\n{table(rows)}"


def verdict_text(verdict: Verdict) -> str:
    if not verdict.supported:
        return "\n  ".join(["hf-mixq doesn't support this model, so it can't say that it will load:", *verdict.faults])
    server = verdict.server
    place = verdict.runtime + (f" with tensor parallelism {verdict.tensor_parallel}" if server else "")
    if verdict.faults:
        return "\n  ".join([f"It will not load in {place}:", *verdict.faults, *verdict.notes])
    unknown = f"Its files show no fault for {place}, but whether that runs its architecture is not known."
    lines = [f"It will load in {place}." if verdict.known else unknown]
    if verdict.ran:
        agreement = ", which agree" if len(verdict.ran) > 1 else ""
        lines.append(f"Loaded and run on the CPU: {' and '.join(verdict.ran)}{agreement}.")
    rules = f", and hf-mixq's tables of what {server} accepts. {server} was not run" if server else ""
    lines.append(f"Read: {verdict.basis}{rules}.")
    if verdict.wrong_splits:
        sizes = " or ".join(map(str, verdict.wrong_splits))
        lines.append(f"With tensor parallelism {sizes}, it gives wrong output, often without an error.")
    elif server:
        lines.append("Its groups survive 2, 4 and 8 ranks where its heads do. Other sizes may give wrong output.")
    return "\n  ".join([*lines, *verdict.notes])


def plan_text(document: Mapping[str, Any]) -> str:
    def cells(plan: Mapping[str, Any]) -> tuple[str, ...]:
        return f"{plan['achieved_bpw']:.3f}", format_size(plan["file_bytes"]), f"{plan['predicted_kl']:.4g}"

    entries = [(f"mixed {label}", plan) for label, plan in document["maps"].items()]
    uniform = [*document["uniform"], *filter(None, (plan["uniform"] for _, plan in entries))]
    entries += {f"uniform {plan['scheme']}": plan for plan in uniform}.items()
    rows: list[tuple[str, ...]] = [("Plan", "Bits per weight", "Size", "Predicted KL", "Uniform, nearest in size")]
    for label, plan in sorted(entries, key=lambda entry: entry[1]["file_bytes"]):
        twin = plan.get("uniform")
        nearest = "{}: {} bits, {}, {}".format(twin["scheme"], *cells(twin)) if twin else ""
        rows.append((label, *cells(plan), nearest))
    return (
        f"{table(rows)}\n\nA uniform scheme that is nearest to a mixed plan has that plan's embedding and head.\n"
        "Predicted KL is for text like the calibration text. On other text, KL can be several times as high."
    )


def dry_run_text(document: Mapping[str, Any]) -> str:
    def by_device(key: str) -> str:
        return f"{format_size(document[key]['gpu'])} on a GPU, {format_size(document[key]['cpu'])} on a CPU"

    sizes = ("file_bytes", "float_bytes", "kv_cache_bytes", "serving_bytes")
    seconds = document["seconds"]
    targets: list[tuple[str, ...]] = [
        ("Target", "Bits per weight", "File", "Float in it", "Cache", f"To serve {document['context_tokens']:,} tokens")
    ]
    for label, bpw in document["bpw"].items():
        targets.append((label, f"{bpw:.2f}", *(format_size(document[key][label]) for key in sizes)))
    reasons = {reason: size for by_reason in document["float_reasons"].values() for reason, size in by_reason.items()}
    floats = [("" if row else "Stays float", format_size(size), why) for row, (why, size) in enumerate(reasons.items())]
    ranges = [
        ("Float weights", format_size(document["source_bytes"])),
        ("Possible bits per weight", "{:.3f} to {:.3f}".format(*document["bpw_range"])),
        ("Possible sizes", " to ".join(map(format_size, document["file_bytes_range"]))),
    ]
    time = f"about {timedelta(seconds=seconds['total'])} a size on this {document['device']} ({_stages(seconds)} s)"
    if "writing text" not in seconds:
        time += ", and more if the model must write what a dataset lacks"
    up_to = "up to " if document["least_calibration_tokens"] < document["calibration_tokens"] else ""
    work = [
        ("Calibration", f"{up_to}{document['calibration_tokens']:,} tokens"),
        ("Working memory", f"{by_device('working_bytes')}, beside the weights, which may be offloaded"),
        ("Stored activations", f"{by_device('activation_bytes')}; what memory can't hold goes to the cache folder"),
        ("Peak memory", f"about {by_device('peak_bytes')}, with nothing offloaded; it uses more if that is free"),
        ("Time", time),
    ]
    parts = (table(targets), table(floats), table(ranges), f"To quantize:\n{table(work)}")
    return "\n\n".join(filter(None, (*parts, document["format_advice"], document["advice"])))


def cache_text(document: Mapping[str, Any]) -> str:
    lines = [f"Removed {format_size(document['freed_bytes'])}."] if document["freed_bytes"] else []
    if not document["models"]:
        return "\n".join([*lines, f"The cache in {document['folder']} is empty."])
    rows = [("Model", "Size", "Of which")]
    for name, by_kind in document["models"].items():
        parts = ", ".join(f"{kind} {format_size(size)}" for kind, size in by_kind.items())
        rows.append((name, format_size(sum(by_kind.values())), parts))
    lines.append(f"The cache in {document['folder']} holds {format_size(document['bytes'])}. --clear empties it.")
    return "\n".join([*lines, "", table(rows)])
