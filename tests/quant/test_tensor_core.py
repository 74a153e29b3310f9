"""FP8, INT8 and FP4 against the compressed-tensors package."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_mixq.formats.compressed_tensors.groups import group_of, scheme_of, stored_parts
from hf_mixq.quant import Packed, QuantizedLayer, round_to_nearest
from hf_mixq.quant.gptq import ColumnRounder, Rows, round_rows
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.minifloat import FP8
from hf_mixq.quant.scaling import column_scales
from hf_mixq.quant.types import BY_WIDTH
from hf_mixq.quant.types.tensor_core import TYPES
from hf_mixq.utils import LazyTensor
from tests.versions import skip_before

each_type = pytest.mark.parametrize("scheme", TYPES, ids=str)
seeds, sizes = st.integers(0, 2**31), st.sampled_from([1e-6, 0.02, 1, 300])
NVFP4 = BY_WIDTH["NVFP4"]


def theirs(scheme):
    return QuantizationScheme(targets=["Linear"], **group_of(scheme))


def as_they_read(matrix):
    packed, group = Packed.of(matrix), theirs(matrix.scheme)
    assert sum(part.nbytes for part in packed.parts.values()) == matrix.scheme.packed_bytes(*matrix.codes.shape)
    assert packed.matrix().dequantize().equal(matrix.dequantize())
    lazy = {name: LazyTensor(tuple(part.shape), part.dtype, part.clone) for name, part in packed.parts.items()}
    stored = {
        name: one.read() for name, one in stored_parts(QuantizedLayer(packed.scheme, packed.packing, lazy)).items()
    }
    return BaseCompressor.get_value_from_registry(group.format).decompress(stored, group)["weight"].float()


def test_fp8_is_torchs():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(FP8.values(torch.arange(256)), values, rtol=0, atol=0, equal_nan=True)
    assert FP8.codes(values[:127]).tolist() == list(range(127))
    between = torch.cat([(values[:126] + values[1:127]) / 2, torch.randn(999) * 30, torch.randn(999) / 99])
    assert FP8.round_(between.clone()).equal(between.to(torch.float8_e4m3fn).float())


@each_type
@settings(max_examples=12)
@given(seed=seeds, size=sizes, rows=st.sampled_from([4, 128, 200]), searched=st.booleans())
def test_the_package_unpacks_the_very_values_that_rounding_chose(scheme, seed, size, rows, searched):
    skip_before("compressed-tensors", "0.20", scheme.width == "FP8_BLOCK")
    torch.manual_seed(seed)
    weight = size * torch.randn(rows, 256) * torch.rand(rows, 1).add(0.1)
    weight[0], weight[1, :40] = 0, 0
    matrix = round_to_nearest(weight, scheme, torch.rand(256) + 0.5 if searched else None)
    assert as_they_read(matrix).equal(matrix.dequantize())
    assert (matrix.dequantize() - weight).norm() < (0.14 if scheme.bits == 4 else 0.03) * weight.norm()
    assert scheme_of("group", theirs(scheme), theirs(scheme).format) == scheme


@pytest.mark.parametrize("scheme", [one for one in TYPES if one.inputs], ids=str)
@settings(max_examples=12)
@given(seed=seeds, size=st.sampled_from([0.02, 1, 300]), room=st.sampled_from([0.3, 1, 4, 9000]))
def test_activations_are_rounded_as_the_package_rounds_them(scheme, seed, size, room):
    torch.manual_seed(seed)
    inputs, arguments = size * torch.randn(2, 9, 256) ** 3, theirs(scheme).input_activations
    inputs[0, 0] = 0
    scale = (2688 / room / inputs.abs().max()).view(1) if scheme.has_input_scale else None
    steps, zeros = compute_dynamic_scales_and_zp(inputs, arguments, None, scale)
    wanted = fake_quantize(inputs, steps, zeros, arguments, global_scale=scale)
    torch.testing.assert_close(scheme.inputs.round(inputs, scale), wanted, rtol=1e-6, atol=1e-20)


def correlated():
    torch.manual_seed(0)
    inputs = torch.randn(2, 2048, 64) @ torch.randn(64, 256) + torch.randn(2, 2048, 256)
    return torch.randn(2, 160, 256) * torch.logspace(-1, 1, 160)[:, None], inputs * (torch.rand(256) + 0.3)


@each_type
def test_compensation_on_both_sides_and_in_batches_lowers_the_error_and_keeps_the_shared_scales(scheme):
    skip_before("compressed-tensors", "0.20", scheme.width == "FP8_BLOCK")
    weight, inputs = correlated()
    hessians, gradients = inputs.mT @ inputs, torch.randn(999, 160)

    def error(values):
        return ((values - weight[1]) @ inputs[1].T).norm()

    rows = Rows(weight[1].clone(), gradients.T @ gradients, scheme.outer_scales(weight[1], None))
    (coupled,) = round_rows([rows], scheme, plan_compensation(hessians[1], [scheme]))
    batched = ColumnRounder(scheme, plan_compensation(hessians, [scheme]))(weight)[1]
    nearest = round_to_nearest(weight[1], scheme, hessians[1].diag()).dequantize()
    for matrix in (coupled, batched):
        assert as_they_read(matrix).equal(matrix.dequantize())
    assert error(batched.dequantize()) < 0.7 * error(nearest)


def test_nvfp4_gains_from_its_search_and_from_fitting_each_group_late(monkeypatch):
    (weight, _), (inputs, _) = correlated()

    def error(matrix):
        return ((matrix.dequantize() - weight) @ inputs.T).square().sum()

    assert error(round_to_nearest(weight, NVFP4, inputs.square().sum(0))) < 0.8 * error(round_to_nearest(weight, NVFP4))
    plan = plan_compensation(inputs.T @ inputs, [NVFP4])
    late = error(ColumnRounder(NVFP4, plan)(weight))
    monkeypatch.setattr(type(NVFP4), "fits_late", False)
    assert late < 0.95 * error(ColumnRounder(NVFP4, plan)(weight))


def test_channel_scales_that_weigh_the_activations_lower_the_error_of_both():
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, 256), torch.randn(999, 256) * torch.randn(256).exp()
    squares = inputs.square().sum(0)

    def error(scales):
        rounded = round_to_nearest(weight * scales, NVFP4, squares / scales**2).dequantize()
        return (NVFP4.inputs.round(inputs / scales) @ rounded.T - inputs @ weight.T).square().sum()

    blind, aware = (column_scales(weight, torch.ones(64), squares, 16, given) for given in (None, (squares, 1.0)))
    assert error(aware) < min(0.9 * error(torch.ones(256)), error(blind))


def test_fp8_gains_from_moving_each_rows_grid_and_stays_exact_in_bf16():
    (weight, _), scheme, importance = correlated()[0], next(one for one in TYPES if one.name == "FP8"), torch.rand(256)
    searched, plain = (round_to_nearest(weight, scheme, one).dequantize() for one in (importance, None))
    assert ((searched - weight).square() @ importance).sum() < 0.9 * ((plain - weight).square() @ importance).sum()
    assert searched.equal(searched.bfloat16().float())
