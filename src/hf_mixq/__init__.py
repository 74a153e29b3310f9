"""Mixed-precision quantization for Transformers. Importing the package registers its quantizers."""

from hf_mixq.api.callback import SensitivityCallback
from hf_mixq.api.config import MixedQuantConfig
from hf_mixq.api.load import load
from hf_mixq.api.plan import plan
from hf_mixq.api.quantize import quantize
from hf_mixq.publish.save import push_to_hub
from hf_mixq_spec import MixqError, __version__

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
