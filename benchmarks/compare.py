"""hf-mixq against auto-round on the same model, tokens, budget and threads."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import processes
from reporting import DOMAINS, RIVALS, plot, print_ratios, print_table
from scoring import DEVICE, Scorer

from hf_mixq.utils.io import file_digest, fingerprint

HERE = Path(__file__).parent
KEPT = HERE / "auto_round_quality.json"  # a tuned run takes about half an hour, and its quality doesn't change
METHODS = (*RIVALS, *dict.fromkeys(RIVALS.values()))
USUAL = ("default", "best", "imatrix", "auto-round-tuned", "auto-round-untuned")
RUNS = [f"{method}:{bpw}" for bpw in (3.5, 4.3125, 5.0) for method in USUAL]
# Our command line held to torch's default matrix products, which are auto-round's.
ON_MKL = (
    "import hf_mixq.utils.cpu_matmul as p, hf_mixq_cli; p._is_wide_amd = bool; raise SystemExit(hf_mixq_cli.main())"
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
    parser.add_argument("--gptq-python", help="a Python with llmcompressor, for the run gptq:4.3125")
    parser.add_argument("--time-peer", action="store_true", help="run auto-round even where its quality is kept")
    parser.add_argument("--work", type=Path, default=Path("out/bench"), help="finished runs in it are not repeated")
    args = parser.parse_args()
    args.runs = args.runs or RUNS + ["gptq:4.3125"] * bool(args.gptq_python)
    args.runs = [name.replace("feedback:", "default:") for name in args.runs]
    for method, _, bpw in (name.partition(":") for name in args.runs):
        if method not in METHODS or not bpw:
            parser.error(f"--runs takes METHOD:BPW, with a method from {', '.join(METHODS)}")
        if method == "gptq" and not args.gptq_python:
            parser.error("a gptq run needs --gptq-python")
    return args


def command_for(args: argparse.Namespace, method: str, cache: str) -> list[object]:
    rows = args.work / "rows.jsonl"
    if method == "gptq":
        return [args.gptq_python, HERE / "run_gptq.py", args.model, "--rows", rows]
    if method == "mlx-convert":
        return [sys.executable, HERE / "run_mlx.py", args.model]
    if method not in RIVALS:
        steps = 0 if method.endswith("untuned") else 200
        return [sys.executable, HERE / "run_auto_round.py", args.model, "--rows", rows, "--iters", steps]
    start = ["-c", ON_MKL] if method.endswith("-mkl") else ["-m", "hf_mixq"]
    options = {"best": ["--written-samples", 3 * args.samples], "imatrix": ["--rounding", "imatrix"]}
    options |= {"compressed-tensors": ["--format", method], "mlx": ["--runtime", method]}
    common = ["--dataset", rows, "--num-samples", args.samples, "--cache-dir", cache]
    return [sys.executable, *start, "quantize", args.model, *common, *options.get(method.removesuffix("-mkl"), [])]


def quantize(args: argparse.Namespace, method: str, bpw: str, folder: Path) -> dict:
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        command = [*command_for(args, method, cache), "--bpw", bpw, "-o", folder]
        return processes.run(command, Path(f"{folder}.log"), AR_AUTO_SCHEME_CACHE=cache)


def main() -> None:
    args = parse()
    texts = {name: getattr(args, name) for name in DOMAINS}
    scorer = Scorer(args.model, texts, args.rows)
    rows = scorer.rows(args.calibration, args.samples)
    digests = map(file_digest, (args.calibration, *texts.values()))
    setup = f"{fingerprint(args.model, args.samples, args.rows, *digests)[:8]}-{DEVICE}"
    args.work /= setup
    args.work.mkdir(parents=True, exist_ok=True)
    (args.work / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in rows))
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
            if method not in RIVALS:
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
