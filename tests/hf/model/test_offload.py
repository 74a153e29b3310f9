import multiprocessing

import psutil
import torch
import torch.distributed as dist
from accelerate import cpu_offload
from accelerate.utils import OffloadedWeightsLoader
from torch import nn

from hf_mixq.hf.model.offload import read_tensor, replace_module, share_host_weights, supply, write_parameter
from hf_mixq.hf.sources.loading import open_source
from hf_mixq.utils import ProcessGroup
from tests import tiny

CPU = torch.device("cpu")


def test_a_bias_can_be_changed_beside_a_weight_that_is_decoded_at_each_use():
    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(layer.weight.to("meta"))
    supply(layer, "weight", lambda: torch.eye(2), CPU)
    write_parameter(layer, "bias", torch.tensor([1.0, 2.0]))
    assert layer(torch.ones(2)).tolist() == read_tensor(layer, "bias").add(1).tolist() == [2, 3]


def test_a_replaced_layer_lets_go_of_its_offloaded_weight_even_if_its_bias_was_changed():
    model = nn.Sequential(nn.Linear(2, 2))
    held = OffloadedWeightsLoader(model.state_dict())
    cpu_offload(model, CPU, state_dict=held)
    write_parameter(model[0], "bias", torch.ones(2))
    replace_module(model, "0", nn.Identity())
    assert not held.state_dict


def own_bytes():
    return psutil.Process().memory_full_info().pss


def share(rank, folder, results):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model, group = open_source(str(folder / "model"))[0], ProcessGroup(rank, 2)
    sums = [weight.sum() for weight in model.parameters()]
    group.gather(None)
    before = own_bytes()
    share_host_weights(model, folder / "cache", group)
    is_same = [weight.sum() for weight in model.parameters()] == sums
    group.gather(None)
    results.put((is_same, before - own_bytes()))
    group.gather(None)


def test_two_processes_hold_one_copy_of_the_merged_experts(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    source = tiny.build("mixtral", tmp_path / "model", intermediate_size=1 << 16, num_hidden_layers=1)
    size = (source / "model.safetensors").stat().st_size
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    for rank in range(2):
        context.Process(target=share, args=(rank, tmp_path, results)).start()
    same, saved = zip(*(results.get(timeout=120) for _ in range(2)), strict=True)
    assert all(same) and sum(saved) > 0.8 * size
