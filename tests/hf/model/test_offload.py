import torch
from accelerate import cpu_offload
from accelerate.utils import OffloadedWeightsLoader
from torch import nn

from hf_mixq.hf.model.offload import read_tensor, replace_module, supply, write_parameter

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
