"""Estimates a run's time and activation memory from the model's shapes, for the most calibration text it may use."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import torch

from hf_mixq.api.machine import Machine, Places
from hf_mixq.formats import format_named
from hf_mixq.hf.model.activation_cache import FREE_SHARE
from hf_mixq.hf.model.memory import forward_batch, may_stream, planned_tokens, top_k, working_bytes
from hf_mixq.hf.model.staging import KEPT_TOKENS
from hf_mixq.hf.model.structure import ModelStructure, context_length
from hf_mixq.quant.ranges import ActivationRange
from hf_mixq.spec import Figures, Settings
from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.stages.calibration.forward import SAMPLES_FOR_RANGES
from hf_mixq.stages.calibration.overfit import most_samples
from hf_mixq.stages.calibration.statistics import Needs
from hf_mixq.stages.evaluate import LEAST_FAITHFUL_BPW
from hf_mixq.stages.evaluation.data import DEFAULT_SAMPLES, OWN_SAMPLES, OWN_TOKENS, USUAL_OWN_SAMPLES, answer_tokens
from hf_mixq.stages.round import needs_calibration
from hf_mixq.stages.rounding.refine import MOST_STEPS
from hf_mixq.stages.rounding.rounders import ROUNDERS
from hf_mixq.utils.devices import DISK_BYTES_A_SECOND

LINK_BYTES_A_SECOND = 1e10  # from host memory to a GPU
_GATHERED_BYTES_A_SECOND = 1e9  # the same for scattered rows
_BESIDE_MATMULS = 1.2  # the factor that attention, norms and copies add to the matmuls' time
# Seconds per weight for the work that is not a matmul. In each pair, the first figure is for searching scales and
# packing, and the second for GPTQ's column-by-column steps.
_A_WEIGHT = {"cpu": (4e-8, 1.5e-7), "accelerator": (1.5e-9, 5e-9)}
_PLAIN_SHARE = 0.25  # of the first of those, for rounding to nearest without a search
_IN_FP32 = {"cpu": 1, "accelerator": 6}  # how much slower evaluation's matmuls are, which may not use TF32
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
        "Evaluating",
        "Comparing logits",
        "Writing long answers",
        "Writing float answers",
    ),
}
Steps = list[tuple[str, float]]


def needs_statistics(problem: Problem, settings: Settings) -> bool:
    """Whether a run calibrates, to choose schemes or to round. Otherwise it only finds the largest activations."""
    has_choices = problem.has_choices or settings.target.max_kl is not None
    return has_choices or needs_calibration(settings.rounding, problem.schemes)


def needs_ranges(problem: Problem, settings: Settings) -> bool:
    """Whether the largest activations could bar a scheme, or decide the float type that a checkpoint is loaded in."""
    boundless = ActivationRange(math.inf, math.inf, math.inf)
    may_overflow = any(problem.rules.runtime.overflows(scheme, boundless) for scheme in problem.schemes)
    return may_overflow or not format_named(settings.candidates).has_template


def most_demanding(runs: Sequence[Settings]) -> Settings:
    """Returns the settings of a family's size that needs the most text and memory, since a Q8_0 needs little."""
    return next((run for run in runs if run.rounding.method != "rtn"), runs[0])


class Workload:
    """The work for one size."""

    def __init__(
        self, structure: ModelStructure, text_config: Any, settings: Settings, bpw: float, calibrates: bool = True
    ) -> None:
        self.bpw = bpw
        self.coded_bytes = 0  # the size of a quantized source, which is read from its files at each use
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
            self.tokens = length * min(2 * SAMPLES_FOR_RANGES, sampling.num_samples)
        self.is_gptq = ROUNDERS[settings.rounding.method].needs is Needs.HESSIANS
        self.layers = structure.block_layers
        self.places = functools.cache(self._places)  # it goes through tens of thousands of experts

    @classmethod
    def of(cls, structure: ModelStructure, text_config: Any, settings: Settings, bpw: float, problem: Problem) -> Self:
        work = cls(structure, text_config, settings, bpw, needs_statistics(problem, settings))
        if not (work.calibrates or needs_ranges(problem, settings)):
            work.tokens = 0
        return work

    def working_bytes(self, device_bytes: int | None) -> int:
        return working_bytes(self.structure, self.config, self.length, torch.bfloat16, self.is_gptq, device_bytes)

    def _places(self, machine: Machine) -> Places:
        weights = sum(layer.weights * layer.float_size for layer in self.structure.layers)
        return machine.places(
            self.coded_bytes or weights, self.working_bytes(machine.gpu_bytes), bool(self.coded_bytes)
        )

    def activation_bytes(self, itemsize: int, sizes: int = 1) -> int:
        """Returns the bytes of stored activations, for calibration or for rounding, whichever needs more.

        Calibration's backward pass keeps every block's input. GPTQ keeps the float stream, and for each of the
        `sizes` a stream of its own and one layer's inputs for up to `KEPT_TOKENS` tokens.
        """
        hidden = self.config.hidden_size
        forward = self.least_tokens if self.calibrates else self.tokens
        measuring = itemsize * hidden * (self.gradients * (self.structure.depth + 2) + forward)
        if not self.is_gptq:
            return measuring
        widest = max((layer.columns for layer in self.layers if not layer.expert), default=0)
        rounding = itemsize * ((1 + sizes) * hidden * self.tokens + sizes * widest * min(self.tokens, KEPT_TOKENS))
        if any(layer.expert for layer in self.layers):
            rounding += 3 * itemsize * hidden * self.tokens
        return max(measuring, rounding)

    def _token_seconds(self, machine: Machine) -> tuple[float, float, float]:
        """Returns the seconds that a token takes in the blocks, in the head, and to be generated."""
        rate = machine.flops / _BESIDE_MATMULS
        blocks = 2 * sum(layer.weights for layer in self.layers if layer.counts_as_active(top_k(self.config))) / rate
        if not self.is_text:
            return blocks, 0, 0
        head = 2 * max((layer.weights for layer in self.structure.by_block[None]), default=0) / rate
        writing = _NARROW * (blocks + head) + _A_BLOCK_STEP * self.structure.depth / _TOKENS_A_STEP
        return blocks, head, 0 if machine.offloads(self.places(machine)) else writing

    def reading(self, machine: Machine, tokens: float = 0) -> float:
        """Returns the seconds that one pass spends on bringing offloaded weights over.

        Streamed experts come again for each batch of the `tokens`, but only the first time from the disk.
        """
        places = self.places(machine)
        to_gpu = (places.disk + places.ram) / LINK_BYTES_A_SECOND if machine.gpus else 0
        return places.disk / DISK_BYTES_A_SECOND + to_gpu + self.streaming(machine, tokens)

    def streaming(self, machine: Machine, tokens: float) -> float:
        places = self.places(machine)
        if not (machine.gpus and machine.offloads(places) and may_stream(self.structure, 2, machine.gpu_bytes)):
            return 0
        planned = planned_tokens(self.structure, self.config, (machine.gpu_bytes or 0) - places.gpu)
        return (
            tokens
            / forward_batch(planned, 1, streams_to_gpu=True)
            / machine.gpus
            * (places.disk + places.ram)
            / LINK_BYTES_A_SECOND
        )

    def measuring(self, machine: Machine, may_fill: bool) -> Steps:
        """With `may_fill`, it includes the time to generate the text that would top up a dataset that is too short."""
        blocks, head, writing = (seconds / max(machine.gpus, 1) for seconds in self._token_seconds(machine))
        sampling = self.settings.calibration
        added = self.tokens - self.least_tokens
        if not self.calibrates:
            return [("Measuring ranges", blocks * added + self.reading(machine, added))] if added else []
        is_written = sampling.dataset is None or (sampling.fills and may_fill)
        # A backward pass reads streamed experts twice, in batches of a quarter of the size.
        backward = (2.6 if self.is_gptq else 3) * blocks * self.gradients + self.reading(machine, 8 * self.gradients)
        sensitivities = _A_LAYER * sum(not layer.expert for layer in self.layers)
        return [
            (
                "Generating text",
                writing * (self.least_tokens if is_written else sampling.written_samples * self.length),
            ),
            ("Measuring inputs", blocks * self.least_tokens + self.reading(machine, self.least_tokens)),
            ("Probing the head", 2 * head * self.gradients),
            ("Measuring gradients", backward),
            ("Generating more text", writing * added if is_written else 0),
            ("Estimating sensitivity", sensitivities + blocks * added + self.reading(machine, added)),
        ]

    def rounding(self, machine: Machine, has_float_stream: bool) -> float:
        blocks, _, _ = self._token_seconds(machine)
        search, gptq = _A_WEIGHT[machine.kind]
        weights = sum(layer.weights for layer in self.structure.layers)
        if not self.is_gptq:
            return search * weights * (1 if self.calibrates else _PLAIN_SHARE) / max(machine.gpus, 1)
        # GPTQ runs the quantized stream through each block. It sums each layer's Hessian, and its drift: the product of
        # the two streams' difference in outputs with the layer's inputs.
        passes = (2.3 + has_float_stream) * self.tokens + 0.7 * max(self.tokens - KEPT_TOKENS, 0)
        # Two factorizations, and the products of each row with the factors: two solves, the steps and the sweep.
        factorizing = sum(layer.columns**2 * (layer.columns / 2 + 6 * layer.rows) for layer in self.layers)
        seconds = passes * blocks + factorizing * _BESIDE_MATMULS / machine.flops + (search + gptq) * weights
        seconds += self._gathering(machine)
        return seconds / max(machine.gpus, 1) + self.streaming(machine, (0.5 + has_float_stream) * self.tokens)

    def _gathering(self, machine: Machine) -> float:
        """Returns the seconds for fetching each expert's tokens from the host, if they don't fit on the GPU."""
        table = 2 * self.config.hidden_size * self.tokens
        if not machine.gpu_bytes:
            return 0
        free = machine.gpu_bytes - self.places(machine).gpu
        if 3 * table <= free - free // FREE_SHARE - self.working_bytes(machine.gpu_bytes):
            return 0
        modules = len({layer.expert_group for layer in self.layers if layer.fused_in})
        return modules * 5 * top_k(self.config) * table / _GATHERED_BYTES_A_SECOND  # two steps read 2 and 3 tables

    def refining(self, machine: Machine) -> Steps:
        blocks, head, writing = (seconds / max(machine.gpus, 1) for seconds in self._token_seconds(machine))
        samples = self.settings.calibration.effort.refining_samples(self.least_tokens // self.length, self.bpw)
        tokens = self.is_text * samples * self.length
        reads = 2 * min(self.is_text * samples, MOST_STEPS)
        return [
            ("Generating to refine", writing * tokens),
            ("Preparing to refine", blocks * tokens),
            ("Refining", (4 * blocks + 3 * head) * tokens + reads * self.reading(machine)),
        ]

    @property
    def held_out_tokens(self) -> float:
        evaluation = self.settings.evaluation
        if evaluation is None:
            return 0
        if evaluation.dataset is None:
            return OWN_TOKENS * min(
                (evaluation.samples or evaluation.own_samples or USUAL_OWN_SAMPLES) / OWN_SAMPLES, 1
            )
        return (evaluation.samples or DEFAULT_SAMPLES) * self.length

    def judging(self, machine: Machine, has_float_stream: bool) -> float:
        """Returns the seconds for running the held-out text through this size's blocks and a uniform baseline's."""
        tokens = self.held_out_tokens * _IN_FP32[machine.kind]
        uniform = _A_WEIGHT[machine.kind][0] * sum(layer.weights for layer in self.layers) if tokens else 0
        uniform *= 1 if self.calibrates else _PLAIN_SHARE
        return (2 + has_float_stream) * self._token_seconds(machine)[0] * tokens + uniform

    def comparing(self, machine: Machine, is_first: bool) -> Steps:
        evaluation = self.settings.evaluation
        blocks, head, writing = self._token_seconds(machine)
        logits = 2.6 * head * self.held_out_tokens * _IN_FP32[machine.kind]
        answers = answer_tokens(self.length, context_length(self.config), evaluation) if evaluation and writing else 0
        answers *= self.bpw < LEAST_FAITHFUL_BPW
        answering = answers * (_A_STEP_OF_ANSWERS * (blocks + head) + _A_BLOCK_STEP * self.structure.depth)
        return [
            ("Comparing logits", logits),
            ("Writing long answers", answering),
            ("Writing float answers", is_first * answering),
            ("Comparing logits", logits),
        ]


def steps_of(works: Sequence[Workload], machine: Machine, may_fill: bool = True) -> Steps:
    """Returns the expected seconds of each step of a run, in order, with the title of its progress bar."""
    lead = max(works, key=lambda work: (work.calibrates, work.is_gptq))
    rounding = lead.reading(machine) + sum(work.rounding(machine, work is lead) for work in works)
    judging = sum(work.judging(machine, work is lead) for work in works)
    steps = lead.measuring(machine, may_fill)
    if lead.settings.rounding.refines:
        steps += [("Rounding", rounding), *(step for work in works for step in work.refining(machine))]
        steps.append(("Evaluating", judging + lead.reading(machine)))
    else:
        steps.append(("Rounding", rounding + judging))
    steps += [step for number, work in enumerate(works) for step in work.comparing(machine, is_first=not number)]
    return [(title, seconds) for title, seconds in steps if seconds]


def seconds_by_stage(works: Sequence[Workload], machine: Machine) -> Figures:
    steps = steps_of(works, machine, may_fill=False)
    seconds = {"preparing": _A_RUN + 2 * works[0].reading(machine)}
    for stage, titles in _STAGES.items():
        seconds[stage] = sum(spent for title, spent in steps if title in titles)
    return {stage: round(spent) for stage, spent in seconds.items() if spent} | {"total": round(sum(seconds.values()))}
