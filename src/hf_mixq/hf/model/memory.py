"""Estimates how much memory the stages need, and the micro-batch that fits."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hf_mixq.hf.model.experts import are_too_large
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.quant import Layer
from hf_mixq.quant.scheme import ACCELERATOR_PIECE
from hf_mixq.spec import MixqError, format_size
from hf_mixq.utils.devices import accelerator, container_memory, free_bytes, size_of, total_bytes

# Tokens in a micro-batch, on a CPU and on an accelerator. Larger batches are no faster. Using these fixed sizes
# wherever they fit also keeps the output independent of how much memory is free.
_HOST_BATCH_TOKENS = 1024
_ACCELERATOR_BATCH_TOKENS = 8192
_FORWARD_FACTOR = 4  # a forward pass takes at most a backward pass's memory divided by this
_MOST_FORWARD_TOKENS = 16_384
_FREE_SHARE = 4
_FP32 = 4
# The (copies of the Hessian, copies of the weights) that GPTQ holds at three moments: while factorizing the Hessian,
# while solving for the weight update that corrects for earlier layers' errors, and while rounding.
_GPTQ_PEAKS = ((3, 3), (2, 5), (1, 6))
SEARCH_BYTES = 7 * _FP32 * ACCELERATOR_PIECE  # the peak bytes of the search for scales, for a layer of any size
_HOST_CHUNK_BYTES = 256 << 20
_MOST_CHUNK_BYTES = 8 << 30
OFFLOADED_SHARE = 8  # of a GPU that can't hold the whole model, weights take the memory divided by this
LOADING_SHARE = 0.9  # Transformers leaves a tenth of the host's memory free, for converting weights as they load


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
    """Returns the bytes that one token takes during a backward pass through the widest block.

    They cover each layer's input, output and gradients.
    """
    widths = (
        sum(layer.rows + layer.columns for layer in layers if layer.counts_as_active(top_k(config)))
        for layers in structure.blocks
    )
    return 3 * _FP32 * max(widths)


def expert_bytes(hidden: int, inner: int) -> int:
    """Returns the peak bytes that rounding holds for one expert: Hessians, their factors, and weights."""
    return _FP32 * (4 * max(hidden, inner) ** 2 + 16 * hidden * inner)


def _chunk_bytes(device_bytes: int | None) -> int:
    """Returns the bytes that may be spent on one chunk of experts, which are the experts that are rounded at once.

    It depends on the device's size, not on what is free, so that every run on that device sums in the same order.
    """
    return _HOST_CHUNK_BYTES if device_bytes is None else min(device_bytes // 8, _MOST_CHUNK_BYTES)


def experts_at_once(hidden: int, inner: int, device: torch.device) -> int:
    return max(_chunk_bytes(size_of(device)) // expert_bytes(hidden, inner), 1)


def fused_weights(layers: Sequence[Layer]) -> int:
    return sum(layer.weights for layer in layers if layer.fused_in)


def _held_weights(structure: ModelStructure, streams_experts: bool) -> int:
    """Returns how many weights a working copy of the largest block holds."""
    return max(
        sum(layer.weights for layer in layers) - streams_experts * fused_weights(layers) for layers in structure.blocks
    )


def may_stream(structure: ModelStructure, compute_size: int, device_bytes: int | None) -> bool:
    return are_too_large(compute_size * max(map(fused_weights, structure.blocks)), device_bytes)


def sizes_at_once(runner: Runner, tokens: int) -> int:
    """Returns how many sizes of a family may go through a block's stages together, each with its own copy of it.

    They share the float model's inputs to a stage. On an accelerator, that pays only if those stay in its memory.
    """
    free = min(map(free_bytes, set(runner.devices)))
    size = runner.dtype.itemsize
    widest = max(layer.columns for layer in runner.structure.block_layers)
    if runner.device.type != "cpu" and 2 * _FREE_SHARE * size * tokens * widest > free:
        return 1
    return max(free // _FREE_SHARE // (size * _held_weights(runner.structure, runner.streams_experts)), 1)


def forward_batch(size: int, seq_len: int, streams_to_gpu: bool) -> int:
    """Returns the samples in a batch that needs no gradients, where one that does has `size`.

    It is larger only where each batch brings all experts over again, which then takes most of its time.
    """
    return max(min(_FORWARD_FACTOR * size, _MOST_FORWARD_TOKENS // seq_len), size) if streams_to_gpu else size


def planned_tokens(structure: ModelStructure, config: object, free: int) -> int:
    """Returns the tokens in a batch on an accelerator that has `free` bytes."""
    return max(min(_ACCELERATOR_BATCH_TOKENS, free // _FREE_SHARE // token_bytes(structure, config)), 1)


def plan_batches(runner: Runner, seq_len: int, requested: int | None) -> BatchPlan:
    structure = runner.structure
    config = runner.text_config
    available = min(map(free_bytes, set(runner.devices)))
    sample = seq_len * token_bytes(structure, config)
    budget = available // _FREE_SHARE
    enough = (_HOST_BATCH_TOKENS if runner.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS) // seq_len
    return BatchPlan(
        micro_batch_size=requested or max(1, min(enough, budget // sample)),
        estimated_sample_bytes=sample,
        capture_budget_bytes=budget,
        live_available_bytes=available,
        model_bytes=sum(layer.weights * layer.float_size for layer in structure.layers),
        fits_one_sample=sample <= budget,
        hidden_size=config.hidden_size,
        num_experts=max(sum(layer.role == "expert.down" for layer in layers) for layers in structure.blocks),
        top_k=top_k(config),
    )


def _stage_bytes(layers: Sequence[Layer], for_gptq: bool) -> int:
    """Returns the peak bytes that rounding any one stage of `layers` takes, not counting the block's working copy.

    For GPTQ, layers with the same parent module and input width are assumed to read the same input, as one stage.
    """
    weights: Counter[tuple[str, int]] = Counter()
    for layer in layers:
        weights[layer.parent_name if for_gptq else layer.name, layer.columns] += layer.weights
    peaks = _GPTQ_PEAKS if for_gptq else ((0, 4),)
    sizes = (
        hessians * columns**2 + copies * count for (_, columns), count in weights.items() for hessians, copies in peaks
    )
    return _FP32 * max(sizes, default=0)


def working_bytes(
    structure: ModelStructure,
    config: object,
    seq_len: int,
    dtype: torch.dtype,
    for_gptq: bool,
    device_bytes: int | None,
) -> int:
    """Returns the least that the compute device needs beside the stored weights. `device_bytes` is from `size_of`."""
    compute_size = _FP32 if device_bytes is None else min(max(dtype.itemsize, 2), _FP32)
    block = _held_weights(structure, may_stream(structure, compute_size, device_bytes))
    dense = max(_stage_bytes([layer for layer in layers if not layer.expert], for_gptq) for layers in structure.blocks)
    downs = {(layer.rows, layer.columns) for layer in structure.layers if layer.role == "expert.down"}
    experts = max((max(expert_bytes(*shape), _chunk_bytes(device_bytes)) for shape in downs), default=0)
    head = max((layer.weights for layer in structure.by_block[None]), default=0)
    rounding = 2 * block * compute_size + max(dense, experts)
    # A block is evaluated in fp32, while the copy that it was rounded from is still held.
    evaluating = max((2 * _FP32 + compute_size % _FP32) * block, 2 * _FP32 * head)
    searching = 0 if device_bytes is None else SEARCH_BYTES
    return max(rounding, evaluating) + seq_len * token_bytes(structure, config) + searching


def with_reserve(
    max_memory: Mapping[Any, Any], reserve: Callable[[torch.device], int], weights: int = 0
) -> dict[Any, Any]:
    """Returns `max_memory` less room for the work on each accelerator, or on the CPU if that does the computing.

    The CPU's share is also kept within a container's limit. If the accelerators can't hold all `weights` bytes, they
    get few of them: a weight is read a few times, and activations far more often.
    """
    adjusted = dict(max_memory)
    container = container_memory()
    if container and "cpu" in adjusted:
        adjusted["cpu"] = min(adjusted["cpu"], int(LOADING_SHARE * container[0]))
    gpus = sorted(device for device in max_memory if isinstance(device, int))
    if not gpus:
        name = "mps" if "mps" in max_memory else "cpu"
        adjusted[name] = max(int(adjusted.get(name, 0)) - reserve(torch.device(name)), 1)
    for gpu in gpus:
        # With a balanced device map, `max_memory` already limits every GPU but the last to its share of the model. Such
        # a GPU may have room to spare, so the reserve is taken from its free memory and not from that limit.
        room = max_memory[gpu] if gpu == gpus[-1] else free_bytes(accelerator(gpu))
        adjusted[gpu] = max(min(int(max_memory[gpu]), int(room) - reserve(accelerator(gpu))), 0)
    if sum(adjusted[gpu] for gpu in gpus) < weights:
        adjusted |= {gpu: min(adjusted[gpu], total_bytes(accelerator(gpu)) // OFFLOADED_SHARE) for gpu in gpus}
    return adjusted


def device_reserve(
    structure: ModelStructure, config: object, seq_len: int, dtype: torch.dtype, for_gptq: bool, device: torch.device
) -> int:
    """Returns `working_bytes` for one device, and refuses a device that is too small for that."""
    needed = working_bytes(structure, config, seq_len, dtype, for_gptq, size_of(device))
    total = total_bytes(device)
    if needed > total:
        lighter = 'rounding="imatrix", which needs less, ' if for_gptq else ""
        raise MixqError(
            f"Working on one block of this model takes about {format_size(needed)}, even with all other weights "
            f"offloaded, and {device} has {format_size(total)}. Use {lighter}a shorter seq_len, or a larger device."
        )
    return needed
