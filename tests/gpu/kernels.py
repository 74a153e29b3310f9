"""Each fast path against its plain version. As a script, it runs the Triton kernels in Triton's interpreter."""

import itertools
from unittest.mock import patch

import torch

from hf_mixq.hf.nn import dequantize, grouped
from hf_mixq.hf.nn.grouped import Routes, grouped_linear
from hf_mixq.quant import gptq, steps
from hf_mixq.quant.fused_search import search_kernel
from hf_mixq.quant.hessian import plan_compensation
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.qtensor import Packed
from hf_mixq.quant.types import BY_WIDTH
from hf_mixq.quant.types.affine import Affine
from hf_mixq.quant.types.bitstream import BitPacking
from hf_mixq.quant.types.integer import Integer
from hf_mixq.quant.types.ternary import Ternary
from hf_mixq.utils import cuda_precision

# One for each branch of GPTQ's kernels.
_NAMES = ("ternary", "Q4_K", "IQ4_XS", "FP8", "W8A8", "NVFP4", "IQ1_S", "IQ1_M", "IQ2_S", "IQ3_XXS", "IQ3_S")
SCHEMES = (Integer(4, 32, False), Affine(4, 32), *(BY_WIDTH[name].grouped(32) for name in _NAMES))


SEARCHED = (Integer(4, 128), Affine(3, 64), *(BY_WIDTH[name] for name in ("Q4_K", "Q6_K", "IQ4_XS")))


@cuda_precision("ieee")
def searches_agree(kernel, scheme, device, rows, columns):
    """Both passes, on a batch of two matrices. A near tie may tip either way, and changes the rest of its row."""
    seeded = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randn(2, count, columns, generator=seeded).to(device) for count in (rows, 2 * columns))
    plan = plan_compensation(inputs.mT @ inputs, [scheme])
    results = []
    for way in (kernel, None):
        with patch.object(gptq, "search_kernel", lambda *_, way=way: way):
            results.append(gptq.ColumnRounder(scheme, plan)(weight).dequantize())
    errors = [((result - weight) @ inputs.mT).norm() for result in results]
    return (results[0] == results[1]).all(-1).float().mean() > 0.8 and abs(errors[0] / errors[1] - 1) < 0.005


def every_packing(shape, device):
    weight = torch.randn(shape).to(device)
    for width in (Ternary(), *map(Integer, range(2, 9))):
        yield Packed.of(round_to_nearest(weight, width.grouped(32, sym=False)))
        if isinstance(width, Integer):
            yield Packed.of(round_to_nearest(weight, width.grouped(64)), BitPacking(zero_offset=1))


def unpacking(device, shapes, dtypes, fast):
    for shape, dtype in itertools.product(shapes, dtypes):
        for packed in every_packing(shape, device):
            expected = packed.matrix().dequantize().to(dtype)
            for rows in (range(shape[-2]), range(32, 75)):
                assert fast(packed, dtype, rows).equal(expected[..., rows.start : rows.stop, :]), (packed.scheme, shape)
            assert device.type != "cuda" or dequantize.is_trusted(packed, dtype), "the Triton kernel is not in use"


def grouped_products(device, experts, rows, columns):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        weight, choices = torch.randn(experts, rows, columns).to(dtype), torch.randint(1, experts, (50, 2))
        routes, inputs = Routes.of(choices.to(device), experts), torch.randn(100, columns).to(dtype)
        expected = torch.stack(
            [weight[e].float() @ row.float() for e, row in zip(routes.experts.tolist(), inputs, strict=True)]
        )
        found = grouped_linear(inputs.to(device), weight.to(device), routes.ends).float().cpu()
        assert (found - expected).norm() < 0.01 * expected.norm(), dtype


def compare(device, toy):
    shapes = [(75, 64), (2, 96, 64)] if toy else [(4096, 4096), (1000, 14336), (8, 512, 2048)]
    unpacking(
        device,
        shapes,
        (torch.bfloat16,) if toy else (torch.bfloat16, torch.float16, torch.float32),
        dequantize.dequantized,
    )
    grouped_products(device, *((4, 32, 64) if toy else (64, 512, 2048)))
    if device.type == "cuda":
        for scheme in SCHEMES:
            assert steps.fastest_steps(scheme, device) is not steps.plain_steps, f"{scheme} has no Triton kernel"
        for scheme in SEARCHED:
            kernel = search_kernel(scheme, device)
            assert kernel and searches_agree(kernel, scheme, device, 333, 768), f"the search for {scheme} differs"
        assert grouped.uses_kernel(device, torch.float16), "the grouped product's Triton kernel is not in use"
    return "unpacking and grouped products" + (", with Triton" if device.type == "cuda" else "")


if __name__ == "__main__":
    from hf_mixq.quant.search_triton import search
    from hf_mixq.quant.steps_triton import fused_steps

    host = torch.device("cpu")
    unpacking(host, [(139, 64), (2, 75, 64)], [torch.float32], dequantize._kernel)
    assert [scheme for scheme in SCHEMES if not steps.matches_plain_steps(fused_steps, scheme, host)] == []
    assert all(searches_agree(search, scheme, host, 1, 256) for scheme in (SEARCHED[0], SEARCHED[-1]))
    assert grouped.kernel_matches(host, torch.float16)
    print("The Triton kernels match.")
