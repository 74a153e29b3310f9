"""hf-mixq against auto-round and llm-compressor on the same model, tokens, budget and threads."""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import processes
import torch
from reporting import DOMAINS, RIVALS, plot, print_ratios, print_table
from scoring import DEVICE, Scorer

from hf_mixq.quant.types.integer import Integer
from hf_mixq.utils.cache import Entry
from hf_mixq.utils.io import file_digest, fingerprint

HERE = Path(__file__).parent
KEPT = HERE / "auto_round_quality.json"  # a tuned run takes about half an hour, and its quality doesn't change
METHODS = tuple(dict.fromkeys([*RIVALS, *itertools.chain(*RIVALS.values())]))
USUAL = ("fast", "default", "best", *RIVALS["fast"], *RIVALS["best"])
RUNS = [f"{method}:{bpw}" for bpw in (3.5, 4.3125, 5.0) for method in USUAL]
FLOAT_TYPES = ("FP8", "NVFP4A16", "NVFP4")
FLOAT_RUNS = [*(f"preset:{name}" for name in FLOAT_TYPES), "nvfp4-fp8:6"]
PEER_RUNS = [f"gptq:{name}" for name in ("4.3125", *FLOAT_TYPES)]
# Our command line held to torch's default matrix products, which are auto-round's.
ON_MKL = (
    "import hf_mixq.utils.cpu_matmul as p, hf_mixq.cli; p._is_wide_amd = bool; raise SystemExit(hf_mixq.cli.main())"
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    for name in ("calibration", *DOMAINS):
        parser.add_argument(f"--{name}", type=Path, required=name != "code", help="a .jsonl or plain text file")
    parser.set_defaults(code=Path(argparse.__file__))
    parser.add_argument("--samples", type=int, default=32, help="calibration rows of 512 tokens")
    parser.add_argument("--rows", type=int, default=4, help="held-out rows of 512 tokens a domain")
    parser.add_argument("--runs", nargs="+", metavar="METHOD:BPW", help=f"methods: {', '.join(METHODS)}")
    parser.add_argument("--gptq-python", help="a Python with llmcompressor, for the runs against it")
    parser.add_argument("--baseline", type=Path, help="the src folder of another release, for the baseline runs")
    parser.add_argument("--time-peer", action="store_true", help="run auto-round even where its quality is kept")
    parser.add_argument("--work", type=Path, default=Path("out/bench"), help="finished runs in it are not repeated")
    args = parser.parse_args()
    args.runs = args.runs or RUNS + FLOAT_RUNS + PEER_RUNS * bool(args.gptq_python)
    for method, _, bpw in (name.partition(":") for name in args.runs):
        if method not in METHODS or not bpw:
            parser.error(f"--runs takes METHOD:BPW, with a method from {', '.join(METHODS)}")
        if method == "gptq" and not args.gptq_python:
            parser.error("a gptq run needs --gptq-python")
        if method == "baseline" and not args.baseline:
            parser.error("a baseline run needs --baseline")
    return args


def widest_uniform(bpw: float) -> list[object]:
    """With the smallest groups that then fit. Groups of 128 don't divide the benchmark's models."""
    schemes = (Integer(bits, size) for bits in (8, 6, 5, 4, 3, 2) for size in (32, 64))
    scheme = next(one for one in schemes if 8 * one.packed_bytes(64, 64) / 64**2 <= bpw)
    return ["--bits", scheme.bits, "--group-sizes", scheme.group_size]


def command_for(args: argparse.Namespace, method: str, bpw: str, cache: str) -> list[object]:
    rows = args.work / "rows.jsonl"
    common = ["--dataset", rows, "--num-samples", args.samples, "--cache-dir", cache, "--no-eval"]
    if method == "baseline":
        return ["env", f"PYTHONPATH={args.baseline}", sys.executable, "-m", "hf_mixq", "quantize", args.model, *common]
    if method == "gptq":
        return [args.gptq_python, HERE / "run_gptq.py", args.model, "--rows", rows]
    if method == "mlx-convert":
        return [sys.executable, HERE / "run_mlx.py", args.model]
    if method not in RIVALS:
        if method.endswith("more-text") and not (rows := args.work / "best-rows.jsonl").exists():
            raise SystemExit(f"{method} takes the text of a best run. Name one before it in --runs.")
        steps = ["--iters", 0 if method.endswith("untuned") else 200, *["--alg-ext"] * ("-ext" in method)]
        return [sys.executable, HERE / "run_auto_round.py", args.model, "--rows", rows, *steps]
    start = ["-c", ON_MKL] if method.endswith("-mkl") else ["-m", "hf_mixq"]
    options = {"compressed-tensors": ["--format", method], "mlx": ["--runtime", method]}
    options |= {"preset": [], "size": ["--format", "compressed-tensors"], "nvfp4-fp8": ["--bits", "nvfp4,fp8"]}
    options["uniform"] = widest_uniform(float(bpw)) if method in ("uniform", "rtn") else []
    options["rtn"] = [*options["uniform"], "--rounding", "rtn"]
    common += ["--tensor-parallel", 1]  # the peers choose their groups with no regard for ranks
    own = options.get(method, ["--effort", method.removesuffix("-mkl")])
    return [sys.executable, *start, "quantize", args.model, *common, *own]


def write_rows(path: Path, rows: Iterable[torch.Tensor]) -> None:
    path.write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in rows))


def quantize(args: argparse.Namespace, method: str, bpw: str, folder: Path) -> dict:
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        command = [
            *command_for(args, method, bpw, cache),
            {"preset": "--preset", "size": "--size"}.get(method, "--bpw"),
            bpw,
            "-o",
            folder,
        ]
        cost = processes.run(command, Path(f"{folder}.log"), AR_AUTO_SCHEME_CACHE=cache)
        if method == "best":
            written = [
                row for entry in sorted(Path(cache, "texts").iterdir()) for row in Entry(entry).read("tokens")["rows"]
            ]
            given = [torch.tensor(json.loads(line)["input_ids"]) for line in (args.work / "rows.jsonl").open()]
            write_rows(args.work / "best-rows.jsonl", given + written)
    return cost


def main() -> None:
    args = parse()
    texts = {name: getattr(args, name) for name in DOMAINS}
    scorer = Scorer(args.model, texts, args.rows)
    rows = scorer.rows(args.calibration, args.samples)
    digests = map(file_digest, (args.calibration, *texts.values()))
    setup = f"{fingerprint(args.model, args.samples, args.rows, *digests)[:8]}-{DEVICE}"
    args.work /= setup
    args.work.mkdir(parents=True, exist_ok=True)
    write_rows(args.work / "rows.jsonl", rows)
    kept = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    results = {}
    for name in args.runs:
        method, bpw = name.split(":")
        folder, record = args.work / f"{method}-{bpw}", args.work / f"{method}-{bpw}.json"
        result = json.loads(record.read_text()) if record.exists() else None
        if result is None and not args.time_peer:
            result = kept.get(setup, {}).get(name)
        if result is None:
            result = quantize(args, method, bpw, folder)
        if "kl" not in result:
            record.write_text(json.dumps(result))
            quality = scorer.score(next(folder.rglob("config.json")).parent)
            record.write_text(json.dumps(result := result | quality))
            if method not in (*RIVALS, "baseline"):
                kept.setdefault(setup, {})[name] = quality
                KEPT.write_text(json.dumps(kept, indent=2) + "\n")
        results[name] = result
    sample = rows[:: max(len(rows) // 8, 1)] if DEVICE == "cpu" else rows
    print_table(results, scorer.forward_seconds(sample) * len(rows) / len(sample))
    print_ratios(results)
    plot(results, args.work / "kl.png")
    print(f"The plot is in {args.work / 'kl.png'}")


if __name__ == "__main__":
    main()
