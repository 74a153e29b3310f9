"""Estimates a run's time from its arithmetic, and from how fast this machine multiplies."""

import time
from typing import Any

import torch

from hf_mixq.stages.calibration.statistics import Needs
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq_spec.effort import get_effort
from hf_mixq.core.task import Task
from hf_mixq.stages.evaluation.data import DEFAULT_SAMPLES, OWN_SAMPLES, OWN_TOKENS
from hf_mixq.hf.model.memory import top_k
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.stages.rounding.rounders import get_rounder
from hf_mixq.utils.cpu_matmul import fast_matmuls
from hf_mixq.utils.devices import accelerator, cuda_precision

_BESIDE_MATMULS = 1.2  # attention, norms and copies
# Seconds a weight for all that is no matmul: the search for scales and packing, then GPTQ's steps.
_A_WEIGHT = {"cpu": (1e-7, 2e-7), "accelerator": (2e-9, 4e-9)}
_A_LAYER, _A_RUN = 0.03, 15  # seconds: for a dense layer's sensitivities; for imports, loading and the rehearsal
_A_BLOCK_STEP, _TOKENS_A_STEP = 5e-4, 64  # in decoding
_NARROW = 2.2  # how much longer a token takes there: so few rows leave a matmul waiting for memory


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


def estimate_seconds(
    structure: ModelStructure, text_config: Any, config: MixedQuantConfig, bpw: float
) -> dict[str, Any]:
    """For one size, with empty caches and with the weights in the device's memory."""
    device = accelerator() if torch.accelerator.is_available() else torch.device("cpu")
    rate, (search, steps) = (
        _flops(device) / _BESIDE_MATMULS,
        _A_WEIGHT["cpu" if device.type == "cpu" else "accelerator"],
    )
    effort, needs, is_text = get_effort(config.effort), get_rounder(config.rounding).needs, structure.task == Task.TEXT
    layers = [layer for layer in structure.layers if layer.block is not None]
    active = [layer for layer in layers if layer.counts_as_active(top_k(text_config))]
    weights = sum(layer.weights for layer in layers)
    blocks = 2 * sum(layer.weights for layer in active) / rate  # seconds a token
    head = 2 * max((layer.weights for layer in structure.by_block[None]), default=0) * is_text / rate
    samples = config.num_samples + config.written_samples
    tokens = samples * config.seq_len
    gradients = (
        min(config.gradient_samples or effort.gradient_samples(samples, config.seq_len), samples) * config.seq_len
    )
    refining = effort.refining_samples(samples, bpw) * config.seq_len * is_text
    written = refining + is_text * (tokens if config.dataset is None else config.written_samples * config.seq_len)

    seconds = {"preparing": _A_RUN + 0.0, "rounding": search * weights}
    seconds["writing text"] = written * (_NARROW * (blocks + head) + _A_BLOCK_STEP * structure.depth / _TOKENS_A_STEP)
    seconds["measuring"] = gradients * (3 * blocks + 2 * head) + _A_LAYER * sum(not one.expert for one in layers)
    if needs is Needs.HESSIANS:
        factorizing = sum(layer.columns**2 * (layer.columns / 2 + 3 * layer.rows) for layer in layers) / rate
        seconds["measuring"] += 0.6 * gradients * blocks
        seconds["rounding"] += 3.3 * tokens * blocks + factorizing + steps * weights  # two streams, Hessians and drifts
    else:
        seconds["measuring"] += tokens * blocks  # a forward pass of the other tokens, and these ones' weight gradients
    seconds["refining"] = refining * (5 * blocks + 3 * head)
    held_out = OWN_TOKENS * min((config.eval_samples or effort.held_out_samples or OWN_SAMPLES) / OWN_SAMPLES, 1)
    held_out = held_out if config.eval_dataset is None else (config.eval_samples or DEFAULT_SAMPLES) * config.seq_len
    seconds["evaluating"] = config.evaluate * (held_out * (4 * blocks + 8 * head) + search * weights)
    stages = {stage: round(spent) for stage, spent in seconds.items() if spent}
    return {"device": device.type, "seconds": stages | {"total": round(sum(seconds.values()))}}
