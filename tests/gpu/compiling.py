"""Run as a script: compiles the Triton kernels for GPUs that need not be there. The interpreter accepts more."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_mixq.hf.nn import dequantize_triton, grouped_triton
from hf_mixq.quant import search_triton, steps, steps_triton
from hf_mixq.quant.fused_search import FusedGrids
from hf_mixq.quant.hessian import plan_compensation
from tests.gpu.kernels import SCHEMES, SEARCHED, every_packing

TARGETS = [GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)]


def compile_only(kernel, compiled):
    run = kernel.run
    kernel.run = lambda *given, **options: compiled.append(run(*given, **options | {"warmup": True}))


if __name__ == "__main__":
    compiled, block = [], torch.ones(128, 128)
    compile_only(steps_triton._scalar_steps, compiled)
    compile_only(steps_triton._vector_steps, compiled)
    compile_only(search_triton._search, compiled)
    compile_only(dequantize_triton._dequantize, compiled)
    compile_only(grouped_triton._product, compiled)
    for number, target in enumerate(TARGETS):
        answers = {"get_current_target": target, "get_current_device": number, "get_current_stream": 0}
        triton.runtime.driver.set_active(SimpleNamespace(**{k: lambda *_, v=v: v for k, v in answers.items()}))
        for scheme in SCHEMES:
            steps_triton.fused_steps(steps.sample_block(scheme, torch.device("cpu")))
        for scheme in SEARCHED:
            plan = plan_compensation(torch.eye(256), [scheme])
            FusedGrids(search_triton.search, torch.ones(8, 256), scheme, plan, None).round(block[:, :8], slice(0, 128))
        grouped_triton.product(block.bfloat16(), block.bfloat16()[None].mT, torch.tensor([128], dtype=torch.int32))
        for packed in every_packing((128, 64), "cpu"):
            if packed.scheme.width in (3, 4, "ternary"):  # one for each branch
                dequantize_triton.dequantize(packed, torch.bfloat16, range(128))
    print(f"{sum(bool(one.kernel) for one in compiled)} kernels compiled.")
