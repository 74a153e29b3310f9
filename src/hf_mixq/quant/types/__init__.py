"""The quantization types. Each module here lists its own in `TYPES`."""

import importlib.util
import pkgutil

from hf_mixq.quant.scheme import FLOAT, Scheme
from hf_mixq.spec.names import FLOAT_WIDTH, SchemeName, Width, parse_scheme_name

# The kernels list no types, and Numba is loaded only when one of them first runs.
_NAMES = (info.name for info in pkgutil.iter_modules(__path__) if not info.name.endswith("_numba"))
_MODULES = (importlib.import_module(f"{__name__}.{name}") for name in _NAMES)
BY_WIDTH: dict[Width, Scheme] = {scheme.width: scheme for module in _MODULES for scheme in getattr(module, "TYPES", ())}
BY_WIDTH[FLOAT_WIDTH] = FLOAT


def scheme_named(name: SchemeName) -> Scheme:
    return BY_WIDTH[name.width].grouped(name.group_size, name.sym)


def parse_scheme(value: object, where: str, group_size: object = None, sym: object = True) -> Scheme:
    return scheme_named(parse_scheme_name(value, where, group_size, sym))
