"""Our GGUF types against gguf's own reader of them."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_mixq.formats.gguf.files  # noqa: F401 (it adds Q2_0 to the gguf package)
from hf_mixq.quant.gptq import ColumnRounder
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.qtensor import Packed
from hf_mixq.quant.types import codebook
from hf_mixq.quant.types.codebook import GGML_TYPES

each_type = pytest.mark.parametrize("scheme", GGML_TYPES.values(), ids=str)


def as_gguf_reads(blocks, scheme):
    if scheme.name == "Q2_0":  # gguf 0.19 lacks it. tests/formats/gguf/test_newest.py has llama.cpp read it
        blocks = blocks.unflatten(-1, (-1, 18))
        codes = (blocks[..., 2:, None] >> torch.arange(0, 8, 2)) & 3
        return ((codes.flatten(-2) - 1) * blocks[..., :2].contiguous().view(torch.float16).float()).flatten(-2)
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[scheme.name]))


@each_type
@settings(max_examples=15)
@given(seed=st.integers(0, 2**31), lead=st.sampled_from([(1,), (5,), (2, 3)]), count=st.integers(1, 3))
def test_any_bytes_unpack_to_ggufs_values_and_pack_to_themselves(scheme, seed, lead, count):
    generator, packing = torch.Generator().manual_seed(seed), scheme.packing
    blocks = torch.randint(256, (*lead, count * scheme.block_bytes), dtype=torch.uint8, generator=generator)
    matrix = packing.unpack({"blocks": blocks}, scheme)
    torch.testing.assert_close(matrix.dequantize(), as_gguf_reads(blocks, scheme), rtol=0, atol=0, equal_nan=True)
    assert packing.pack(matrix)["blocks"].equal(blocks)
    assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[scheme.name]] == (scheme.block, scheme.block_bytes)


@each_type
@settings(max_examples=15)
@given(seed=st.integers(0, 2**31), size=st.sampled_from([1e-7, 1e-3, 0.05, 300]), searched=st.booleans())
def test_the_file_holds_the_very_values_that_rounding_chose(scheme, seed, size, searched):
    torch.manual_seed(seed)
    weight = size * torch.randn(2, 6, 512)
    weight[:, 0], weight[:, 1], weight[:, 2, :40] = 0, size, 0
    weight[:, 3].abs_().add_(size)
    importance = torch.rand(2, 512) ** 4
    matrix = round_to_nearest(weight, scheme, importance if searched else None)
    values = as_gguf_reads(Packed.of(matrix).codes, scheme)
    assert values.equal(matrix.dequantize())
    assert not values[:, 0].any()
    if size >= 1e-3:
        counted = importance.sqrt()[:, None] if searched and scheme.vector > 1 else 1  # an entry gives some weights up
        assert (
            ((values - weight) * counted).norm(dim=-1) <= 2.5 * 2.0**-scheme.bits * (weight * counted).norm(dim=-1)
        ).all()


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_search_does_no_worse_than_ggufs_own_rounding(name):
    torch.manual_seed(0)
    weight, kind = torch.randn(64, 256), gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = round_to_nearest(weight, GGML_TYPES[name], torch.ones(256)).dequantize()
    assert (ours - weight).norm() <= (theirs - weight).norm()


@each_type
def test_error_compensation_lowers_the_output_error_on_the_same_grid(scheme):
    torch.manual_seed(0)
    weight, inputs = torch.randn(32, 256), torch.randn(1024, 64) @ torch.randn(64, 256) + torch.randn(1024, 256)
    hessian = inputs.T @ inputs
    nearest = round_to_nearest(weight, scheme, hessian.diag()).dequantize()
    rounded = ColumnRounder(scheme, plan_compensation(hessian, [scheme]))(weight)
    compensated = as_gguf_reads(Packed.of(rounded).codes, scheme)
    assert ((compensated - weight) @ inputs.T).norm() < 0.8 * ((nearest - weight) @ inputs.T).norm()


@pytest.mark.parametrize("scheme", codebook.TYPES, ids=str)
def test_a_batch_of_experts_rounds_as_each_would_alone_and_outputs_hardly_shrink(scheme):
    torch.manual_seed(0)
    weight, inputs = (
        torch.randn(2, 16, 256),
        torch.randn(2, 1024, 64) @ torch.randn(64, 256) + torch.randn(2, 1024, 256),
    )
    hessians = inputs.mT @ inputs
    together = ColumnRounder(scheme, plan_compensation(hessians, [scheme]))(weight).dequantize()
    alone = ColumnRounder(scheme, plan_compensation(hessians[1], [scheme]))(weight[1]).dequantize()
    errors = [float(((one - weight[1]) @ inputs[1].T).norm()) for one in (together[1], alone)]
    assert errors[0] == pytest.approx(errors[1], rel=0.05)
    exact, found = inputs @ weight.mT, inputs @ together.mT
    assert 0.9 < (found * exact).sum() / exact.square().sum() < 1.03


def test_a_codebook_beats_the_scalar_type_of_its_size():
    torch.manual_seed(0)
    weight = torch.randn(64, 256)
    for pair in (("IQ3_S", "Q3_K"), ("IQ2_S", "Q2_K")):
        ours, scalar = (round_to_nearest(weight, GGML_TYPES[name], torch.ones(256)).dequantize() for name in pair)
        assert (ours - weight).norm() < (scalar - weight).norm()
