"""Mixed-precision quantization for Transformers.

Importing torch and Transformers takes seconds, so each public name is imported when it is first used. That lets the
command refuse a mistyped option at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hf_mixq.registration import register_with_transformers
from hf_mixq.spec import MixqError, __version__

if TYPE_CHECKING:
    from hf_mixq.api.callback import SensitivityCallback
    from hf_mixq.api.config import MixedQuantConfig
    from hf_mixq.api.load import load
    from hf_mixq.api.plan import plan
    from hf_mixq.api.quantize import quantize
    from hf_mixq.publish.push import push_to_hub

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
_MODULES = {
    "MixedQuantConfig": "hf_mixq.api.config",
    "SensitivityCallback": "hf_mixq.api.callback",
    "load": "hf_mixq.api.load",
    "plan": "hf_mixq.api.plan",
    "push_to_hub": "hf_mixq.publish.push",
    "quantize": "hf_mixq.api.quantize",
}

# Type checkers must not see `__getattr__`, or they would accept any name that the package lacks.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__


register_with_transformers()
