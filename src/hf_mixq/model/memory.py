"""How much working memory the stages need, and the micro-batch that fits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hf_mixq.model.offload import free_bytes, total_bytes
from hf_mixq.model.runner import Runner
from hf_mixq.model.structure import ModelStructure

# Larger batches are no faster. Staying at these where they fit also keeps the output independent of free memory.
_BATCH_TOKENS = {"cpu": 1024}
_ACCELERATOR_BATCH_TOKENS = 8192
_FREE_SHARE = 4
_FP32 = 4
_HOST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 256 << 20, 8 << 30


@dataclass(frozen=True)
class BatchPlan:
    micro_batch_size: int
    estimated_sample_bytes: int
    capture_budget_bytes: int
    live_available_bytes: int
    model_bytes: int
    fits_one_sample: bool
    hidden_size: int
    num_experts: int
    top_k: int


def top_k(config: object) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1


def token_bytes(structure: ModelStructure, config: object) -> int:
    """What one token holds in the widest block during a backward pass: each layer's input, output and gradients."""
    widest = 0
    for index in range(structure.depth):
        layers = structure.by_block[index]
        first_expert = [layer for layer in layers if layer.expert and layer.expert.index == 0]
        active = [layer for layer in layers if not layer.expert_group] + first_expert * top_k(config)
        widest = max(widest, sum(layer.rows + layer.columns for layer in active))
    return 3 * _FP32 * widest


def expert_bytes(hidden: int, inner: int) -> int:
    """What rounding holds for each expert of a chunk at its peak: Hessians and their factors, and weights."""
    return _FP32 * (4 * max(hidden, inner) ** 2 + 16 * hidden * inner)


def experts_at_once(hidden: int, inner: int, device: torch.device) -> int:
    """It goes by the device's size, not by what is free, so that every run on that device adds up alike."""
    room = _HOST_CHUNK_BYTES if device.type == "cpu" else min(total_bytes(device) // 8, _MOST_CHUNK_BYTES)
    return max(room // expert_bytes(hidden, inner), 1)


def plan_batches(runner: Runner, seq_len: int, requested: int | None) -> BatchPlan:
    structure, config = runner.structure, runner.text_config
    available = min(map(free_bytes, set(runner.devices)))
    sample, budget = seq_len * token_bytes(structure, config), available // _FREE_SHARE
    enough = _BATCH_TOKENS.get(runner.device.type, _ACCELERATOR_BATCH_TOKENS) // seq_len
    return BatchPlan(
        micro_batch_size=requested or max(1, min(enough, budget // sample)),
        estimated_sample_bytes=sample,
        capture_budget_bytes=budget,
        live_available_bytes=available,
        model_bytes=sum(layer.weights * layer.float_size for layer in structure.layers),
        fits_one_sample=sample <= budget,
        hidden_size=config.hidden_size,
        num_experts=max(sum(layer.role == "expert.down" for layer in layers) for layers in structure.by_block.values()),
        top_k=top_k(config),
    )


def working_bytes(structure: ModelStructure, config: object, seq_len: int, compute_size: int) -> int:
    """The compute device's memory needed beside the stored weights: the larger of a block's work and the head's."""
    blocks = [structure.by_block[index] for index in range(structure.depth)]
    block = max(sum(layer.weights for layer in layers) for layers in blocks)
    dense = [layer for layers in blocks for layer in layers if not layer.expert_group]
    hessians = 4 * _FP32 * max(layer.columns for layer in dense) ** 2
    matrices = 8 * _FP32 * max(layer.weights for layer in dense)
    experts = 2 * _HOST_CHUNK_BYTES * any(layer.expert_group for layer in structure.layers)
    head = max((layer.weights for layer in structure.by_block[None]), default=0) * compute_size
    activations = seq_len * token_bytes(structure, config)
    return max(2 * block * compute_size + max(hessians + matrices, experts), 2 * head) + activations


def with_reserve(max_memory: Mapping[Any, Any], reserve: Callable[[int], int], itemsize: int) -> dict[Any, Any]:
    """`max_memory`, less room for the work on each GPU, or on the CPU if it does the computing."""
    adjusted, gpus = dict(max_memory), sorted(device for device in max_memory if isinstance(device, int))
    if not gpus:
        adjusted["cpu"] = max(int(max_memory.get("cpu", 0)) - reserve(_FP32), 1)
    for gpu in gpus:
        # A balanced map has already cut all but the last GPU to their share, which may leave room enough.
        room = max_memory[gpu] if gpu == gpus[-1] else free_bytes(torch.device("cuda", gpu))
        adjusted[gpu] = max(min(int(max_memory[gpu]), int(room) - reserve(min(max(itemsize, 2), _FP32))), 0)
    return adjusted
