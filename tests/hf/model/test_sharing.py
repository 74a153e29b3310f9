import multiprocessing

import psutil
import torch.distributed as dist

from hf_mixq.hf.model.offload import share_host_weights
from hf_mixq.hf.sources.loading import open_source
from hf_mixq.utils import ProcessGroup
from tests import tiny


def own_bytes():
    return psutil.Process().memory_full_info().pss


def share(rank, folder, results):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model, group = open_source(str(folder / "model"))[0], ProcessGroup(rank, 2)
    sums = [one.sum() for one in model.parameters()]
    group.gather(None)
    before = own_bytes()
    share_host_weights(model, folder / "cache", group)
    is_same = [one.sum() for one in model.parameters()] == sums
    group.gather(None)
    results.put((is_same, before - own_bytes()))
    group.gather(None)


def test_two_processes_hold_one_copy_of_the_merged_experts(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    size = (
        (
            tiny.build("mixtral", tmp_path / "model", intermediate_size=1 << 16, num_hidden_layers=1)
            / "model.safetensors"
        )
        .stat()
        .st_size
    )
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    for rank in range(2):
        context.Process(target=share, args=(rank, tmp_path, results)).start()
    same, saved = zip(*(results.get(timeout=120) for _ in range(2)), strict=True)
    assert all(same) and sum(saved) > 0.8 * size
