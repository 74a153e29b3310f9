"""Estimates a run's time and activation memory from the model's shapes, for the most calibration text it may use."""

import functools
import timeit
from collections.abc import Sequence
from typing import Any

import torch

from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.staging import KEPT_TOKENS
from hf_mixq.hf.model.structure import ModelStructure, context_length
from hf_mixq.spec import Figures, Settings
from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.stages.calibration.forward import SAMPLES_FOR_RANGES
from hf_mixq.stages.calibration.overfit import most_samples
from hf_mixq.stages.calibration.statistics import Needs
from hf_mixq.stages.evaluation.data import DEFAULT_SAMPLES, OWN_SAMPLES, OWN_TOKENS, USUAL_OWN_SAMPLES, answer_tokens
from hf_mixq.stages.round import needs_calibration
from hf_mixq.stages.rounding.rounders import ROUNDERS
from hf_mixq.utils import cuda_precision, fast_matmuls
from hf_mixq.utils.devices import accelerator

_BESIDE_MATMULS = 1.2  # the factor that attention, norms and copies add to the matmuls' time
# Seconds per weight for the work that is not a matmul. In each pair, the first figure is for searching scales and
# packing, and the second for GPTQ's column-by-column steps.
_A_WEIGHT = {"cpu": (5e-8, 3.5e-7), "accelerator": (2e-9, 1.4e-8)}
_USUAL_FLOPS = {"cpu": 1e11, "accelerator": 2e14}
_A_LAYER = 0.03  # seconds to estimate the sensitivities of one dense layer
_A_RUN = 15  # seconds for imports, loading and the rehearsal
_A_BLOCK_STEP = 5e-4  # seconds of overhead per block, in each decoding step
_TOKENS_A_STEP = 128  # the tokens that one decoding step generates, over all the sequences of its batch
# A token takes this many times as long to generate as to read in a forward pass, since the matmuls of decoding have few
# rows and so wait for memory.
_NARROW = 1.6
# Evaluation generates long answers. One decoding step of those takes as long as a forward pass on this many tokens.
_A_STEP_OF_ANSWERS = 28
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


def needs_statistics(problem: Problem, settings: Settings) -> bool:
    """Whether a run calibrates, to choose schemes or to round. Otherwise it only finds the largest activations."""
    has_choices = problem.has_choices or settings.target.max_kl is not None
    return has_choices or needs_calibration(settings.rounding, problem.schemes)


def most_demanding(runs: Sequence[Settings]) -> Settings:
    """Returns the settings of a family's size that needs the most text and memory, since a Q8_0 needs little."""
    return next((run for run in runs if run.rounding.method != "rtn"), runs[0])


class Workload:
    def __init__(
        self, structure: ModelStructure, text_config: Any, settings: Settings, calibrates: bool = True
    ) -> None:
        self.calibrates = calibrates
        self.structure = structure
        self.config = text_config
        self.settings = settings
        sampling = settings.calibration
        self.is_text = structure.predicts_tokens
        self.length = length = min(sampling.seq_len, context_length(text_config) or sampling.seq_len)
        least = sampling.num_samples + sampling.written_samples
        most = most_samples(structure, top_k(text_config), sampling, length)
        self.least_tokens = least * length
        self.tokens = most * length
        self.gradients = sampling.for_gradients(most, length, self.is_text) * length
        if not calibrates:
            self.least_tokens = self.gradients = 0
            self.tokens = length * (2 * SAMPLES_FOR_RANGES if sampling.dataset is None else sampling.num_samples)
        self.is_gptq = ROUNDERS[settings.rounding.method].needs is Needs.HESSIANS
        self.layers = structure.block_layers

    def activation_bytes(self, itemsize: int) -> int:
        """Returns the bytes of stored activations, for calibration or for rounding, whichever needs more.

        Calibration's backward pass keeps every block's input. GPTQ keeps two streams of hidden states, and one layer's
        inputs for up to `KEPT_TOKENS` tokens.
        """
        hidden = self.config.hidden_size
        forward = self.least_tokens if self.calibrates else self.tokens
        measuring = itemsize * hidden * (self.gradients * (self.structure.depth + 2) + forward)
        if not self.is_gptq:
            return measuring
        widest = max((layer.columns for layer in self.layers if not layer.expert), default=0)
        rounding = itemsize * (2 * hidden * self.tokens + widest * min(self.tokens, KEPT_TOKENS))
        if any(layer.expert for layer in self.layers):
            rounding += 3 * 4 * hidden * self.tokens
        return max(measuring, rounding)

    def steps(
        self, device: torch.device, bpw: float, flops: float | None = None, may_fill: bool = True
    ) -> dict[str, float]:
        """Returns the expected seconds of each step of a run, in order, keyed by the title of its progress bar.

        The estimate assumes empty caches and no offloading. With `may_fill`, it includes the time to generate the text
        that would top up a dataset that is too short.
        """
        kind = "cpu" if device.type == "cpu" else "accelerator"
        rate = (flops or _USUAL_FLOPS[kind]) / _BESIDE_MATMULS
        search, gptq = _A_WEIGHT[kind]
        sampling = self.settings.calibration
        layers = self.layers
        tokens = self.tokens
        gradients = self.gradients
        added = tokens - self.least_tokens
        overhead = _A_BLOCK_STEP * self.structure.depth
        weights = sum(layer.weights for layer in layers)
        table = max((layer.weights for layer in self.structure.by_block[None]), default=0)
        # `blocks`, `head` and `writing` are seconds per token. `refining` is a number of tokens.
        blocks = 2 * sum(layer.weights for layer in layers if layer.counts_as_active(top_k(self.config))) / rate
        head = writing = refining = 0.0
        if self.is_text:
            head = 2 * table / rate
            writing = _NARROW * (blocks + head) + overhead / _TOKENS_A_STEP
            refining = sampling.effort.refining_samples(self.least_tokens // self.length, bpw) * self.length
        is_written = self.calibrates and (sampling.dataset is None or (sampling.fills and may_fill))
        rounding = search * weights
        # GPTQ runs the float and the quantized stream through each block. It sums each layer's Hessian, and its drift:
        # the product of the two streams' difference in outputs with the layer's inputs.
        if self.is_gptq:
            factorizing = sum(layer.columns**2 * (layer.columns / 2 + 3 * layer.rows) for layer in layers) / rate
            rounding += (2.9 * tokens + 0.7 * max(tokens - KEPT_TOKENS, 0)) * blocks + factorizing + gptq * weights
        by_title = {
            "Generating text": writing * (self.least_tokens if is_written else sampling.written_samples * self.length),
            "Measuring inputs": blocks * self.least_tokens,
            "Probing the head": 2 * head * gradients,
            "Measuring gradients": (2.6 if self.is_gptq else 3) * blocks * gradients,
            "Generating more text": writing * added if is_written else 0,
            "Measuring ranges": blocks * added,
            "Estimating sensitivity": _A_LAYER * sum(not layer.expert for layer in layers) if self.calibrates else 0,
            "Rounding": rounding,
            "Generating to refine": writing * refining,
            "Preparing to refine": blocks * refining,
            "Refining": (4 * blocks + 3 * head) * refining,
        }
        if evaluation := self.settings.evaluation:
            if evaluation.dataset is None:
                count = evaluation.samples or evaluation.own_samples or USUAL_OWN_SAMPLES
                held_out = OWN_TOKENS * min(count / OWN_SAMPLES, 1)
            else:
                held_out = (evaluation.samples or DEFAULT_SAMPLES) * self.length
            answers = answer_tokens(self.length, context_length(self.config), evaluation) if self.is_text else 0
            answering = answers * (_A_STEP_OF_ANSWERS * (blocks + head) + overhead)
            by_title |= {
                "Running float model": blocks * held_out,
                "Evaluating": blocks * held_out,
                "Comparing logits": 2.6 * head * held_out,
                "Writing long answers": answering,
                "Writing float answers": answering,
                "Evaluating uniform": blocks * held_out + search * weights,
            }
        return {title: seconds for title, seconds in by_title.items() if seconds}

    def on_this_machine(self, bpw: float) -> Figures:
        device = accelerator() if torch.accelerator.is_available() else torch.device("cpu")
        steps = self.steps(device, bpw, _flops(device), may_fill=False)
        seconds = {"preparing": float(_A_RUN)}
        seconds |= {stage: sum(steps.get(title, 0) for title in titles) for stage, titles in _STAGES.items()}
        stages = {stage: round(spent) for stage, spent in seconds.items() if spent}
        return {"device": device.type, "seconds": stages | {"total": round(sum(seconds.values()))}}


@functools.cache
@cuda_precision("tf32")
@fast_matmuls()
def _flops(device: torch.device) -> float:
    side = 1024 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device)
    # Reading a value waits for an accelerator to finish.
    best = min(timeit.repeat(lambda: (matrix @ matrix.T)[0, 0].item(), number=1, repeat=6))
    return 2 * side**3 / best
