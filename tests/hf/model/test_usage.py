"""What a forward pass teaches about layers whose names say nothing."""

import pytest
import torch
import transformers as tf
from torch import nn

from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.model.usage import as_observed, observe, probe_ids
from tests import tiny


class Plain(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Squashing(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("chooser", "first", "second", "peeked", "idle", "faint", "last"):
            self.add_module(name, nn.Linear(64, 64, bias=False))
        self.plain, self.squashing = Plain(64, 64), Squashing(64, 64)
        self.faint.weight.data *= 1e-7

    def forward(self, x):
        weight = self.chooser(x + 1).softmax(-1).topk(2).values.sum(-1, keepdim=True)
        inner = self.first(x) * self.second(x) + x @ self.peeked.weight.T + 1e7 * self.faint(x + 2)
        return weight * self.last(self.squashing(self.plain(inner)))


@pytest.fixture(scope="module")
@torch.no_grad()
def layers():
    torch.manual_seed(0)
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**tiny.TEXT))
    model.model.layers[0].mlp = Odd()
    structure = find_structure(model)
    structure = as_observed(structure, observe(model, structure, probe_ids(tiny.VOCABULARY)))
    return {layer.name.rpartition(".")[2]: layer for layer in structure.by_block[0]}


def test_a_router_is_known_by_its_top_k(layers):
    assert [name for name, layer in layers.items() if layer.role == "router"] == ["chooser"]


def test_layers_that_cannot_be_packed_have_their_reasons(layers):
    reasons = {name: layer.float_reason for name, layer in layers.items() if layer.float_reason}
    assert reasons.keys() == {"peeked", "idle", "faint", "squashing"}
    assert "reads its weight" in reasons["peeked"] and "never passes" in reasons["idle"] and "fp16" in reasons["faint"]


def test_a_subclass_with_the_same_arithmetic_counts(layers):
    assert (layers["plain"].subclass, layers["plain"].float_reason) == ("Plain", None)


def test_layers_that_share_an_input_are_known(layers):
    assert layers["first"].first_reader == layers["second"].first_reader == layers["first"].name
    assert layers["last"].first_reader is None
