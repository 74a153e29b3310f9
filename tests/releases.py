"""Turns a tiny float model into a release in 4 bits, in each tool's layout."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LAYERS = r"layers\.\d+\..*(proj\w*|w[123]|dense\w*|query_key_value|linear)\.weight"
GROUP = 64


def _groups(weights, **more):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}, **more}


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
SETTINGS = {
    "int4": _groups(INT4 | {"symmetric": True}, format="pack-quantized"),
    "int4-asym": _groups(INT4 | {"symmetric": False}, format="pack-quantized"),
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "gptq-reordered": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "nvfp4": _groups({"type": "float", "num_bits": 4, "group_size": 16}, format="nvfp4-pack-quantized"),
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4"},
}


def _words(codes, order=range(8)):
    """Eight codes along the last axis in one int32, the first of `order` lowest."""
    eights = codes.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def _integers(weight, kind):
    rows, columns = weight.shape
    groups = torch.arange(columns) // GROUP
    if kind == "gptq-reordered":
        groups = groups[torch.randperm(columns)]
    scales = (weight.abs().max() / 7 * (0.8 + 0.4 * torch.rand(rows, columns // GROUP))).bfloat16()
    zeros = torch.randint(6, 10, scales.shape) if kind in ("int4-asym", "awq") else torch.full(scales.shape, 8)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15).long()
    if kind.startswith("int4"):
        parts = {"weight_packed": pack_to_int32((codes - 8).to(torch.int8), 4), "weight_scale": scales}
        parts["weight_shape"] = torch.tensor(weight.shape)
        if kind == "int4-asym":
            parts["weight_zero_point"] = pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0)
    elif kind == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T.half()}
    else:
        parts = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T.half()}
        parts["g_idx"] = groups.int()
    return parts, (codes - zeros[:, groups]) * scales[:, groups].float()


def _nearest_fp4(values):
    return (values[..., None] - FP4).abs().argmin(-1).to(torch.uint8)


def _nvfp4(weight, kind, factor):
    groups = weight.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(-1) / 6 * factor).clamp(2**-6, 448).to(torch.float8_e4m3fn)
    codes = _nearest_fp4(groups * factor / scales.float()[..., None])
    values = (FP4[codes.long()] * scales.float()[..., None] / factor).flatten(1)
    pairs = codes.flatten(1)[:, ::2] | codes.flatten(1)[:, 1::2] << 4
    if kind == "modelopt":
        ones = {"weight_scale_2": torch.tensor(1 / factor), "input_scale": torch.tensor(1.0)}
        return {"weight": pairs, "weight_scale": scales, **ones}, values
    ones = {"weight_global_scale": torch.tensor([factor]), "input_global_scale": torch.ones(1)}
    return {"weight_packed": pairs, "weight_scale": scales, **ones}, values


def _mxfp4(key, weight):
    groups = weight.mT.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil()
    codes = _nearest_fp4(groups / exponents.exp2()[..., None])
    parts = {f"{key}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{key}_scales": (exponents + 127).byte()}
    return parts, (FP4[codes.long()] * exponents.exp2()[..., None]).flatten(-2).mT


def release(source, root, kind, layers=LAYERS, shares_scales=True):
    """Returns the folders of the release, and of a float model with its values in fp32."""
    torch.manual_seed(0)
    coded, plain = {}, {}
    for key, tensor in load_file(source / "model.safetensors").items():
        parts, values = {key: tensor}, tensor.float()
        if kind == "mxfp4":
            if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
                parts, values = _mxfp4(key, values)
        elif re.search(layers, key) and tensor.ndim == 2 and tensor.shape[1] % GROUP == tensor.shape[0] % 8 == 0:
            is_own = "down" in key or not shares_scales
            factor = 300.0 + (len(coded) % 97 if is_own else 0)
            own, values = _nvfp4(values, kind, factor) if kind in ("nvfp4", "modelopt") else _integers(values, kind)
            parts = {key.removesuffix("weight") + part: value for part, value in own.items()}
        coded |= parts
        plain[key] = values
    config = json.loads((source / "config.json").read_text())
    configs = {"coded": config | {"quantization_config": SETTINGS[kind]}, "plain": config | {"dtype": "float32"}}
    folders = []
    for name, tensors in {"coded": coded, "plain": plain}.items():
        folder = shutil.copytree(source, root / name / source.name)
        save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(configs[name]))
        folders.append(folder)
    return folders
