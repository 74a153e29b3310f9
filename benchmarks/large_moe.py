"""CPU time, memory and disk space for GGUF files of random blocks with the widths of Qwen3-30B-A3B. Linux only."""

import argparse
import json
import shutil
import sys
from pathlib import Path

import processes
import psutil

from hf_mixq.formats.gguf import bundled
from tests.gpu import large_moe


def folder_bytes(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.rglob(pattern))


def run_peer(model: Path, run: Path, preset: str) -> dict[str, float]:
    """Converts, and rounds without an imatrix, which llama-quantize ignores for Q8_0."""
    commands = (
        [sys.executable, "-P", bundled.__file__, model, run / "float.gguf", "model", "bf16"],
        ["llama-quantize", run / "float.gguf", run / "out.gguf", preset, 1],
    )
    steps = [processes.run(command, run.with_suffix(".log"), OMP_NUM_THREADS="1") for command in commands]
    return {"cpu_seconds": sum(step["cpu_seconds"] for step in steps)}


def run_ours(model: Path, run: Path, flags: list[object], ranks: int, environment: dict[str, str]) -> dict[str, object]:
    """What the ranks send is counted on the loopback interface, so nothing else may use that meanwhile."""
    launcher = (
        ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1"] if ranks > 1 else []
    )
    command = [sys.executable, *launcher, "-m", "hf_mixq", "quantize", model, "-o", run / "out"]
    command += ["--cache-dir", run / "cache", *flags]
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    found = processes.run(
        command, run.with_suffix(".log"), run, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", **environment
    )
    if ranks > 1:
        found["sent_bytes_a_rank"] = (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) // ranks
    reports = {path.parent.name: json.loads(path.read_text()) for path in run.rglob("quantization_report.json")}
    qualities = {name: report["summary"]["quality"] for name, report in reports.items()}
    divergences = {name: quality["mean_kl_divergence"] for name, quality in qualities.items() if quality}
    return {**found, "result_bytes": folder_bytes(run / "out", "*.gguf"), "kl": divergences}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `hf-mixq quantize`.")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the model, the results and the logs")
    parser.add_argument("--presets", nargs="+", default=["Q4_K_M"], help="each is a run, as in Q8_0 Q3_K_M,Q6_K")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--baseline", type=Path, help="the src folder of another release, to run in place of this one")
    parser.add_argument("--peer", action="store_true", help="run llama.cpp's converter and llama-quantize instead")
    args, flags = parser.parse_known_args()
    config = large_moe.config(args.blocks, args.experts)
    work = args.work.absolute()
    model = work / f"model-{args.blocks}x{args.experts}"
    if not model.exists():
        large_moe.write(config, model)
    tool = "peer" if args.peer else "baseline" if args.baseline else "ours"
    for presets in args.presets:
        run = work / f"{tool}-{args.blocks}x{args.experts}-{presets}"
        shutil.rmtree(run, ignore_errors=True)
        run.mkdir()
        text = large_moe.text_flags(config, run, args.samples, args.length)
        if "--no-eval" in flags:
            del text[2:4]
        environment = {"PYTHONPATH": str(args.baseline)} if args.baseline else {}
        if args.peer:
            found = run_peer(model, run, presets)
        else:
            found = run_ours(model, run, ["--preset", presets, *text, *flags], args.ranks, environment)
        print(json.dumps({"run": run.name, "source_bytes": folder_bytes(model, "*.safetensors"), **found}), flush=True)


if __name__ == "__main__":
    main()
