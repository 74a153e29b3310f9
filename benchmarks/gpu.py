"""Time and peak memory of each stage on an accelerator, for random models of real shapes, beside auto-round."""

import argparse
import contextlib
import importlib.util
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

import hf_mixq
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.quant import gptq, search, steps
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.types import parse_scheme
from hf_mixq.utils.devices import peak_bytes
from hf_mixq.utils.progress import Stopwatch
from tests.gpu import models

DENSE_DEPTH, SPARSE_DEPTH = 32, 48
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
        for way in (steps.round_block, steps.round_block, steps.plain_steps):  # the first compiles
            with patch.object(search, "round_block", way):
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


def main() -> None:
    models.add_arguments(parser := argparse.ArgumentParser(description=__doc__))
    args = parser.parse_args()
    size = (4, 32) if args.toy else (128, 512)
    depth = 2 if args.toy else DENSE_DEPTH
    with models.chosen_device(args.device) as device:
        run_types(device, *((8, 256) if args.toy else (4096, 4096)))
        ours = run_ours("Llama-3-8B's shape", models.dense(depth, args.toy), device, *size)
        two = run_ours("Two blocks of Qwen3-Next-80B", models.sparse(8 if args.toy else 512, args.toy), device, *size)
        print(f"\nAll {SPARSE_DEPTH} blocks: at most {two * SPARSE_DEPTH / 2 / 60:.0f} minutes, extrapolated.")
        if not importlib.util.find_spec("auto_round") or device.type == "pretend":
            print("auto-round is not installed, or doesn't know this device.")
            return
        # All blocks would take longer than this command may. The first run also pays for compiling.
        steps = 2 if args.toy else 200
        _, one, three = (run_peer(models.dense(blocks, args.toy), device, *size, steps) for blocks in (1, 1, 3))
        theirs = one + (three - one) / 2 * (depth - 1)
        print(
            f"auto-round, tuned: {theirs:.0f} s, extrapolated from 1 and 3 blocks. That is {theirs / ours:.1f} × ours."
        )


if __name__ == "__main__":
    main()
