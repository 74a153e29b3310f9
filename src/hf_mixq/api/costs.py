"""The time and the activations that a run takes, from the model's shapes. All figures are for the most text."""

import functools
import time
from typing import Any

import torch

from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.staging import KEPT_TOKENS
from hf_mixq.hf.model.structure import ModelStructure, context_length
from hf_mixq.hf.model.tasks import Task
from hf_mixq.spec import Figures, Settings
from hf_mixq.stages.calibration.overfit import most_samples
from hf_mixq.stages.calibration.statistics import Needs
from hf_mixq.stages.evaluation.data import DEFAULT_SAMPLES, OWN_SAMPLES, OWN_TOKENS, USUAL_OWN_SAMPLES, answer_tokens
from hf_mixq.stages.rounding.rounders import ROUNDERS
from hf_mixq.utils import cuda_precision, fast_matmuls
from hf_mixq.utils.devices import accelerator

_BESIDE_MATMULS = 1.2  # attention, norms and copies
# Seconds a weight for all that is no matmul: the search for scales and packing, then GPTQ's steps.
_A_WEIGHT = {"cpu": (5e-8, 3.5e-7), "accelerator": (2e-9, 1.4e-8)}
_USUAL_FLOPS = {"cpu": 1e11, "accelerator": 2e14}
_A_LAYER, _A_RUN = 0.03, 15  # seconds: for a dense layer's sensitivities; for imports, loading and the rehearsal
_A_BLOCK_STEP, _TOKENS_A_STEP = 5e-4, 128  # in decoding
_NARROW = 1.6  # how much longer a token takes there: so few rows leave a matmul waiting for memory
_A_STEP_OF_ANSWERS = 28  # tokens that take as long
_STAGES = {
    "writing text": ("Generating text", "Generating more text", "Generating to refine"),
    "measuring": (
        "Measuring inputs",
        "Probing the head",
        "Measuring gradients",
        "Measuring ranges",
        "Estimating sensitivity",
    ),
    "rounding": ("Rounding",),
    "refining": ("Preparing to refine", "Refining"),
    "evaluating": (
        "Running float model",
        "Evaluating",
        "Comparing logits",
        "Writing long answers",
        "Writing float answers",
        "Evaluating uniform",
    ),
}


class Workload:
    def __init__(self, structure: ModelStructure, text_config: Any, settings: Settings) -> None:
        self.structure, self.config, self.settings, sampling = structure, text_config, settings, settings.calibration
        self.is_text = structure.task == Task.TEXT
        self.length = length = min(sampling.seq_len, context_length(text_config) or sampling.seq_len)
        least = sampling.num_samples + sampling.written_samples
        most = most_samples(structure, top_k(text_config), sampling, length)
        self.least_tokens, self.tokens = least * length, most * length
        self.gradients = sampling.for_gradients(most, length, self.is_text) * length
        self.is_gptq = ROUNDERS[settings.rounding.method].needs is Needs.HESSIANS
        self.layers = [layer for layer in structure.layers if layer.block is not None]

    def activation_bytes(self, itemsize: int) -> int:
        """The backward pass keeps every block's input. Rounding keeps two streams, and some of one layer's inputs."""
        hidden, widest = self.config.hidden_size, max((one.columns for one in self.layers if not one.expert), default=0)
        measuring = itemsize * hidden * (self.gradients * (self.structure.depth + 2) + self.least_tokens)
        rounding = itemsize * (2 * hidden * self.tokens + widest * min(self.tokens, KEPT_TOKENS))
        routed = 3 * 4 * hidden * self.tokens * any(one.expert for one in self.layers)
        return max(measuring, (rounding + routed) * self.is_gptq)

    def steps(
        self, device: torch.device, bpw: float, flops: float | None = None, may_fill: bool = True
    ) -> dict[str, float]:
        """Seconds by the title of each step's progress, in order. Caches are empty, and no weight is offloaded.

        If it `may_fill`, it has the writing that a short dataset would need.
        """
        kind = "cpu" if device.type == "cpu" else "accelerator"
        rate, (search, gptq) = (flops or _USUAL_FLOPS[kind]) / _BESIDE_MATMULS, _A_WEIGHT[kind]
        sampling, layers, tokens, gradients = self.settings.calibration, self.layers, self.tokens, self.gradients
        weights, table = (
            sum(one.weights for one in layers),
            max((one.weights for one in self.structure.by_block[None]), default=0),
        )
        blocks = 2 * sum(one.weights for one in layers if one.counts_as_active(top_k(self.config))) / rate  # a token
        head = 2 * table * self.is_text / rate
        writing = self.is_text * (_NARROW * (blocks + head) + _A_BLOCK_STEP * self.structure.depth / _TOKENS_A_STEP)
        refining = sampling.effort.refining_samples(self.least_tokens // self.length, bpw) * self.length * self.is_text
        is_written = sampling.dataset is None or (sampling.fills and may_fill)
        rounding = search * weights
        if self.is_gptq:  # two streams, Hessians and drifts
            factorizing = sum(one.columns**2 * (one.columns / 2 + 3 * one.rows) for one in layers) / rate
            rounding += (2.9 * tokens + 0.7 * max(tokens - KEPT_TOKENS, 0)) * blocks + factorizing + gptq * weights
        found = {
            "Generating text": writing * (self.least_tokens if is_written else sampling.written_samples * self.length),
            "Measuring inputs": blocks * self.least_tokens,
            "Probing the head": 2 * head * gradients,
            "Measuring gradients": (2.6 if self.is_gptq else 3) * blocks * gradients,
            "Generating more text": writing * (tokens - self.least_tokens) * is_written,
            "Measuring ranges": blocks * (tokens - self.least_tokens),
            "Estimating sensitivity": _A_LAYER * sum(not one.expert for one in layers),
            "Rounding": rounding,
            "Generating to refine": writing * refining,
            "Preparing to refine": blocks * refining,
            "Refining": (4 * blocks + 3 * head) * refining,
        }
        if evaluation := self.settings.evaluation:
            count = evaluation.samples or evaluation.own_samples or USUAL_OWN_SAMPLES
            held_out = OWN_TOKENS * min(count / OWN_SAMPLES, 1)
            held_out = held_out if evaluation.dataset is None else (evaluation.samples or DEFAULT_SAMPLES) * self.length
            answers = answer_tokens(self.length, context_length(self.config), evaluation) * self.is_text
            answering = answers * (_A_STEP_OF_ANSWERS * (blocks + head) + _A_BLOCK_STEP * self.structure.depth)
            found |= {
                "Running float model": blocks * held_out,
                "Evaluating": blocks * held_out,
                "Comparing logits": 2.6 * head * held_out,
                "Writing long answers": answering,
                "Writing float answers": answering,
                "Evaluating uniform": blocks * held_out + search * weights,
            }
        return {title: seconds for title, seconds in found.items() if seconds}

    def on_this_machine(self, bpw: float) -> Figures:
        device = accelerator() if torch.accelerator.is_available() else torch.device("cpu")
        steps, seconds = self.steps(device, bpw, _flops(device), may_fill=False), {"preparing": float(_A_RUN)}
        seconds |= {stage: sum(steps.get(title, 0) for title in titles) for stage, titles in _STAGES.items()}
        stages = {stage: round(spent) for stage, spent in seconds.items() if spent}
        return {"device": device.type, "seconds": stages | {"total": round(sum(seconds.values()))}}


@functools.cache
@cuda_precision("tf32")
@fast_matmuls()
def _flops(device: torch.device) -> float:
    side, best = 1024 if device.type == "cpu" else 4096, torch.inf
    matrix = torch.ones(side, side, device=device)
    for _ in range(6):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()  # waits for an accelerator to finish
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best
