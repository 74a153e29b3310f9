from types import SimpleNamespace

import pytest
import torch

from hf_mixq.hf.model.tracing import Stage
from hf_mixq.quant import Layer, Stack
from hf_mixq.quant.types.integer import Integer
from hf_mixq.stages.calibration.statistics import Statistics
from hf_mixq.stages.rounding.block import OpenBlock
from hf_mixq.stages.rounding.linear import Twins, round_dense
from hf_mixq.stages.rounding.results import Rounded
from hf_mixq.utils.distributed import ProcessGroup


def stream_of(inputs):
    return SimpleNamespace(reach=lambda *_, **__: ((inputs,), None, None), weights=[1.0], first_batches=1)


@pytest.mark.parametrize("stream", ["exact", "actual"])
def test_a_token_that_is_a_sink_in_one_stream_alone_leaves_the_true_sinks_intact(stream):
    generator = torch.Generator().manual_seed(0)
    weight, exact = torch.randn(32, 64, generator=generator), torch.randn(1024, 64, generator=generator)
    exact[:, 0] *= 0.01
    exact[::32, 0] = 3000
    streams = {"exact": exact, "actual": exact.clone()}
    streams[stream][5, 0] = 3000
    layer = Layer.named("down", 32, 64, 0)
    block = OpenBlock(0, None, [layer], {"down": Integer(8, 64)}, {"down": Statistics()}, {"down": None}, Rounded())
    twins = Twins(stream_of(streams["exact"]), None, stream_of(streams["actual"]))
    pairs = twins.pairs(Stage(("down",)), 1, block.input_rounding([layer]))
    (rounded,) = round_dense(block, {Stack((layer,)): weight}, pairs, ProcessGroup()).values()
    assert (rounded.dequantize() - weight)[:, 0].norm() < 0.05 * weight[:, 0].norm()
