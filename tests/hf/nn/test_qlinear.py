import copy

import pytest
import torch

from hf_mixq.hf.nn import dequantize, qlinear
from hf_mixq.hf.nn.qlinear import PackedEmbedding, PackedLinear
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.qtensor import Packed
from hf_mixq.quant.types.bitstream import BitPacking
from hf_mixq.quant.types.integer import Integer
from hf_mixq.quant.types.ternary import Ternary

SCHEMES = [Integer(bits, 32, sym) for bits in range(2, 9) for sym in (True, False)] + [Ternary(64)]
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def made(scheme, rows=128):
    torch.manual_seed(0)
    matrix, bias = round_to_nearest(torch.randn(rows, 128), scheme), torch.randn(rows)
    packed = Packed.of(matrix, BitPacking(zero_offset=1) if isinstance(scheme, Integer) and scheme.sym else None)
    return PackedLinear(packed, bias), packed.parts, matrix.dequantize()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("tokens", "rows", "tolerance"), [(1, 128, 0.008), (100, 128, 1e-3), (1, 75, 1e-3)])
def test_every_path_agrees_with_plain_dequantization(device, scheme, tokens, rows, tolerance):
    layer, _, weight = made(scheme, rows)
    inputs = torch.randn(1, tokens, 128)
    expected = inputs @ weight.T + layer.bias
    assert (layer.to(device)(inputs.to(device)).cpu() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_running_casting_and_copying_leave_the_saved_tensors_alone(scheme):
    layer, parts, _ = made(scheme)
    with torch.inference_mode():
        layer(torch.randn(1, 128))
    for other in (layer, copy.deepcopy(layer), copy.deepcopy(layer).to(torch.bfloat16)):
        state = other.state_dict()
        assert all(state[key].dtype == part.dtype and state[key].equal(part) for key, part in parts.items())


def test_the_kernel_layout_takes_under_half_of_bf16_at_four_bits():
    layer, _, weight = made(Integer(4, 64))
    layer(torch.randn(1, 128))
    held = [*layer.buffers(), *(value for value in vars(layer._cpu or layer).values() if torch.is_tensor(value))]
    assert sum({tensor.data_ptr(): tensor.nbytes for tensor in held}.values()) < 0.35 * 2 * weight.numel()


def test_gradients_reach_the_input():
    layer, _, weight = made(Integer(4, 64))
    inputs = torch.randn(1, 128, requires_grad=True)
    layer(inputs).sum().backward()
    torch.testing.assert_close(inputs.grad[0], weight.sum(0))


def test_embedding_looks_up_scaled_rows():
    _, parts, weight = made(Integer(3, 32), rows=75)
    ids = torch.tensor([[74, 3], [3, 40]])
    assert PackedEmbedding(Packed(parts, Integer(3, 32), BitPacking(zero_offset=1)), 2.0, torch.float32)(ids).equal(
        2 * weight[ids]
    )


@pytest.mark.parametrize(("error", "trusted"), [(0.001, True), (0.5, False)])
def test_the_triton_kernel_is_used_only_if_it_matches(monkeypatch, recwarn, error, trusted):
    _, parts, weight = made(Integer(4, 64))
    monkeypatch.setattr(dequantize, "_trusted", {})
    monkeypatch.setattr(dequantize, "_kernel", lambda *_: weight * (1 + error))
    assert dequantize.is_trusted(Packed(parts, Integer(4, 64), BitPacking(zero_offset=1)), torch.float32) == trusted
    assert len(recwarn) == (not trusted)


def test_a_tall_layer_is_unpacked_a_slice_at_a_time(monkeypatch):
    _, parts, weight = made(Integer(3, 32), rows=75)
    monkeypatch.setattr(qlinear, "_WEIGHTS_AT_ONCE", 32 * 128)
    seen = []
    monkeypatch.setattr(qlinear, "dequantized", lambda *given: seen.append(given[2]) or dequantize.plain(*given))
    inputs = torch.randn(2, 128)
    torch.testing.assert_close(
        PackedLinear(Packed(parts, Integer(3, 32), BitPacking(zero_offset=1)), None)(inputs), inputs @ weight.T
    )
    assert seen == [range(32), range(32, 64), range(64, 75)]
