"""Sends a CPU vLLM down its CUDA path, with dequantize-and-multiply in place of the GPU kernels.

vLLM still reads the config, picks each layer's method, shapes the parameters and loads the tensors into them. What is
replaced is choosing a kernel, repacking for it and running it. The unpacking here shares no code with hf-mixq.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.quantization import auto_gptq, humming, moe_wna16
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_embedding import (
    CompressedTensorsEmbeddingWNA16Int,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as moe_compressed,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16 as wna16
from vllm.model_executor.layers.quantization.inc.schemes import inc_wna16_scheme
from vllm.model_executor.layers.quantization.utils import marlin_utils

AMPERE = SimpleNamespace(
    is_cuda=lambda: True,
    is_cpu=lambda: False,
    is_rocm=lambda: False,
    is_xpu=lambda: False,
    get_device_capability=lambda: SimpleNamespace(to_int=lambda: 80),
)


def dequantize(words, scales, bits, group_size):
    """[inputs, outputs] weights. Like the real symmetric kernels, it takes the zero point from the width."""
    stream = (words[:, None] >> torch.arange(8 * words.element_size())[:, None]) & 1
    codes = (stream.reshape(-1, bits, words.shape[1]) << torch.arange(bits)[:, None]).sum(1)
    return (codes - 2 ** (bits - 1)) * scales.float().repeat_interleave(group_size, 0)


def replace_linear(method, kernel, scheme_of, used):
    def prepare(self, layer):
        bits, group_size = scheme_of(self)
        used.add(f"{kernel} {bits}:{group_size}")
        self.dense = dequantize(layer.qweight.data, layer.scales.data, bits, group_size)

    def multiply(self, layer, x, bias=None):
        return (x.float() @ self.dense + (0 if bias is None else bias)).to(x.dtype)

    method.process_weights_after_loading, method.apply = prepare, multiply


def replace_experts(method, kernel, scheme_of, used, outputs_first=False):
    def prepare(self, layer):
        bits, group_size = scheme_of(self)
        used.add(f"{kernel} experts {bits}:{group_size}")
        parts = (layer.w13_qweight, layer.w13_scales, layer.w2_qweight, layer.w2_scales)
        self.dense = [
            (dequantize(*expert[:2], bits, group_size), dequantize(*expert[2:], bits, group_size))
            for expert in zip(*(part.data.mT if outputs_first else part.data for part in parts), strict=True)
        ]

    def multiply(self, layer, x, topk_weights, topk_ids, **_):
        total = torch.zeros(x.shape)
        for index, (gate_up, down) in enumerate(self.dense):
            gate, up = (x.float() @ gate_up).chunk(2, -1)
            total += (topk_weights * (topk_ids == index)).sum(-1, keepdim=True) * (F.silu(gate) * up @ down)
        return total.to(x.dtype)

    method.process_weights_after_loading, method.apply = prepare, multiply
    method.is_monolithic = False
    method.get_fused_moe_quant_config = lambda self, layer: None


def dequantize_compressed(layer, prefix, bits, group_size, expert=...):
    words, scales, zeros = (
        getattr(layer, f"{prefix}weight_{part}", None) for part in ("packed", "scale", "zero_point")
    )
    weights = dequantize(words.data[expert].T, scales.data[expert].T, bits, group_size)
    if zeros is None:
        return weights
    shifts = dequantize(zeros.data[expert], torch.ones(1, 1), bits, 1).T * scales.data[expert].T.float()
    return weights - shifts.repeat_interleave(group_size, 0)


def replace_compressed(used):
    def kind(what, method):
        used.add(f"{what} {method.num_bits}:{method.group_size}{'' if getattr(method, 'symmetric', True) else ':asym'}")
        return method.num_bits, method.group_size

    def prepare(self, layer):
        layer.dense = dequantize_compressed(layer, "", *kind("compressed", self))

    def multiply(self, layer, x, bias=None):
        return (x.float() @ layer.dense + (0 if bias is None else bias)).to(x.dtype)

    def prepare_experts(self, layer):
        scheme, experts = kind("compressed experts", self), range(len(layer.w2_weight_packed))
        self.dense = [[dequantize_compressed(layer, name, *scheme, one) for name in ("w13_", "w2_")] for one in experts]

    linear, experts = wna16.CompressedTensorsWNA16, moe_compressed.CompressedTensorsWNA16MoEMethod
    wna16.choose_mp_linear_kernel = lambda config: NoKernel
    moe_compressed.select_wna16_moe_backend = lambda **_: (None, NoKernel)
    linear.process_weights_after_loading, linear.apply_weights = prepare, multiply
    replace_experts(experts, None, None, used)
    experts.process_weights_after_loading = prepare_experts
    CompressedTensorsEmbeddingWNA16Int.process_weights_after_loading = prepare
    CompressedTensorsEmbeddingWNA16Int.embedding = lambda self, layer, ids: layer.dense.T[ids].half()


class NoKernel:
    def __init__(self, *args, **kwargs):
        pass


def install():
    """Returns a set that collects the kernel and scheme that vLLM chooses for each packed layer."""
    inc_wna16_scheme.current_platform = marlin_utils.current_platform = AMPERE
    auto_gptq.choose_mp_linear_kernel = lambda config: NoKernel
    auto_gptq.select_wna16_moe_backend = moe_wna16.select_wna16_moe_backend = lambda *_, **__: (None, NoKernel)
    humming.select_humming_moe_experts = lambda **_: NoKernel
    humming.check_and_fallback_input_schema = lambda input_schema, **_: input_schema  # it asks the GPU what it can do

    def of_gptq(method):
        return method.quant_config.weight_bits, method.quant_config.group_size

    def of_humming(method):
        return method.weight_schema.bits, method.weight_schema.group_size

    used = set()
    replace_linear(auto_gptq.AutoGPTQLinearMethod, "Marlin", of_gptq, used)
    replace_linear(humming.HummingLinearMethod, "Humming", of_humming, used)
    replace_experts(auto_gptq.AutoGPTQMoEMethod, "Marlin", of_gptq, used)
    replace_experts(humming.HummingMoEMethod, "Humming", of_humming, used)
    replace_experts(moe_wna16.MoeWNA16Method, "Triton", of_gptq, used, outputs_first=True)
    replace_compressed(used)
    return used
