"""`MixedQuantConfig`: every option, checked as soon as it is given."""

import copy
import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_mixq.allocation.floors import soft_floors
from hf_mixq.allocation.units import Rules
from hf_mixq.core.scheme import Scheme, parse_bits, parse_scheme, whole_number
from hf_mixq.data.load import describe, require_dataset
from hf_mixq.errors import MixqError, listing, suggest
from hf_mixq.formats.runtimes import GROUP_SIZES, get_runtime
from hf_mixq.utils.sizes import parse_size

QUANT_METHOD = "mixq"
DEFAULT_BPW = 4.5
ROUNDINGS = ("feedback", "imatrix", "rtn", "autoround")
SENSITIVITIES = ("fisher", "kl")
BUDGETS = ("target_bpw", "target_size", "max_kl", "plan")
_MOST_SEED = 2**32 - 1  # NumPy takes no more
StrPath = str | os.PathLike[str]


@register_quantization_config(QUANT_METHOD)
class MixedQuantConfig(QuantizationConfigMixin):
    """Pass it to `from_pretrained` as `quantization_config`. docs/reference.md describes each option."""

    # How the planner and the command line tell the quantizer, which they reach only through `from_pretrained`.
    _measures_only = False
    _keeps_resume_state = False

    def __init__(
        self,
        target_bpw: float | None = None,
        *,
        target_size: int | str | None = None,
        max_kl: float | None = None,
        plan: StrPath | None = None,
        runtime: str = "vllm",
        tensor_parallel: int = 1,
        bits: Iterable[int | str] | int | str | None = None,
        group_sizes: Iterable[int] | int | None = None,
        overrides: Mapping[str, Any] | None = None,
        modules_to_not_convert: Iterable[str] | str | None = None,
        floors: Mapping[str, int] | str | None = None,
        dataset: Any = None,
        text_column: str | None = None,
        num_samples: int = 128,
        written_samples: int = 0,
        max_samples: int | None = None,
        gradient_samples: int | None = None,
        seq_len: int = 512,
        batch_size: int | None = None,
        seed: int = 0,
        evaluate: bool = True,
        eval_dataset: Any = None,
        eval_text_column: str | None = None,
        eval_samples: int | None = None,
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        sensitivity: StrPath = "fisher",
        rounding: str = "feedback",
        imatrix: StrPath | None = None,
        cache_dir: StrPath | None = None,
        **unknown: Any,
    ) -> None:
        if unknown.pop("quant_method", QUANT_METHOD) != QUANT_METHOD or unknown:
            name = next(iter(unknown), "quant_method")
            raise MixqError(f"MixedQuantConfig has no option {name!r}.{suggest(name, defaults())}")
        self.quant_method: Any = QUANT_METHOD
        no_budget = all(value is None for value in (target_bpw, target_size, max_kl, plan))
        self.target_bpw = DEFAULT_BPW if no_budget else _positive(target_bpw, "target_bpw")
        self.target_size = None if target_size is None else parse_size(target_size, "target_size")
        self.max_kl = _positive(max_kl, "max_kl")
        self.plan = _path(plan, "plan")
        self.runtime, self.tensor_parallel = runtime, tensor_parallel
        self.bits, self.group_sizes = _list(bits), _list(group_sizes)
        self.overrides, self.floors = overrides, floors
        self.modules_to_not_convert = _list(modules_to_not_convert)
        self.dataset, self.text_column = dataset, text_column
        self.num_samples, self.max_samples, self.seq_len = num_samples, max_samples, seq_len
        self.written_samples = written_samples
        self.gradient_samples, self.batch_size, self.seed = gradient_samples, batch_size, seed
        self.evaluate, self.eval_dataset = evaluate, eval_dataset
        self.eval_text_column, self.eval_samples = eval_text_column, eval_samples
        self.tokenizer, self.trust_remote_code = tokenizer, trust_remote_code
        if isinstance(tokenizer, str | os.PathLike):
            self.tokenizer = _path(tokenizer, "tokenizer")
        self.sensitivity, self.rounding = _path(sensitivity, "sensitivity") or "fisher", rounding
        self.imatrix, self.cache_dir = _path(imatrix, "imatrix"), _path(cache_dir, "cache_dir")
        validate(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MixedQuantConfig":
        # from_pretrained deep-copies its config, which a generator doesn't survive and a dataset shouldn't pay for.
        return copy.copy(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MixedQuantConfig) and self.to_dict() == other.to_dict()

    __hash__ = None  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {str(key): plain(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [plain(item) for item in value]
            if isinstance(value, os.PathLike):
                return os.fspath(value)
            return value if isinstance(value, str | int | float | None) else describe(value)

        return {name: plain(getattr(self, name)) for name in ("quant_method", *defaults())}

    def __repr__(self) -> str:
        """Transformers logs this, so it holds none of a dataset's text."""
        given = {name: value for name, value in self.to_dict().items() if value != defaults().get(name, value)}
        given |= {name: describe(getattr(self, name)) for name in ("dataset", "eval_dataset") if name in given}
        return f"MixedQuantConfig({', '.join(f'{name}={value!r}' for name, value in given.items())})"


def defaults() -> dict[str, Any]:
    parameters = list(inspect.signature(MixedQuantConfig.__init__).parameters.values())[1:-1]
    return {parameter.name: parameter.default for parameter in parameters}


def _positive(value: Any, option: str) -> float | None:
    if value is not None and (
        isinstance(value, bool | str) or not hasattr(value, "__float__") or not 0 < value < sys.float_info.max
    ):
        raise MixqError(f"{option}={value!r} must be a positive number.")
    return None if value is None else float(value)


def _path(value: object, option: str) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise MixqError(f"{option} must be a path, not a {type(value).__name__}.")
    if value == "":  # as an unset shell variable gives
        raise MixqError(f"{option} is empty. Give a path, or leave it out.")
    return None if value is None else os.path.expanduser(os.fspath(value))


def _list(value: Any) -> list[Any] | None:
    if value is None:
        return None
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def validate(config: MixedQuantConfig) -> None:
    if len(given := [name for name in BUDGETS if getattr(config, name) is not None]) > 1:
        raise MixqError(f"{' and '.join(given)} are both set. Give only one of {', '.join(BUDGETS)}.")
    least = {
        "num_samples": 1,
        "written_samples": 0,
        "seq_len": 2,
        "seed": 0,
        "tensor_parallel": 1,
        "batch_size": 1,
        "gradient_samples": 1,
        "eval_samples": 1,
    }
    for name, floor in (least | {"max_samples": config.num_samples}).items():
        value = getattr(config, name)
        if (value is not None or defaults()[name] is not None) and (type(value) is not int or value < floor):
            raise MixqError(f"{name}={value!r} must be a whole number, at least {floor}.")
    if config.seed > _MOST_SEED:
        raise MixqError(f"seed={config.seed} must be at most {_MOST_SEED}.")
    kinds = {"evaluate": bool, "trust_remote_code": bool, "text_column": str, "eval_text_column": str}
    for name, kind in kinds.items():
        if not isinstance(value := getattr(config, name), kind) and value is not defaults()[name]:
            raise MixqError(f"{name}={value!r} must be a {kind.__name__}.")
    if config.rounding not in ROUNDINGS:
        near = suggest(str(config.rounding), ROUNDINGS)
        raise MixqError(f"rounding={config.rounding!r} is not one of {', '.join(ROUNDINGS)}.{near}")
    if config.sensitivity not in SENSITIVITIES and not os.path.isfile(config.sensitivity):
        near = suggest(config.sensitivity, SENSITIVITIES)
        raise MixqError(f'sensitivity={config.sensitivity!r} is not "fisher", "kl" or a file.{near}')
    if config.plan and (config.bits or config.group_sizes):
        raise MixqError("A plan fixes every scheme, so bits and group_sizes have no effect. Edit it, or use overrides.")
    if config.imatrix and config.rounding != "imatrix":
        raise MixqError('An imatrix file is only used by rounding="imatrix". Set that, or leave imatrix out.')
    if not config.evaluate and (config.max_kl or config.eval_dataset is not None):
        raise MixqError("evaluate=False rules out max_kl and eval_dataset. Leave one of them out.")
    for name, column in (("dataset", "text_column"), ("eval_dataset", "eval_text_column")):
        if getattr(config, name) is not None:
            require_dataset(getattr(config, name), name)
        elif getattr(config, column) is not None:
            raise MixqError(f"{column} names a column of {name}, which is not set. Give both, or neither.")
    if config.written_samples and config.dataset is None:
        raise MixqError("written_samples adds to a dataset. Without one, all text is written: raise num_samples.")
    if not isinstance(config.tokenizer, str | os.PathLike | None) and not hasattr(config.tokenizer, "save_pretrained"):
        raise MixqError(f"tokenizer must be a name, a folder or a tokenizer, not a {type(config.tokenizer).__name__}.")
    rules_of(config)


def rules_of(config: MixedQuantConfig) -> Rules:
    runtime = get_runtime(config.runtime)
    bits = None if config.bits is None else tuple(sorted({parse_bits(value, "bits") for value in config.bits}))
    if bits is not None and (not bits or not all(map(runtime.loads, bits))):
        widths = listing((Scheme(width).width for width in sorted(runtime.widths + runtime.rare_widths)), 9)
        raise MixqError(f"bits={config.bits}: {runtime.name} runs {widths}. Choose from those, or change the runtime.")
    groups = (
        GROUP_SIZES if config.group_sizes is None else tuple(whole_number(size) or 0 for size in config.group_sizes)
    )
    if not groups or not set(groups) <= set(GROUP_SIZES):
        raise MixqError(f"group_sizes={config.group_sizes} must be chosen from {listing(GROUP_SIZES)}.")
    overrides = {} if config.overrides is None else config.overrides
    if not isinstance(overrides, Mapping):
        raise MixqError('overrides must map name patterns to schemes, as in {"down_proj": 8}.')
    skip = tuple(config.modules_to_not_convert or ())
    if not all(isinstance(pattern, str) and pattern for pattern in (*overrides, *skip)):
        raise MixqError('Patterns in overrides and modules_to_not_convert must be names, such as "down_proj".')
    pins = {pattern: _pin(pattern, value) for pattern, value in overrides.items()}
    whole_file = bool(config.target_size or config.max_kl)
    groups = tuple(sorted(set(groups)))
    return Rules(runtime, bits, groups, pins, skip, soft_floors(config.floors), config.tensor_parallel, whole_file)


def _pin(pattern: str, value: object) -> Scheme:
    where, keys = f"overrides[{pattern!r}]", ("bits", "group_size", "sym")
    if isinstance(value, dict) and (stray := [key for key in value if key not in keys]):
        raise MixqError(f"{where} has the unknown key {stray[0]!r}.{suggest(str(stray[0]), keys)}")
    scheme = parse_scheme(value, where)
    if scheme.group_size not in (0, *GROUP_SIZES):
        raise MixqError(f"{where}: the group size must be one of {listing(GROUP_SIZES)}.")
    return scheme
