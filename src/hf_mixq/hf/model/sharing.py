"""Lets the processes on a machine hold one copy of a model's weights between them."""

import socket
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from hf_mixq.utils import ProcessGroup, scratch_path
from hf_mixq.utils.shards import save_tensors

_LEAST_BYTES = 1 << 20


def share_host_weights(model: nn.Module, folder: Path, group: ProcessGroup) -> None:
    """Replaces each process's private copies of large weights with memory maps of one shared file.

    Such copies arise where loading converts a weight, as when it fuses experts. The other weights are mapped from the
    source's files already. The shared file is deleted once it is mapped. A process keeps its own copy of a weight whose
    values differ from the file's.
    """
    if group.size == 1:
        return
    copies = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.is_cpu and weight.nbytes >= _LEAST_BYTES and weight.untyped_storage().resizable()
    }
    machines = group.gather((socket.gethostname(), list(copies)))
    first = machines.index(machines[group.rank])
    if len(set(map(str, machines))) == group.size:
        return
    with scratch_path(folder, folder) as scratch:
        path = group.gather(scratch)[first]
        if group.rank == first:
            save_tensors(path, {name: weight.detach() for name, weight in copies.items()})
        group.gather(None)
        for name, mapped in load_file(path).items() if path.exists() else ():
            if torch.equal(mapped, copies[name]):
                copies[name].data = mapped
        group.gather(None)
