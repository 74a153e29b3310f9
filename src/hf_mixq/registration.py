"""Tells Transformers of our quantization methods, without importing Transformers or the code of those methods."""

import pkgutil
from dataclasses import dataclass
from typing import Any

import wrapt

from hf_mixq.spec import OWN

QUANT_METHOD = "mixq"
# For each `quant_method`, the import paths of its config class and of its quantizer class.
_METHODS = {
    QUANT_METHOD: ("hf_mixq.api.config:MixedQuantConfig", "hf_mixq.api.config:MixedQuantizer"),
    OWN: ("hf_mixq.api.load:PackedConfig", "hf_mixq.api.load:PackedLoader"),
}


@dataclass(frozen=True)
class _LazyClass:
    """Stands for a class in Transformers' tables, and imports it when a model needs it.

    The tables are filled while Transformers is half imported, perhaps by one of our own modules. Importing the
    classes at that moment would be circular.
    """

    path: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.path)(*args, **kwargs)

    def from_dict(self, fields: dict[str, Any]) -> Any:
        return pkgutil.resolve_name(self.path).from_dict(fields)


def register_with_transformers() -> None:
    """Registers our methods as soon as Transformers imports its quantizers, or at once if it already has."""
    wrapt.register_post_import_hook(_fill_tables, "transformers.quantizers.auto")


def _fill_tables(quantizers: Any) -> None:
    for method, (config, quantizer) in _METHODS.items():
        quantizers.AUTO_QUANTIZATION_CONFIG_MAPPING[method] = _LazyClass(config)
        quantizers.AUTO_QUANTIZER_MAPPING[method] = _LazyClass(quantizer)
