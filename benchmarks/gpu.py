"""Time and peak memory of each stage on an accelerator, for random models of real shapes, beside auto-round."""

import argparse
import contextlib
import importlib.util
import io
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

import hf_mixq
from hf_mixq import cli
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.quant import gptq, search, steps
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.types import parse_scheme
from hf_mixq.utils.devices import peak_bytes, size_of
from hf_mixq.utils.progress import Stopwatch
from tests.gpu import large_moe, models

DENSE_DEPTH = 32
PARTS = ("types", "family", "deepseek", "dense", "experts", "peer")
PRESETS = "Q3_K_M,IQ4_XS,Q4_K_M,Q5_K_M,Q6_K,Q8_0"
FORWARD_BATCH = 16
FAMILIES = [parse_scheme(name, "a type") for name in ("4:128", "Q4_K", "IQ4_XS", "IQ3_XXS", "IQ1_S", "FP8", "NVFP4")]


def now() -> float:
    if torch.accelerator.device_count():
        torch.accelerator.synchronize()
    return time.perf_counter()


@torch.no_grad()
def forward_seconds(model: torch.nn.Module, rows: list[list[int]]) -> float:
    batches = torch.tensor(rows).to(model.device).split(FORWARD_BATCH)
    model(batches[0], use_cache=False)  # the first call picks and compiles kernels
    start = now()
    for batch in batches:
        model(batch, use_cache=False)
    return now() - start


def run_ours(title: str, config: object, device: torch.device, count: int, length: int) -> float:
    stages: dict[str, tuple[float, int]] = {}

    @contextlib.contextmanager
    def watched(_: Stopwatch, stage: str):
        if any(peak_bytes().values()):  # torch doesn't keep it for every device
            torch.accelerator.reset_peak_memory_stats()
        start = now()
        yield
        seconds, peak = stages.get(stage, (0, 0))
        stages[stage] = (seconds + now() - start, max([peak, *peak_bytes().values()]))

    with tempfile.TemporaryDirectory() as work:
        folder = models.write(config, Path(work, "float"), device)
        model, settings = models.load(folder, device), models.options(config, count, length, work, target_bpw=4.5)
        unit, weights, start = forward_seconds(model, settings.dataset), model.get_memory_footprint(), now()
        with patch.object(Stopwatch, "__call__", watched):
            hf_mixq.quantize(model, settings, source=FileSource.find(Origin.of(folder)))
        total = now() - start
    stages["packing"] = (total - sum(seconds for seconds, _ in stages.values()), 0)
    stages["total"] = (total, max(peak for _, peak in stages.values()))
    print(
        f"\n{title}: {weights / 1e9:.1f} GB of weights, {count} × {length} tokens, {unit:.2f} s a float forward pass\n"
    )
    print("| Stage | Seconds | Forward passes | Peak GB |\n|---|---|---|---|")
    for stage, (seconds, peak) in stages.items():
        print(f"| {stage} | {seconds:.1f} | {seconds / unit:.1f} | {f'{peak / 1e9:.2f}' if peak else ''} |", flush=True)
    return total


def run_types(device: torch.device, rows: int, columns: int) -> None:
    """GPTQ on one matrix, for a type of each family: with the fused kernel, and with the plain steps."""
    seeded = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randn(count, columns, generator=seeded).to(device) for count in (rows, 2 * columns))
    print(f"\nGPTQ on {rows} × {columns} weights\n\n| Type | Seconds | With plain steps |\n|---|---|---|")
    for scheme in FAMILIES:
        plan, seconds = plan_compensation(inputs.T @ inputs, [scheme]), []
        kernels = (steps.round_block, gptq.search_kernel)
        for way, finder in (kernels, kernels, (steps.plain_steps, lambda *_: None)):  # the first compiles
            with patch.object(search, "round_block", way), patch.object(gptq, "search_kernel", finder):
                start = now()
                gptq.ColumnRounder(scheme, plan)(weight)
                seconds.append(now() - start)
        print(f"| {scheme} | {seconds[1]:.2f} | {seconds[2]:.2f} |", flush=True)


def run_peer(config: object, device: torch.device, count: int, length: int, steps: int) -> float:
    """At one width and without AutoScheme, which is its fastest tuned setting."""
    from auto_round import AutoRound

    with tempfile.TemporaryDirectory() as work, contextlib.redirect_stdout(sys.stderr):
        folder = models.write(config, Path(work), device)
        rows = [torch.tensor([row]) for row in models.token_rows(config, count, length)]
        text = {
            "dataset": rows,
            "nsamples": count,
            "seqlen": length,
            "tokenizer": AutoTokenizer.from_pretrained(folder),
        }
        model, start = models.load(folder, device), now()
        AutoRound(model, scheme="W4A16", iters=steps, device_map=str(device), **text).quantize()
        return now() - start


def run_command(title: str, folder: Path, config: object, size: tuple[int, int], *flags: object) -> None:
    """Runs `hf-mixq quantize` with every weight read from the source's files, beside its dry run's estimates."""
    work = Path(tempfile.mkdtemp(dir=folder.parent))
    words = ["quantize", folder, "-o", work / "out", "--cache-dir", work / "cache", "--json", *flags]
    words += large_moe.text_flags(config, work, *size)

    def output(*more: object) -> dict:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert not cli.main(list(map(str, [*words, *more])))
        return json.loads(printed.getvalue())

    limits = "0=1MB,cpu=1MB" if torch.cuda.is_available() else "cpu=1MB"
    card = size_of(torch.device("cuda")) if torch.cuda.is_available() else 0
    estimate = output("--dry-run", "--machine", f"{card},128GB")
    if card:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = now()
    summary = output("--max-memory", limits)
    seconds = now() - start
    last = [*summary.get("sizes", {"": summary}).values()][-1]
    stages = ", ".join(f"{stage} {spent:.0f}" for stage, spent in last["seconds"].items() if stage != "total")
    peak = max(peak_bytes().values(), default=0)
    least = estimate["least_memory_bytes"]["gpu"]
    cells = (
        title,
        f"{seconds:.0f} ({stages})",
        estimate["seconds"]["total"],
        f"{peak / 1e9:.1f}",
        f"{least / 1e9:.1f}",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    shutil.rmtree(work)


@contextlib.contextmanager
def smaller_card(nbytes: int):
    """Makes this process see, and keep to, only a part of the GPU's memory."""
    if not torch.cuda.is_available():
        yield
        return
    total = torch.cuda.mem_get_info()[1]
    nbytes = min(nbytes, total)
    torch.cuda.set_per_process_memory_fraction(nbytes / total)
    with patch.object(torch.accelerator, "get_memory_info", lambda *_: (nbytes - torch.cuda.memory_reserved(), nbytes)):
        yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def run_offloaded(device: torch.device, size: tuple[int, int], toy: bool, parts: list[str]) -> None:
    print("\nOffloaded, on 24 GB of the card\n")
    print("| Run | Seconds | Dry run | Peak GB | Dry run's least |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work, smaller_card(24_000_000_000):
        if "family" in parts:
            config = large_moe.config(2, 4 if toy else 128, toy)
            folder = large_moe.write(config, Path(work, "qwen"), device)
            run_command("Two blocks of Qwen3-30B-A3B, Q4_K_M", folder, config, size, "--preset", "Q4_K_M")
            run_command("The same, in six presets", folder, config, size, "--preset", PRESETS)
        if "deepseek" in parts:
            config = large_moe.deepseek_config(toy)
            folder = large_moe.write(config, Path(work, "deepseek"), device)
            run_command("Two blocks of DeepSeek-V3, with 64 experts in FP8", folder, config, size, "--bpw", 4.25)


def run_resident(device: torch.device, size: tuple[int, int], toy: bool, parts: list[str]) -> None:
    depth = 2 if toy else DENSE_DEPTH
    ours = run_ours("Llama-3-8B's shape", models.dense(depth, toy), device, *size) if "dense" in parts else None
    if "experts" in parts:
        run_ours("Two blocks of Qwen3-Next-80B", models.sparse(8 if toy else 512, toy), device, *size)
    if "peer" in parts:
        # All blocks would take longer than this command may. The first run also pays for compiling.
        _, one, three = (run_peer(models.dense(blocks, toy), device, *size, 2 if toy else 200) for blocks in (1, 1, 3))
        theirs = one + (three - one) / 2 * (depth - 1)
        ratio = f" That is {theirs / ours:.1f} × ours." if ours else ""
        print(f"\nauto-round, tuned: {theirs:.0f} s, extrapolated from 1 and 3 blocks.{ratio}")


def main() -> None:
    models.add_arguments(parser := argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    size = (4, 32) if args.toy else (128, 512)
    parts = list(args.parts)
    with models.chosen_device(args.device) as device:
        if not importlib.util.find_spec("auto_round") or device.type == "pretend":
            print("auto-round, which brings llama.cpp's converter too, is not installed or doesn't know this device.")
            parts = [part for part in parts if part not in ("family", "deepseek", "peer")]
        if "types" in parts:
            run_types(device, *((8, 256) if args.toy else (4096, 4096)))
        if {"family", "deepseek"} & {*parts}:
            run_offloaded(device, size, args.toy, parts)
        run_resident(device, size, args.toy, parts)


if __name__ == "__main__":
    main()
