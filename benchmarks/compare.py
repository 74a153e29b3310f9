"""hf-mixq against auto-round on the same model, tokens, budget and threads."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import processes
from matplotlib.figure import Figure
from scoring import DEVICE, Scorer

from hf_mixq.files import file_digest, fingerprint
from hf_mixq.publish.console import table

HERE = Path(__file__).parent
KEPT = HERE / "auto_round_quality.json"  # a tuned run takes about half an hour, and its quality doesn't change
DOMAINS = ("encyclopedia", "chat", "code", "multilingual")
METHODS = ("feedback", "imatrix", "auto-round-tuned", "auto-round-untuned")
RIVALS = {"feedback": "auto-round-tuned", "imatrix": "auto-round-untuned"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    for name in ("calibration", *DOMAINS):
        parser.add_argument(f"--{name}", type=Path, required=name != "code", help="a .jsonl or plain text file")
    parser.set_defaults(code=Path(argparse.__file__))
    parser.add_argument("--samples", type=int, default=32, help="calibration rows of 512 tokens")
    parser.add_argument("--rows", type=int, default=4, help="held-out rows of 512 tokens a domain")
    parser.add_argument("--runs", nargs="+", default=[f"{m}:{b}" for b in (3.5, 4.3125, 5.0) for m in METHODS])
    parser.add_argument("--time-peer", action="store_true", help="run auto-round even where its quality is kept")
    parser.add_argument("--work", type=Path, default=Path("out/bench"), help="finished runs in it are not repeated")
    return parser.parse_args()


def quantize(args: argparse.Namespace, method: str, bpw: str, folder: Path) -> dict:
    rows = args.work / "rows.jsonl"
    with tempfile.TemporaryDirectory() as cache:
        if method in RIVALS:
            command = [sys.executable, "-m", "hf_mixq", "quantize", args.model, "--rounding", method, "--dataset", rows]
            command += ["--num-samples", args.samples, "--cache-dir", cache]
        else:
            command = [sys.executable, HERE / "run_auto_round.py", args.model, "--rows", rows]
            command += ["--iters", 0 if method.endswith("untuned") else 200]
        shutil.rmtree(folder, ignore_errors=True)
        return processes.run([*command, "--bpw", bpw, "-o", folder], Path(f"{folder}.log"), AR_AUTO_SCHEME_CACHE=cache)


def mean_kl(result: dict) -> float:
    return statistics.fmean(result["kl"].values())


def report(results: dict[str, dict], forward: float) -> None:
    rows = [("Run", "MB", *DOMAINS, "Mean KL", "Perplexity", "Seconds", "Forward passes", "Peak MB")]
    for name, result in results.items():
        cost = ("",) * 3
        if "seconds" in result:
            cost = (
                f"{result['seconds']:.0f}",
                f"{result['seconds'] / forward:.1f}",
                f"{result['peak_bytes'] / 1e6:.0f}",
            )
        divergences = (f"{value:.4f}" for value in (*result["kl"].values(), mean_kl(result)))
        rows.append((name, f"{result['bytes'] / 1e6:.1f}", *divergences, result["perplexity"], *cost))
    print(table(rows))
    for name, ours in results.items():
        method, bpw = name.split(":")
        if theirs := results.get(f"{RIVALS.get(method)}:{bpw}"):
            line = f"{name} against {RIVALS[method]}: {mean_kl(ours) / mean_kl(theirs):.2f} × the KL"
            if "seconds" in ours and "seconds" in theirs:
                line += f", {theirs['seconds'] / ours['seconds']:.1f} × as fast"
                line += f", {ours['peak_bytes'] / theirs['peak_bytes']:.2f} × the peak memory"
            print(line)


def plot(results: dict[str, dict], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="bits a weight", ylabel="held-out KL, mean of four domains", yscale="log")
    for method in METHODS:
        points = sorted(
            (float(name.split(":")[1]), mean_kl(r)) for name, r in results.items() if name.startswith(method)
        )
        if points:
            label = f"hf-mixq, {method}" if method in RIVALS else method
            axes.plot(*zip(*points, strict=True), "o-" if method in RIVALS else "s--", label=label)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path)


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
    report(results, scorer.forward_seconds(sample) * len(rows) / len(sample))
    plot(results, args.work / "kl.png")
    print(f"The plot is in {args.work / 'kl.png'}")


if __name__ == "__main__":
    main()
