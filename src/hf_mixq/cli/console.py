"""Results as text for a terminal."""

import shlex
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from hf_mixq.formats.common.checkpoint import Verdict
from hf_mixq.publish.memory import both_sides, memory_text, placement_rows
from hf_mixq.publish.quality import Row, beside_uniform, figures, format_kl, headline, is_uniform_better, score_rows
from hf_mixq.publish.terminal import UNIFORM_IS_BETTER, loaders_text, summary_rows, table
from hf_mixq.spec import format_size
from hf_mixq.spec.reports import Serving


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


def held_out_row(quality: Mapping[str, Any]) -> Row:
    unit = "texts" if "texts_compared" in quality else "tokens"
    return "Held-out text", f"{quality['dataset']}, {quality[f'{unit}_compared']:,} {unit}"


def quality_rows(quality: Mapping[str, Any]) -> list[Row]:
    return [held_out_row(quality), *figures(quality).items()]


def checkpoint_text(summary: Mapping[str, Any]) -> str:
    base = summary.get("merged_into")
    merged = f", merged into {base['name']}" if base else ""
    bpw = "{bpw:.4f} in the quantized layers, {whole_file_bpw:.2f} over the whole file".format(**summary)
    rows: list[Row] = [
        ("Base", summary["base_model"] + merged),
        ("Made by", "hf-mixq {hf_mixq_version}, for {runtime}".format(**summary)),
        ("Size", f"{format_size(summary['source_bytes'])} → {format_size(summary['result_bytes'])}"),
        ("Bits per weight", bpw),
        ("Layers by width", ", ".join(f"{count} at {width}" for width, count in summary["histogram"].items())),
        *_serving_rows(summary["requirements"], summary.get("serving")),
        *(("Warning", doubt) for doubt in summary.get("warnings", ())),
    ]
    if "calibration" in summary:
        rows.append(("Calibration", summary["calibration"]))
    overfit = summary.get("overfit")
    if overfit is not None:
        gain = f"Four times the text would lower the KL by about {0.75 * overfit:.0%}"
        rows.append(("Overfit", f"{overfit:.0%} of the KL. {gain}"))
    measured = []
    if summary["quality"]:
        rows.append(held_out_row(summary["quality"]))
        measured.append(table(beside_uniform(summary)))
    elif summary.get("predicted_kl") is not None:
        rows.append(("Predicted KL", format_kl(summary["predicted_kl"])))
    if is_uniform_better(summary):
        measured.append(UNIFORM_IS_BETTER)
    if summary.get("tasks"):
        measured.append(table(score_rows({"This checkpoint": summary["tasks"]})))
    return "\n\n".join([table(rows), *measured])


def _serving_rows(needs: Mapping[str, Any], serving: Serving | None) -> Iterator[Row]:
    if serving:
        yield "Memory to serve", f"{memory_text(serving)} at {serving['context_tokens']:,} tokens"
        if "placement" in serving:
            yield from placement_rows(serving["placement"], serving.get("unused_ram_bytes", 0))
    loaders = needs.get("rehearsed_in")
    if loaders:
        yield "Run in", loaders_text(loaders)
    yield "Made for", f"{', '.join(needs['runtimes'])}, by hf-mixq's tables. `hf-mixq check` runs what it can"
    if needs["vllm_version"]:
        kernels = f" Kernels: {'; '.join(needs['vllm_kernels'])}." if needs["vllm_kernels"] else ""
        splits = ", ".join(map(str, needs["tensor_parallel_sizes"]))
        yield "vLLM", f"{needs['vllm_version']} or later.{kernels} Tensor-parallel sizes: {splits}"
        yield "", "Other tensor-parallel sizes may give wrong output without an error."
        if needs.get("gpus"):
            for line in needs["gpus"]:
                yield "GPUs", line
        elif "vllm-marlin" not in needs["runtimes"]:
            yield "", "For ROCm or an older vLLM, use --runtime vllm-marlin."


def _stages(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{stage} {spent:.0f}" for stage, spent in seconds.items() if stage != "total" and spent >= 0.5)


def _sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())


def summary_text(summary: Mapping[str, Any]) -> str:
    """Describes a run that has just finished."""
    rows = [("Saved to", summary["output"]), *summary_rows(summary)]
    for other in summary.get("others", ()):
        rows.append(
            (other["name"], f"{format_size(other['file_bytes'])}, with a KL of {headline(other['quality'])[1]}")
        )
    rows.append(("Time", f"{summary['seconds']['total']:.0f} s"))
    return (
        f"{table(rows)}\n\nIts README.md is the model card. For more: hf-mixq inspect {shlex.quote(summary['output'])}"
    )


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
    def row(label: str, plan: Mapping[str, Any]) -> Row:
        return label, f"{plan['achieved_bpw']:.3f}", format_size(plan["file_bytes"]), f"{plan['predicted_kl']:.4g}"

    rows: list[Row] = [("Plan", "Bits per weight", "Size", "Predicted KL")]
    for label, plan in document["maps"].items():
        rows.append(row(f"mixed {label}", plan))
        nearest = plan["uniform"]
        if nearest:
            rows.append(row(f"  nearest uniform: {nearest['scheme']}", nearest))
    rows += [row(f"uniform {plan['scheme']}", plan) for plan in document["uniform"]]
    return (
        f"{table(rows)}\n\nA uniform scheme that is nearest to a mixed plan has that plan's embedding and head.\n"
        "Predicted KL is for text like the calibration text. On other text, KL can be several times as high."
    )


def dry_run_text(document: Mapping[str, Any]) -> str:
    sizes = ("file_bytes", "float_bytes", "kv_cache_bytes")
    targets: list[Row] = [
        ("Target", "Bits per weight", "File", "Float in it", "Cache", f"To serve {document['context_tokens']:,} tokens")
    ]
    details = []
    for label, bpw in document["bpw"].items():
        placement = document["placement"][label]
        is_split = document["serving_ram_bytes"][label]
        memory = both_sides(placement) if is_split else format_size(document["serving_bytes"][label])
        targets.append((label, f"{bpw:.2f}", *(format_size(document[key][label]) for key in sizes), memory))
        if placement:
            rows = table(list(placement_rows(placement, document["unused_ram_bytes"][label])))
            details.append(f"For {label}, if the model's layers are of typical sensitivity:\n{rows}")
        details.append(document["memory_advice"][label])
    reasons = {reason: size for by_reason in document["float_reasons"].values() for reason, size in by_reason.items()}
    floats = [("Stays float", format_size(size), reason) for reason, size in reasons.items()]
    coding = document["source_coding"]
    ranges = [
        ("Float weights", format_size(document["source_bytes"])),
        *([(f"Released in {coding}", format_size(document["stored_bytes"]))] if coding else []),
        ("Possible bits per weight", "{:.3f} to {:.3f}".format(*document["bpw_range"])),
        ("Possible sizes", " to ".join(map(format_size, document["file_bytes_range"]))),
    ]
    advice = (document[key] for key in ("release_advice", "format_advice", "advice"))
    parts = (table(targets), *details, table(floats), table(ranges), _footprint_text(document))
    return "\n\n".join(filter(None, (*parts, *advice)))


def _footprint_text(document: Mapping[str, Any]) -> str:
    machine = document["machine"]
    gpus = f"{machine['gpus']} × {format_size(machine['gpu_bytes'])} of GPU memory" if machine["gpus"] else "no GPU"
    seconds = document["seconds"]
    up_to = "up to " if document["least_calibration_tokens"] < document["calibration_tokens"] else ""
    places = {
        "gpu": "on each GPU" if machine["gpus"] > 1 else "on the GPU",
        "ram": "in RAM",
        "disk": "read from the source's files",
    }
    weights = (f"{format_size(size)} {places[place]}" for place, size in document["weight_bytes"].items() if size)
    count = len(document["file_bytes"])
    for_all = f" for all {count} sizes" if count > 1 else ""

    def memory(place: str) -> str:
        least, usual = (format_size(document[key][place]) for key in ("least_memory_bytes", "memory_bytes"))
        return f"{least} for the work, and about {usual} with the weights and activations that fit"

    verdict = f"no: {document['why_not']}, even with all weights offloaded. `--effort fast` may need less"
    rows = [
        ("Fits", "yes" if document["fits"] else verdict),
        ("Float weights", ", ".join(weights)),
        *([("Each GPU" if machine["gpus"] > 1 else "GPU memory", memory("gpu"))] if machine["gpus"] else []),
        ("RAM", memory("ram")),
        ("Disk", f"{format_size(document['disk_bytes'])} in all ({_sizes(document['disk_parts'])})"),
        ("Calibration", f"{up_to}{document['calibration_tokens']:,} tokens"),
        (
            "Time",
            f"about {timedelta(seconds=seconds['total'])}{for_all}"
            + (f" ({_stages(seconds)} s)" if _stages(seconds) else ""),
        ),
        *(("" if number else "Assumed", line) for number, line in enumerate(document["assumptions"])),
    ]
    return f"To quantize with {gpus} and {format_size(machine['ram_bytes'])} of RAM:\n{table(rows)}"


def cache_text(document: Mapping[str, Any]) -> str:
    removed = f"Removed {format_size(document['freed_bytes'])}.\n" if document["freed_bytes"] else ""
    rows = [(name, format_size(sum(by_kind.values())), _sizes(by_kind)) for name, by_kind in document["models"].items()]
    if not rows:
        return f"{removed}The cache in {document['folder']} is empty."
    total = f"The cache in {document['folder']} holds {format_size(document['bytes'])}. --clear empties it."
    return f"{removed}{total}\n\n{table([('Model', 'Size', 'Of which'), *rows])}"
