"""hf-mixq's GGUF files against llama-quantize's of the same name, on the same text.

It needs a build of llama.cpp for this CPU on the PATH: one that uses BLAS hides the rounding of activations.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import processes
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter
from scoring import LENGTH
from transformers import AutoTokenizer
from transformers.utils import cached_file

from hf_mixq.formats.gguf import bundled
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.tokenize import dataset_samples

THREADS = torch.get_num_threads()
SERVED_CONTEXT = 4096
CHUNKS, SPEED_TURNS = 8, 3
TOOLS = {"theirs": "llama-quantize", "ours": "hf-mixq"}
STEPS = (*TOOLS, "kl", "speed")
SCALAR_TYPES = "Q2_K,Q3_K,IQ4_XS,IQ4_NL,Q4_0,Q4_K,Q5_0,Q5_K,Q6_K,Q8_0"
# As publishers of MoEs choose: attention at 8 bits, and the experts' down projections above the others.
RECIPE = ["--token-embedding-type", "q5_k", "--tensor-type", "attn_=q8_0", "--tensor-type", "ffn_down_exps=iq3_xxs"]
RECIPE += ["--tensor-type", "ffn_(gate|up)_exps=iq2_s"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="allenai/OLMo-2-0425-1B-Instruct")
    parser.add_argument("--calibration", type=Path, required=True, help="a .jsonl file")
    parser.add_argument("--encyclopedia", type=Path, required=True, help="held-out plain text")
    parser.add_argument("--chat", type=Path, required=True, help="held-out conversations, as a .jsonl file")
    variants = "presets, bytes or CARD+RAM, each with an optional :EFFORT, :scalar, or for llama-quantize :recipe"
    parser.add_argument("--budgets", nargs="+", default=["Q4_K_M", "IQ3_XXS"], help=variants)
    parser.add_argument("--samples", type=int, default=16, help="calibration rows of 512 tokens")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="speed needs an idle machine")
    parser.add_argument("--work", type=Path, default=Path("out/bench-gguf"), help="finished steps are not repeated")
    parser.add_argument("--plot", type=Path, help="a .png of KL against size")
    return parser.parse_args()


def output_of(*command: object) -> str:
    return subprocess.run([*map(str, command), "-t", str(THREADS)], capture_output=True, text=True, check=True).stdout


def effort_of(budget: str) -> str:
    return budget.partition(":")[2].removeprefix("scalar") or "default"


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.shared = args.work / Path(args.model).name  # what doesn't depend on the calibration text
        self.work = self.shared / f"{args.samples}-samples"
        self.work.mkdir(parents=True, exist_ok=True)
        self.held_out = {"encyclopedia": args.encyclopedia, "chat": self.shared / "chat.txt"}
        if not (self.work / "text.txt").exists():
            self._write_texts()

    def _write_texts(self) -> None:
        tokenizer = AutoTokenizer.from_pretrained(self.args.model)
        encoder = Encoder(tokenizer, len(tokenizer), length=LENGTH)
        chats = list(dataset_samples(self.args.chat, encoder, column=None, most=CHUNKS + 1))
        # llama-perplexity would read a special token as plain text.
        self.held_out["chat"].write_text(tokenizer.decode(torch.cat(chats * 2), skip_special_tokens=True))
        rows = list(dataset_samples(self.args.calibration, encoder, column=None, most=self.args.samples))
        (self.work / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in rows))
        # llama-imatrix takes text. A spare row makes sure that it finds as many whole chunks as we have rows.
        (self.work / "text.txt").write_text(tokenizer.decode(torch.cat([*rows, rows[0]])))

    def once(self, place: Path, work: Callable[[], dict]) -> dict:
        record = place.with_name(f"{place.name}.json")
        if not record.exists():
            record.write_text(json.dumps(work()))
        return json.loads(record.read_text())

    def timed(self, place: Path, *command: object) -> float:
        log = place.with_name(f"{place.name}.log")
        return self.once(place, partial(processes.run, list(command), log))["cpu_seconds"]

    def hf_mixq(self, place: Path, *options: object) -> float:
        command = [sys.executable, "-m", "hf_mixq", "quantize", self.args.model, "--format", "gguf", "--no-eval"]
        return self.timed(place, *command, *options, "--cache-dir", self.shared / "cache", "--overwrite")

    @property
    def base(self) -> Path:
        """The whole float GGUF, from the converter that hf-mixq uses."""
        path = self.shared / "float.gguf"
        if not path.exists():
            folder = Path(cached_file(self.args.model, "config.json")).parent
            converting = [sys.executable, "-P", bundled.__file__, folder, path, folder.name, "bf16"]
            self.timed(self.shared / "converting", *converting)
        return path

    def file(self, tool: str, budget: str) -> Path:
        return self.work / f"{budget}.gguf" if tool == "theirs" else next((self.work / budget).glob("*mixq*.gguf"))

    def theirs(self, budget: str) -> float:
        preset, _, recipe = budget.partition(":")
        imatrix = self.work / "imatrix.gguf"
        text = ["-f", self.work / "text.txt", "--parse-special", "-c", LENGTH, "--chunks", self.args.samples]
        measuring = ["llama-imatrix", "-m", self.base, *text, "--no-ppl", "-t", THREADS, "-o", imatrix]
        files = [self.base, self.file("theirs", budget)]
        rounding = ["llama-quantize", "--imatrix", imatrix, *(RECIPE if recipe else []), *files, preset, THREADS]
        return self.timed(self.work / "imatrix", *measuring) + self.timed(self.work / f"theirs-{budget}", *rounding)

    def ours(self, budget: str) -> float:
        """Sizes after the first reuse its measurement and sensitivities, so the time for those is added to theirs."""
        size, _, variant = budget.partition(":")
        card, _, ram = size.partition("+")
        options = ["--size" if size.isdigit() else "--preset", size]
        if ram:
            options = ["--vram", card, "--ram", ram, "--context", SERVED_CONTEXT]
        options += ["--effort", effort_of(budget)]
        options += ["--bits", SCALAR_TYPES] if variant == "scalar" else []
        options += ["--dataset", self.work / "rows.jsonl", "--num-samples", self.args.samples]
        seconds = self.hf_mixq(self.work / f"ours-{budget}", *options, "-o", self.work / budget)
        logs = (log for log in self.work.glob("ours-*.log") if effort_of(log.stem) == effort_of(budget))
        stages = {log.stem: re.findall(r"(?:measuring|allocating) (\d+)", log.read_text()) for log in logs}
        measuring = {name: THREADS * sum(map(int, found)) for name, found in stages.items()}
        return seconds - measuring[f"ours-{budget}"] + max(measuring.values())

    def kl(self, path: Path) -> dict[str, float]:
        found = {}
        for name, text in self.held_out.items():
            logits = [
                "--kl-divergence-base",
                self.shared / f"{name}.bin",
                "-c",
                LENGTH,
                "-b",
                LENGTH,
                "--chunks",
                CHUNKS,
            ]
            self.timed(self.shared / name, "llama-perplexity", "-m", self.base, "-f", text, *logits, "-t", THREADS)
            report = output_of("llama-perplexity", "-m", path, *logits, "--kl-divergence")
            found[name] = float(re.search(r"Mean\s+KLD:\s+([\d.]+)", report)[1])
        return found

    def speeds(self, files: dict[str, Path]) -> dict:
        """The files take turns, and the best time of each counts, so that a busy moment hurts neither."""
        models = [part for path in [*files.values()] * SPEED_TURNS for part in ("-m", path)]
        runs = json.loads(output_of("llama-bench", *models, "-p", 0, "-n", 24, "-r", 2, "-o", "json"))
        return {
            tool: max(max(run["samples_ts"]) for run in runs if run["model_filename"] == str(path))
            for tool, path in files.items()
        }

    def figures(self, budget: str) -> dict[str, dict[str, float]]:
        """By name, then by tool. llama-quantize has presets only."""
        steps = self.args.steps
        can_make = {"theirs": re.fullmatch(r"I?Q\w+(:recipe)?", budget), "ours": not budget.endswith(":recipe")}
        tools = [tool for tool in TOOLS if tool in steps and can_make[tool]]
        found = {"CPU seconds": {tool: getattr(self, tool)(budget) for tool in tools}}
        files = {tool: self.file(tool, budget) for tool in tools}
        found["MB"] = {tool: path.stat().st_size / 1e6 for tool, path in files.items()}
        if "kl" in steps:
            kls = {tool: self.once(self.work / f"kl-{tool}-{budget}", partial(self.kl, files[tool])) for tool in tools}
            for name in self.held_out:
                found[f"KL on {name}"] = {tool: kls[tool][name] for tool in tools}
            found["KL"] = {tool: sum(kls[tool].values()) / len(self.held_out) for tool in tools}
        if "speed" in steps:
            place = self.work / "-".join(["speed", *tools, budget])
            found["Tokens a second"] = self.once(place, partial(self.speeds, files))
        return found


def plot(results: dict[str, dict], title: str, path: Path) -> None:
    axes = (figure := Figure((6.4, 4.2), dpi=110, layout="constrained")).add_subplot(yscale="log")
    for tool, label in TOOLS.items():
        own = {name: one for name, one in results.items() if tool in one["KL"] and ":" not in name}
        points = sorted((one["MB"][tool], one["KL"][tool], name) for name, one in own.items())
        axes.plot([point[0] for point in points], [point[1] for point in points], marker="o", label=label)
        for size, kl, name in points if tool == "theirs" else ():
            axes.annotate(name, (size, kl), xytext=(5, 4), textcoords="offset points", size=8)
    axes.set(xlabel="File size, MB", ylabel="KL from the float model", title=title, xmargin=0.09, ymargin=0.09)
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    bench, results = Bench(args := parse()), {}
    print("| Budget | Figure | llama-quantize | hf-mixq | Ratio |\n|---|---|---|---|---|")
    for budget in args.budgets:
        results[budget] = bench.figures(budget)
        for figure, values in results[budget].items():
            cells = [f"{values[tool]:.4g}" if tool in values else "" for tool in TOOLS]
            ratio = f"{values['ours'] / values['theirs']:.2f}" if len(values) == 2 else ""
            print("|", " | ".join([budget, figure, *cells, ratio]), "|", flush=True)
    if args.plot:
        plot(results, Path(args.model).name, args.plot)


if __name__ == "__main__":
    main()
