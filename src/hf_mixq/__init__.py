"""Mixed-precision quantization for Transformers. Importing the package registers its quantizers."""

from hf_mixq import quantizer as _quantizer  # noqa: F401
from hf_mixq.callback import SensitivityCallback
from hf_mixq.checkpoint.load import load
from hf_mixq.checkpoint.save import push_to_hub
from hf_mixq.config import MixedQuantConfig
from hf_mixq.errors import MixqError
from hf_mixq.pipeline.plan import plan
from hf_mixq.pipeline.quantize import quantize
from hf_mixq.version import __version__

__all__ = [
    "MixedQuantConfig",
    "MixqError",
    "SensitivityCallback",
    "__version__",
    "load",
    "plan",
    "push_to_hub",
    "quantize",
]
