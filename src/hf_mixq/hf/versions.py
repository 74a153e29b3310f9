"""All that hf-mixq does only for older versions of the libraries that it supports. `make test-versions` runs it."""

from importlib.metadata import version

import torch
from packaging.version import Version
from torch import nn
from transformers import PreTrainedConfig
from transformers.quantizers import HfQuantizer

from hf_mixq.hf.internals import fp32_modules
from hf_mixq.quant import Scheme
from hf_mixq.spec import MixqError


def is_before(package: str, release: str) -> bool:
    return Version(version(package)) < Version(release)


class Quantizer(HfQuantizer):
    """A quantizer whose `update_attn_implementation` is called by every version of Transformers."""

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        return config

    def update_tp_plan(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Transformers 5.17 calls this hook instead, at the same moment."""
        return self.update_attn_implementation(config)


class EmptyWeights:
    """The shapes and types of a model's weights before loading.

    When there is a quantizer, Transformers 5.17 neither checks a stored tensor's shape nor casts one that it renames.
    """

    def __init__(self, empty: nn.Module) -> None:
        tensors = _tensors(empty) if is_before("transformers", "5.27") else {}
        self._dtypes = {name: tensor.dtype for name, tensor in tensors.items() if tensor.is_floating_point()}
        self._shapes = {name: tensor.shape for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}

    def require_shapes(self, model: nn.Module, source: str) -> None:
        if any(weight.shape != self._shapes.get(name, weight.shape) for name, weight in model.named_parameters()):
            raise MixqError(f"The weights of {source} don't have the shapes that its config.json gives.")

    def cast(self, model: nn.Module) -> None:
        kept_modules = fp32_modules(model)
        for name, tensor in _tensors(model).items():
            is_kept = tensor.dtype == torch.float32 and any(part in name for part in kept_modules)
            if name in self._dtypes and tensor.is_floating_point() and not is_kept:
                tensor.data = tensor.data.to(self._dtypes[name])


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def stock_objection(scheme: Scheme) -> str | None:
    """Says why Transformers can't load `scheme` with the installed compressed-tensors package, if it can't.

    vLLM and SGLang pin such versions. They have loaders of their own.
    """
    package = "compressed-tensors"
    installed = f"With {package} {version(package)}, Transformers"
    if not scheme.sym and is_before(package, "0.21"):
        return f"{installed} loads no asymmetric layers; that takes 0.21"
    if scheme.width == "FP8_BLOCK" and is_before(package, "0.20"):
        return f"{installed} misreads FP8_BLOCK; that takes 0.20"
    return None
