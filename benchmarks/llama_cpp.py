"""hf-mixq's GGUF files against llama-quantize's, on the same text and at no more bytes. It needs llama.cpp."""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import processes
import torch
from scoring import LENGTH, Scorer

DOMAINS = ("encyclopedia", "chat", "code")
THREADS = torch.get_num_threads()
PERPLEXITY_CHUNKS, SPEED_TURNS = 8, 4


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--base-gguf", type=Path, required=True, help="the model as a float GGUF file")
    for name in ("calibration", *DOMAINS):
        parser.add_argument(f"--{name}", type=Path, required=name != "code", help="a .jsonl or plain text file")
    parser.set_defaults(code=Path(argparse.__file__))
    parser.add_argument(
        "--types", nargs="+", default=["IQ4_NL", "Q4_K_M"], help="llama-quantize's, which set the sizes"
    )
    parser.add_argument("--samples", type=int, default=32, help="calibration rows of 512 tokens")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="speed needs an idle machine")
    parser.add_argument("--work", type=Path, default=Path("out/bench-gguf"), help="finished steps are not repeated")
    return parser.parse_args()


def output_of(*command: object) -> str:
    return subprocess.run([*map(str, command), "-t", str(THREADS)], capture_output=True, text=True, check=True).stdout


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.work = args, args.work / Path(args.model).name
        self.work.mkdir(parents=True, exist_ok=True)
        self.scorer = cache(lambda: Scorer(args.model, {name: getattr(args, name) for name in DOMAINS}, 4))
        if not (self.work / "text.txt").exists():
            rows = self.scorer().rows(args.calibration, args.samples)
            (self.work / "rows.jsonl").write_text("".join(json.dumps({"input_ids": r.tolist()}) + "\n" for r in rows))
            # llama-imatrix takes text. A spare row makes sure that it finds as many whole chunks as we have rows.
            (self.work / "text.txt").write_text(self.scorer().encoder.tokenizer.decode(torch.cat([*rows, rows[0]])))

    def once(self, name: str, work: Callable[[], dict]) -> dict:
        if not (record := self.work / f"{name}.json").exists():
            record.write_text(json.dumps(work()))
        return json.loads(record.read_text())

    def timed(self, name: str, *command: object) -> float:
        return self.once(name, partial(processes.run, list(command), self.work / f"{name}.log"))["seconds"]

    def file(self, tool: str, kind: str) -> Path:
        return self.work / f"{kind}.gguf" if tool == "theirs" else next((self.work / kind).glob("*.gguf"))

    def theirs(self, kind: str) -> float:
        base, imatrix = self.args.base_gguf, self.work / "imatrix.gguf"
        text = ["-f", self.work / "text.txt", "--parse-special", "-c", LENGTH, "--chunks", self.args.samples]
        seconds = self.timed("imatrix", "llama-imatrix", "-m", base, *text, "--no-ppl", "-t", THREADS, "-o", imatrix)
        command = ["llama-quantize", "--imatrix", imatrix, base, self.file("theirs", kind), kind, THREADS]
        return seconds + self.timed(f"theirs-{kind}", *command)

    def ours(self, kind: str) -> float:
        """Sizes after the first reuse its measurement, so that stage's time is added to theirs."""
        command = [sys.executable, "-m", "hf_mixq", "quantize", self.args.model, "--runtime", "llama.cpp", "--no-eval"]
        command += ["--base-gguf", self.args.base_gguf, "--size", self.file("theirs", kind).stat().st_size]
        command += ["--dataset", self.work / "rows.jsonl", "--num-samples", self.args.samples]
        command += ["--cache-dir", self.work / "cache", "-o", self.work / kind, "--overwrite"]
        seconds = self.timed(f"ours-{kind}", *command)
        stages = {log.stem: re.search(r"measuring (\d+)", log.read_text()) for log in self.work.glob("ours-*.log")}
        measuring = {name: int(found[1]) if found else 0 for name, found in stages.items()}
        return seconds - measuring[f"ours-{kind}"] + max(measuring.values())

    def kl(self, path: Path) -> dict:
        by_domain = self.scorer().score(path)["kl"]
        return {"value": sum(by_domain.values()) / len(by_domain), **by_domain}

    def perplexity_kl(self, path: Path) -> dict:
        logits = ["--kl-divergence-base", self.work / "logits.bin", "-c", LENGTH, "--chunks", PERPLEXITY_CHUNKS]
        text = ["-f", getattr(self.args, next(iter(DOMAINS)))]
        self.timed("logits", "llama-perplexity", "-m", self.args.base_gguf, *text, *logits, "-t", THREADS)
        report = output_of("llama-perplexity", "-m", path, *logits, "--kl-divergence", "--no-repack")
        return {"value": float(re.search(r"Mean\s+KLD:\s+([\d.]+)", report)[1])}

    def speeds(self, *paths: Path) -> dict:
        """The files take turns, and the best time of each counts, so that a busy moment hurts neither."""
        models = [part for path in paths * SPEED_TURNS for part in ("-m", path)]
        runs = json.loads(output_of("llama-bench", *models, "-p", 0, "-n", 64, "-r", 2, "-o", "json"))
        return {
            "values": [
                max(max(run["samples_ts"]) for run in runs if run["model_filename"] == str(path)) for path in paths
            ]
        }


MEASURES = {"kl": "KL", "perplexity_kl": "KL by llama-perplexity"}
TOOLS = ("theirs", "ours")
STEPS = (*TOOLS, *MEASURES, "speed")


def main() -> None:
    bench = Bench(args := parse())
    tools = [tool for tool in TOOLS if tool in args.steps]
    print("| Size of | Figure | llama-quantize | hf-mixq | Ratio |\n|---|---|---|---|---|")
    for kind in args.types:
        rows = {"Seconds": [getattr(bench, tool)(kind) for tool in tools]}
        rows["MB"] = [bench.file(tool, kind).stat().st_size / 1e6 for tool in tools]
        for step in (step for step in MEASURES if step in args.steps):
            runs = {f"{step}-{tool}-{kind}": partial(getattr(bench, step), bench.file(tool, kind)) for tool in tools}
            rows[MEASURES[step]] = [bench.once(*run)["value"] for run in runs.items()]
        if "speed" in args.steps:
            files = [bench.file(tool, kind) for tool in tools]
            found = bench.once("-".join(["speed", *tools, kind]), partial(bench.speeds, *files))
            rows["Tokens a second"] = found["values"]
        for figure, values in rows.items():
            ratio = f"{values[1] / values[0]:.2f}" if len(values) == 2 else ""
            print("|", " | ".join([kind, figure, *(f"{value:.4g}" for value in values), ratio]), "|", flush=True)


if __name__ == "__main__":
    main()
