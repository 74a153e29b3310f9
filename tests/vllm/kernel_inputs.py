"""The weights that a loaded vLLM model would hand its kernels, as floats. It shares no code with hf-mixq."""

import re

import torch

PARTS = ("qweight", "scales", "qzeros", "g_idx", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape")
PARTS += ("weight_global_scale",)


def unpack(words, bits):
    """The signed codes in each row, which is one little-endian stream of bits."""
    octets = words.contiguous().view(torch.uint8)
    stream = ((octets[..., None] >> torch.arange(8, dtype=torch.uint8)) & 1).flatten(-2)
    whole = stream[..., : stream.shape[-1] // bits * bits].unflatten(-1, (-1, bits))
    return (whole << torch.arange(bits, dtype=torch.uint8)).sum(-1, dtype=torch.int16) - 2 ** (bits - 1)


def dequantize(words, scales, zeros, bits, group_size):
    """All have a row for each output. Like a kernel, it starts a group at every `group_size` of this rank's inputs."""
    codes = unpack(words, bits)
    groups = torch.arange(codes.shape[-1]) // group_size
    if zeros is not None:
        codes = codes - unpack(zeros.mT, bits).mT[..., : codes.shape[-2], groups]
    # A kernel would read past the end of too few scales.
    return codes * torch.nn.functional.pad(scales.float(), (0, len(groups)), value=torch.nan)[..., groups]


def _spread(scales, shape):
    """Each scale over its block of a matrix."""
    rows, columns = (-(-size // count) for size, count in zip(shape[-2:], scales.shape[-2:], strict=True))
    rows, columns = (128, 128) if rows > 1 else (rows, columns)
    return scales.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : shape[-2], :]


def _tensor_core_matrix(own, stem):
    scales = own[f"{stem}weight_scale"]
    if f"{stem}weight_packed" not in own:
        return own[f"{stem}weight"].float() * _spread(scales, own[f"{stem}weight"].shape)
    pairs, sizes = own[f"{stem}weight_packed"].long(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([sizes, -sizes])[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]
    if scales.dtype == torch.uint8:
        return values * _spread((scales.float() - 127).exp2(), values.shape)
    divisors = own[f"{stem}weight_global_scale"].view(*values.shape[:-2], -1)
    return values * _spread(scales, values.shape) / divisors.amax(-1)[..., None, None]  # vLLM takes the largest


def method_of(module):
    """The object that knows the layer's scheme and kernel. vLLM wraps it differently for each format."""
    method = module.quant_method
    return getattr(getattr(method, "scheme", None), "linear_method", None) or getattr(module, "scheme", None) or method


def scheme_of(method):
    if schema := getattr(method, "weight_schema", None):
        return schema.bits, schema.group_size
    if hasattr(method, "num_bits"):
        return method.num_bits, method.group_size
    return method.quant_config.weight_bits, method.quant_config.group_size


def kernel_of(method):
    kernel = getattr(method, "experts_cls", None) or type(getattr(method, "kernel", method))
    return next(
        (name for name in ("Marlin", "Machete", "Humming", "Triton") if name in kernel.__name__), kernel.__name__
    )


def _matrix(module, stem):
    method, own = method_of(module), dict(module.named_parameters(recurse=False))
    codes = own.get(f"{stem}weight_packed", own.get(f"{stem}weight"))
    if codes is not None and codes.itemsize == 1 and not re.search("WNA16|wNa16", type(method).__name__):
        return _tensor_core_matrix(own, stem).half()
    if f"{stem}qweight" in own:  # these kernels take the zero point from the width
        words, scales, zeros = own[f"{stem}qweight"], own[f"{stem}scales"], None
        inputs_first = words.dtype != torch.uint8
    else:
        words, scales = own[f"{stem}weight_packed"], own[f"{stem}weight_scale"]
        zeros = None if getattr(method, "symmetric", True) else own[f"{stem}weight_zero_point"]
        inputs_first = getattr(words, "is_transposed", False)
    if inputs_first:
        words, scales, zeros = words.mT, scales.mT, None if zeros is None else zeros.mT
    return dequantize(words, scales, zeros, *scheme_of(method)).to(scales.dtype)


def read(model):
    """Every parameter by its name in a float model, the kernel of each packed one, and the scales of activations."""
    weights, kernels, scales = {}, {}, {}
    for path, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        stems = [stem for stem in ("", "w13_", "w2_") if {f"{stem}qweight", f"{stem}weight_scale"} & own.keys()]
        for name in [name for name in own if name.endswith(("input_global_scale", "k_scale", "v_scale"))]:
            scales[f"{path}.{name}"] = own.pop(name).data
        parts = {stem + part for stem in stems for part in PARTS}
        weights |= {f"{path}.{name}": one.data for name, one in own.items() if name not in parts}
        for stem in stems:
            weights[f"{path}.{stem}weight"] = _matrix(module, stem)
            kernels[f"{path}.{stem}weight"] = kernel_of(method_of(module))
    return weights, kernels, scales
