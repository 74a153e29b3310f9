"""What a whole run takes on a machine: memory, disk space and time, with what the estimate has assumed."""

from collections.abc import Sequence

from hf_mixq.api.costs import LINK_BYTES_A_SECOND, Workload, seconds_by_stage
from hf_mixq.api.machine import Machine, Places
from hf_mixq.hf.model.activation_cache import FREE_SHARE, SPARING_BYTES
from hf_mixq.hf.model.memory import fused_weights, may_stream
from hf_mixq.hf.model.runner import AMPLE
from hf_mixq.spec import Figures, format_size
from hf_mixq.stages.calibration.backward import covariance_shape
from hf_mixq.utils.devices import DISK_BYTES_A_SECOND
from hf_mixq.utils.shards import SHARD_BYTES

LIBRARY_BYTES = 600_000_000  # Python, torch and Transformers
_CUDA_BYTES = 2_000_000_000  # what CUDA's libraries add in host memory
_CONVERTING = 12  # bytes for each weight of the embedding, while llama.cpp's converter or our rounding works on it


def footprint(
    works: Sequence[Workload], files: Sequence[int], stored: int, has_template: bool, machine: Machine
) -> Figures:
    """`works` and `files` have each size's work and its file's bytes. `stored` is the bytes of the source's files."""
    work = max(works, key=lambda work: work.tokens)
    working = work.working_bytes(machine.gpu_bytes)
    places = work.places(machine)
    streams = sum(size.is_gptq for size in works)
    activations = work.activation_bytes(2 if machine.gpus else 4, streams) // max(machine.gpus, 1)
    on_gpu, in_ram = _stored_activations(machine, places, working, activations)

    table = max((layer.weights for layer in work.structure.by_block[None]), default=0)
    saving = 0 if has_template else min(max(files), SHARD_BYTES)
    if machine.gpus:
        least_ram = machine.gpus * (LIBRARY_BYTES + _CUDA_BYTES) + max(_CONVERTING * table, saving)
    else:
        least_ram = LIBRARY_BYTES + max(working, _CONVERTING * table, saving)
    lacks = []
    if machine.gpu_bytes and working > machine.gpu_bytes:
        lacks.append(f"it needs {format_size(working)} of GPU memory")
    if least_ram > machine.ram_bytes:
        lacks.append(f"it needs {format_size(least_ram)} of RAM")

    spilled = (activations - on_gpu - in_ram) * max(machine.gpus, 1)
    # The cache holds all sizes while activations are stored, and then lets go of each size once that has been written.
    disk = {
        "source": stored,
        "results": sum(files),
        "scratch": _cached_bytes(work, has_template) + max(*files, spilled),
    }
    copies = _copied_experts(work, machine, places, streams)
    gpu = min(working + copies + places.gpu + on_gpu, max(machine.gpu_bytes or 0, working)) if machine.gpus else 0
    beside = in_ram * machine.gpus if machine.gpus else in_ram + copies
    ram = min(least_ram + places.ram + beside, max(machine.ram_bytes, least_ram))
    return {
        "device": "gpu" if machine.gpus else "cpu",
        "machine": {"gpus": machine.gpus, "gpu_bytes": machine.gpu_bytes or 0, "ram_bytes": machine.ram_bytes},
        "fits": not lacks,
        "why_not": " and ".join(lacks) or None,
        "weight_bytes": places._asdict(),
        "least_memory_bytes": {"gpu": working if machine.gpus else 0, "ram": least_ram},
        "memory_bytes": {"gpu": gpu, "ram": ram},
        "disk_bytes": sum(disk.values()),
        "disk_parts": disk,
        "seconds": seconds_by_stage(works, machine),
        "assumptions": _assumptions(work, machine, places),
    }


def _copied_experts(work: Workload, machine: Machine, places: Places, streams: int) -> int:
    """Returns the bytes of whole copies of a block's experts, which a resident model gets where there is ample room.

    The float stream has one, and so has each of the `streams` that go through a block together.
    """
    itemsize = 2 if machine.gpus else 4
    nbytes = itemsize * max(map(fused_weights, work.structure.blocks))
    free = machine.gpu_bytes - places.gpu if machine.gpu_bytes else machine.ram_bytes - places.ram
    if machine.offloads(places) or AMPLE * nbytes > free or not may_stream(work.structure, itemsize, machine.gpu_bytes):
        return 0
    return nbytes + min(streams * nbytes, max(free // FREE_SHARE, nbytes))


def _stored_activations(machine: Machine, places: Places, working: int, activations: int) -> tuple[int, int]:
    """Returns how many bytes of one process's activations stay on its GPU, and how many in RAM."""
    free = max((machine.gpu_bytes or 0) - places.gpu, 0)
    on_gpu = min(activations, free // FREE_SHARE, max(free - working, 0))
    room = SPARING_BYTES if places.disk else (machine.ram_bytes - places.ram) // FREE_SHARE // max(machine.gpus, 1)
    return on_gpu, min(activations - on_gpu, room)


def _cached_bytes(work: Workload, has_template: bool) -> int:
    """Returns the bytes of the statistics, and of the tensors that a thin GGUF has."""
    structure = work.structure
    dense = [layer for layer in structure.block_layers if not (layer.expert and layer.expert.index)]
    shapes = filter(None, map(covariance_shape, dense))
    ends = structure.by_block[None]
    statistics = 4 * sum(count * size * size for count, size, _ in shapes) + 4 * sum(end.columns**2 for end in ends)
    converted = sum(layer.weights * layer.float_size for layer in (*ends, *dense) if not layer.block)
    return work.is_gptq * statistics + has_template * converted


def _assumptions(work: Workload, machine: Machine, places: Places) -> list[str]:
    if machine.measured_flops:
        rate = f"Matrix products run at this machine's {machine.flops / 1e12:.3g} TFLOPS."
    else:
        like = "as on an H100. A consumer card takes several times as long" if machine.gpus else "as on one fast core"
        rate = f"Matrix products run at {machine.flops / 1e12:.3g} TFLOPS, {like}."
    assumed = [rate, "The source is on the disk already, the cache is empty, and nothing else runs."]
    if work.held_out_tokens and not work.settings.rounding.refines:
        assumed.append("Most of the evaluation shares the rounding's pass, and is counted there.")
    if machine.gpus > 1:
        assumed.append(f"torchrun starts {machine.gpus} processes, which share the work evenly and never wait.")
    if places.disk:
        assumed.append(f"The disk reads {DISK_BYTES_A_SECOND / 1e9:g} GB a second.")
    if machine.gpus and machine.offloads(places):
        assumed.append(f"Weights reach a GPU at {LINK_BYTES_A_SECOND / 1e9:g} GB a second.")
    if work.calibrates and work.settings.calibration.dataset is not None:
        assumed.append("The dataset is long enough, so that no text is added to it.")
    elif work.calibrates and machine.offloads(places):
        assumed.append("The Hub's public data sets can be reached, so that the model writes no text.")
    return assumed
