import pytest
import torch

from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.qtensor import Packed
from hf_mixq.quant.types.bitstream import BitPacking, pack_bits, unpack_bits
from hf_mixq.quant.types.integer import Integer
from hf_mixq.quant.types.ternary import Ternary

SCHEMES = [Integer(bits, 32, sym) for bits in range(2, 9) for sym in (True, False)] + [Ternary(64)]


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_form_one_little_endian_bitstream(bits):
    codes = torch.randint(2**bits, (64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    words = pack_bits(codes, bits)
    stream = sum(int(code) << (bits * place) for place, code in enumerate(codes[:, 1]))
    assert words[:, 1].contiguous().numpy().tobytes() == stream.to_bytes(8 * bits, "little")
    assert unpack_bits(words, bits).equal(codes)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_round_trip_sizes_and_row_lookup(scheme):
    matrix = round_to_nearest(torch.randn(75, 128, generator=torch.Generator().manual_seed(0)), scheme)
    packing = BitPacking(zero_offset=1) if isinstance(scheme, Integer) and scheme.sym else scheme.packing
    parts = packing.pack(matrix)
    torch.testing.assert_close(Packed.of(matrix).repacked(packing).parts, parts, rtol=0, atol=0)
    assert {key: (tuple(part.shape), part.dtype) for key, part in parts.items()} == packing.shapes(scheme, 75, 128)
    assert sum(part.nbytes for part in parts.values()) == scheme.packed_bytes(75, 128)
    assert packing.unpack(parts, scheme).dequantize().equal(matrix.dequantize())
    rows = torch.tensor([74, 0, 33, 33])
    assert packing.unpack(parts, scheme, rows).dequantize().equal(matrix.dequantize()[rows])


def test_stored_cost_a_weight():
    assert 8 * Integer(4, 64).packed_bytes(64, 640) / (64 * 640) == 4.3125
    assert 8 * Ternary(128).packed_bytes(64, 640) / (64 * 640) == 1.85


@pytest.mark.parametrize("bits", [2, 3])
def test_widening_loses_nothing(bits):
    matrix = round_to_nearest(torch.linspace(-1, 2, 32 * 64).view(32, 64), Integer(bits, 32))
    assert Integer(4, 32).holding(matrix).dequantize().equal(matrix.dequantize())
    assert (Integer(4, 32).holding(matrix).params[1] == 8).all()
