"""`MixedQuantConfig`, which checks each option as soon as it is given. `hf_mixq_cli.options` declares them."""

import copy
import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_mixq_spec.roles import soft_floors
from hf_mixq.stages.allocation.units import Rules
from hf_mixq_spec.effort import get_effort
from hf_mixq.quant.layer import Layer
from hf_mixq.quant.scheme import Scheme
from hf_mixq.hf.data.load import describe, require_dataset
from hf_mixq_spec.errors import MixqError, listing, suggest, warn
from hf_mixq.formats.common.runtimes import GROUP_SIZES, LLAMA_CPP, MLX, get_runtime, runtime_for, writing
from hf_mixq.quant.types import Ggml, parse_scheme, parse_width, whole_number
from hf_mixq.stages.rounding.rounders import get_rounder
from hf_mixq_spec.sizes import parse_size
from hf_mixq_spec.options import BUDGET, OPTIONS, Options, Unchosen, UnchosenCount

QUANT_METHOD = "mixq"
DEFAULT_BPW = 4.5
SENSITIVITIES = ("fisher", "kl")
BUDGETS = tuple(name for name, option in OPTIONS.items() if option.section == BUDGET)


@register_quantization_config(QUANT_METHOD)
class MixedQuantConfig(Options, QuantizationConfigMixin):
    """The budget, the runtime and the calibration of a run, for `from_pretrained` or `hf_mixq.quantize`.

    Args:
        target_bpw: The most stored bits per weight, over the quantized layers. It is 4.5 unless `target_size`,
            `max_kl` or `plan` is given instead.
        effort: "fast", "default" or "best". An option that is given wins over it.
        runtime: Where the checkpoint must load.
        dataset: Calibration text. By default the model generates its own.
        **others: docs/reference.md describes every option.

    Raises:
        MixqError: An option is unknown, has a wrong value, or conflicts with another.

    Example:
        >>> config = MixedQuantConfig(target_size="4GB", overrides={"down_proj": 6})
        >>> model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-8B", quantization_config=config)
    """

    if not TYPE_CHECKING:  # editors and type checkers then see the fields of `Options`

        @functools.wraps(Options.__init__)
        def __init__(self, *args: Any, quant_method: str = QUANT_METHOD, **options: Any) -> None:
            options |= {} if quant_method == QUANT_METHOD else {"quant_method": quant_method}
            if stray := [name for name in options if name not in OPTIONS]:
                raise MixqError(f"MixedQuantConfig has no option {stray[0]!r}.{suggest(stray[0], OPTIONS)}")
            Options.__init__(self, *args, **options)
            self.quant_method = QUANT_METHOD
            vars(self).update(vars(validated(self)))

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
            if isinstance(value, os.PathLike | Unchosen):
                return str(os.fspath(value))
            if isinstance(value, UnchosenCount):
                return int(value)
            return value if isinstance(value, str | int | float | None) else describe(value)

        return {name: plain(getattr(self, name)) for name in ("quant_method", *OPTIONS)}

    def __repr__(self) -> str:
        """Transformers logs this, so it holds none of a dataset's text."""
        plain = self.to_dict()
        shown = {name: describe(value) if "dataset" in name else plain[name] for name, value in given(self).items()}
        return f"MixedQuantConfig({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def given(config: MixedQuantConfig) -> dict[str, Any]:
    """The options that differ from their defaults."""

    def is_given(name: str, value: Any) -> bool:
        if isinstance(value, Unchosen | UnchosenCount):
            return False
        beats_effort = name in ("rounding", "num_samples", "written_samples") and config.effort != "default"
        return beats_effort or not isinstance(value, str | int | None) or value != OPTIONS[name].default

    return {name: getattr(config, name) for name in OPTIONS if is_given(name, getattr(config, name))}


def validated(config: MixedQuantConfig) -> MixedQuantConfig:
    """A copy with each value in its plain form. Options can be set after a config is made, so each run asks again."""
    if not isinstance(config, MixedQuantConfig):
        raise MixqError(f"config must be a MixedQuantConfig, not a {type(config).__name__}.")
    config = copy.copy(config)
    for name in OPTIONS:
        setattr(config, name, _checked(name, getattr(config, name)))
    if len(budgets := [name for name in BUDGETS if getattr(config, name) is not None]) > 1:
        raise MixqError(f"{' and '.join(budgets)} are both set. Give only one of {', '.join(BUDGETS)}.")
    config.target_bpw = config.target_bpw if budgets else DEFAULT_BPW
    _follow_effort(config)
    _require_agreement(config)
    _require_gguf_agreement(config)
    get_rounder(config.rounding)
    rules_of(config)
    return config


def _follow_effort(config: MixedQuantConfig) -> None:
    """Sets the options that the user left alone."""
    config.effort = config.effort.strip().lower()
    effort = get_effort(config.effort)
    if isinstance(config.rounding, Unchosen):
        config.rounding = Unchosen(effort.rounding)
    if isinstance(config.num_samples, UnchosenCount):
        count = effort.samples * (1 + effort.written_share * (config.dataset is None))
        config.num_samples = UnchosenCount(min(count, max(config.max_samples or count, effort.samples)))
    if isinstance(config.written_samples, UnchosenCount):
        config.written_samples = UnchosenCount(effort.written_share * config.num_samples * (config.dataset is not None))


def with_runtime(config: MixedQuantConfig, layers: Sequence[Layer], quietly: bool = False) -> MixedQuantConfig:
    """If the user chose no runtime, and the default one can't load this architecture, a copy with one that can."""
    special_cases = sorted({layer.special_case for layer in layers if layer.special_case})
    if not (special_cases and isinstance(config.runtime, Unchosen)):
        return config
    config, default = copy.copy(config), config.runtime
    config.runtime = runtime_for(special_cases).name
    if not quietly:
        warn(f'{default} loads no packed {special_cases[0]}, so this checkpoint is made for runtime="{config.runtime}".')
    return config


def _checked(name: str, value: Any) -> Any:
    option = OPTIONS[name]
    if value is None and (option.default is None or option.kind == "path"):
        return option.default
    match option.kind:
        case "number":
            if isinstance(value, bool | str) or not hasattr(value, "__float__") or not 0 < value < sys.float_info.max:
                raise MixqError(f"{name}={value!r} must be a positive number.")
            return float(value)
        case "size":
            return parse_size(value, name)
        case "count" if type(value) not in (int, UnchosenCount) or value < option.least:
            raise MixqError(f"{name}={value!r} must be a whole number, at least {option.least}.")
        case "count" if option.most and value > option.most:
            raise MixqError(f"{name}={value} must be at most {option.most}.")
        case "switch" | "text" if not isinstance(value, kind := bool if option.kind == "switch" else str):
            raise MixqError(f"{name}={value!r} must be a {kind.__name__}.")
        case "list" | "patterns":
            return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        case "path" if not isinstance(value, str | os.PathLike):
            raise MixqError(f"{name} must be a path, not a {type(value).__name__}.")
        case "path" | "source" if isinstance(value, str | os.PathLike):
            if value == "":  # as an unset shell variable gives
                raise MixqError(f"{name} is empty. Give a path, or leave it out.")
            return value if "dataset" in name else os.path.expanduser(value)  # Path("c4") is not the preset "c4"
    return value


def _require_agreement(config: MixedQuantConfig) -> None:
    if config.max_samples and config.max_samples < config.num_samples:
        raise MixqError(f"max_samples={config.max_samples} must be at least {config.num_samples}, as num_samples is.")
    if config.sensitivity not in SENSITIVITIES and not os.path.isfile(config.sensitivity):
        near = suggest(str(config.sensitivity), SENSITIVITIES)
        raise MixqError(f'sensitivity={config.sensitivity!r} is not "fisher", "kl" or a file.{near}')
    if config.plan and (config.bits or config.group_sizes):
        raise MixqError("A plan fixes every scheme, so bits and group_sizes have no effect. Edit it, or use overrides.")
    if config.rounding == "autoround" and config.runtime in (LLAMA_CPP, MLX):
        raise MixqError(f'rounding="autoround" tunes plain integers, not the types of {config.runtime}. Leave it out.')
    if config.imatrix and not get_rounder(config.rounding).takes_imatrix_file:
        raise MixqError('An imatrix file is only used by rounding="imatrix". Set that, or leave imatrix out.')
    if not config.evaluate and (config.max_kl or config.eval_dataset is not None):
        raise MixqError("evaluate=False rules out max_kl and eval_dataset. Leave one of them out.")
    for name, column in (("dataset", "text_column"), ("eval_dataset", "eval_text_column")):
        if getattr(config, name) is not None:
            require_dataset(getattr(config, name), name)
        elif getattr(config, column) is not None:
            raise MixqError(f"{column} names a column of {name}, which is not set. Give both, or neither.")
    if config.written_samples and config.dataset is None:
        raise MixqError("written_samples adds to a dataset. Without one, all text is generated: raise num_samples.")
    if not isinstance(config.tokenizer, str | None) and not hasattr(config.tokenizer, "save_pretrained"):
        raise MixqError(f"tokenizer must be a name, a folder or a tokenizer, not a {type(config.tokenizer).__name__}.")


def _require_gguf_agreement(config: MixedQuantConfig) -> None:
    if get_runtime(config.runtime).name != LLAMA_CPP:
        if config.base_gguf:
            raise MixqError('base_gguf is only used by runtime="llama.cpp". Set that, or leave base_gguf out.')
        if not config.weigh_speed:
            raise MixqError('Only runtime="llama.cpp" weighs decoding speed. Set that, or leave weigh_speed out.')
        return
    pins = [pin for pin in rules_of(config).overrides.values() if not isinstance(pin, Ggml)]
    if config.group_sizes or (config.tensor_parallel or 1) > 1 or any(pin.group_size or not pin.sym for pin in pins):
        raise MixqError(
            "Each GGUF type has its own groups. Leave group_sizes and tensor_parallel out, and pin layers to a type or "
            "to a number of bits alone."
        )
    if config.base_gguf and not os.path.exists(config.base_gguf):
        raise MixqError(f"base_gguf: {config.base_gguf} is not there. Give a float GGUF file or a llama.cpp checkout.")


def rules_of(config: MixedQuantConfig) -> Rules:
    runtime = writing(get_runtime(config.runtime), config.format)
    asked, sizes = (cast(list[Any] | None, values) for values in (config.bits, config.group_sizes))
    meant = {one for value in asked or () for one in runtime.spellings(parse_width(value, "bits"))}
    bits = None if asked is None else tuple(sorted(meant))
    if bits is not None and (not bits or not all(map(runtime.loads, bits))):
        widths = listing((width.width for width in sorted(runtime.widths + runtime.rare_widths)), 12)
        raise MixqError(f"bits={config.bits}: {runtime.name} runs {widths}. Choose from those, or change the runtime.")
    groups = GROUP_SIZES if sizes is None else tuple(whole_number(size) or 0 for size in sizes)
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
    groups, ways = tuple(sorted(set(groups))), config.tensor_parallel or 1
    floors, weighs_speed = soft_floors(config.floors), config.weigh_speed and runtime.name == LLAMA_CPP
    return Rules(runtime, bits, groups, pins, skip, floors, ways, whole_file, weighs_speed, not config.tensor_parallel)


def _pin(pattern: str, value: object) -> Scheme:
    where, keys = f"overrides[{pattern!r}]", ("bits", "group_size", "sym")
    if isinstance(value, dict) and (stray := [key for key in value if key not in keys]):
        raise MixqError(f"{where} has the unknown key {stray[0]!r}.{suggest(str(stray[0]), keys)}")
    scheme = parse_scheme(value, where)
    if scheme.group_size not in (0, *GROUP_SIZES) and not isinstance(scheme, Ggml):
        raise MixqError(f"{where}: the group size must be one of {listing(GROUP_SIZES)}.")
    return scheme
