"""Checks the options against each other, and resolves them into settings."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_mixq.spec.datasets import require_dataset
from hf_mixq.spec.errors import MixqError, listing, suggest
from hf_mixq.spec.names import (
    FLOAT_WIDTH,
    GROUP_SIZES,
    KV_CACHES,
    NAMED_TYPES,
    ONE_TYPE_PRESETS,
    PRESETS,
    RUNTIMES,
    SENSITIVITIES,
    UNIFORM_PRESETS,
    SchemeName,
    Width,
    format_for,
    parse_scheme_name,
    parse_width,
    runtime_of,
    whole_number,
)
from hf_mixq.spec.options import BUDGETS, OPTIONS, Options, as_list, checked
from hf_mixq.spec.roles import soft_floors
from hf_mixq.spec.settings import (
    COARSE_INPUTS,
    DEFAULT_BPW,
    EFFORTS,
    CalibrationSettings,
    Candidates,
    Effort,
    EvaluationSettings,
    LoadingSettings,
    RoundingSettings,
    ServingSettings,
    Settings,
    Target,
)

_MEMORIES = ("target_vram", "target_ram")
_LEAST_MEMORY = 5000


def _require_unit(name: str, size: int | None) -> None:
    if size and size < _LEAST_MEMORY:
        raise MixqError(f"{name}={size} is a number of bytes. Give a unit, as in {size}GB.")


def plain(options: Options) -> Options:
    """Returns a copy with each value checked, and with the default budget if none is given."""
    given: Any = Options(**{name: checked(name, getattr(options, name)) for name in OPTIONS})
    budgets = [name for name in BUDGETS if getattr(given, name)]
    if len(budgets) > 1 and budgets != list(_MEMORIES):
        way_out = ""
        if given.preset in UNIFORM_PRESETS:
            way_out = " To fit a budget with its types, give those as bits, as in nvfp4,fp8."
        raise MixqError(
            f"{' and '.join(budgets)} are {'both' if len(budgets) == 2 else 'all'} set. Give only one of "
            f"{', '.join(BUDGETS)}, or target_vram with target_ram.{way_out}"
        )
    for name in _MEMORIES:
        _require_unit(name, getattr(given, name))
    # A single type such as Q4_K fixes the size, so it needs no budget.
    is_one_type = len(given.bits or ()) == 1 and parse_width(given.bits[0], "bits") in NAMED_TYPES
    if not budgets and not is_one_type:
        given.target_bpw = DEFAULT_BPW
    return given


def resolve(options: Options) -> Settings:
    if not isinstance(options, Options):
        raise MixqError(f"config must be a MixedQuantConfig, not a {type(options).__name__}.")
    given: Any = plain(options)
    effort = EFFORTS[given.effort]
    method = given.rounding or _default_rounding(given, effort)
    _require_agreement(given, method)
    candidates = _candidates(given)
    target = Target(
        given.target_bpw, given.target_size, given.max_kl, given.plan, given.preset, given.target_vram, given.target_ram
    )
    if target == Target() or candidates.is_uniform:  # the one type sets the size, so the budget must not limit it
        target = replace(target, bpw=FLOAT_WIDTH)
    gains_from_scaling = effort.scales_channels or bool(COARSE_INPUTS & _types(candidates.widths, candidates.pins))
    rounding = RoundingSettings(
        method,
        given.scale_channels and method == "gptq" and gains_from_scaling,
        effort.samples_a_refining > 0,
        given.imatrix and Path(given.imatrix),
        given.seed,
        given.kv_cache == "fp8",
    )
    evaluation = EvaluationSettings(
        given.eval_dataset, given.eval_text_column, given.eval_samples, effort.held_out_samples, bool(given.max_kl)
    )
    return Settings(
        target,
        candidates,
        _calibration(given, effort, method),
        given.sensitivity,
        rounding,
        evaluation if given.evaluate else None,
        LoadingSettings(given.tokenizer, given.trust_remote_code, given.cache_dir),
        ServingSettings(given.context, given.kv_cache),
        given.effort,
        {name: value for name, value in vars(given).items() if not _is_default(name, value)},
    )


def _default_rounding(given: Any, effort: Effort) -> str:
    """Q8_0 alone is rounded to nearest, which needs no statistics, unless the user asks for the best effort.

    Calibration would take nearly all of the time, and llama-quantize ignores an imatrix for this type too.
    """
    widths = [parse_width(value, "bits") for value in given.bits or ()]
    is_q8_0 = given.preset == "Q8_0" or widths == ["Q8_0"]
    asks_for_more = given.overrides or given.imatrix or given.max_kl or effort.samples_a_refining
    return "rtn" if is_q8_0 and not asks_for_more else effort.rounding


def _is_default(name: str, value: object) -> bool:
    return isinstance(value, str | int | None) and value == OPTIONS[name].default


def _require_agreement(given: Options, method: str) -> None:
    if given.sensitivity not in SENSITIVITIES and not os.path.isfile(given.sensitivity):
        near = suggest(str(given.sensitivity), SENSITIVITIES)
        raise MixqError(f'sensitivity={given.sensitivity!r} is not "fisher", "kl" or a file.{near}')
    if given.plan and (given.bits or given.group_sizes):
        raise MixqError("A plan fixes every scheme, so bits and group_sizes have no effect. Edit it, or use overrides.")
    if given.preset in ONE_TYPE_PRESETS and given.bits:
        raise MixqError(
            f"preset={given.preset} is one type throughout. To mix types, give bits and a budget in its place."
        )
    if given.imatrix and method != "imatrix":
        raise MixqError('An imatrix file is only used by rounding="imatrix". Set that, or leave imatrix out.')
    if not given.evaluate and (given.max_kl or given.eval_dataset is not None):
        raise MixqError("evaluate=False rules out max_kl and eval_dataset. Leave one of them out.")
    for name, column in (("dataset", "text_column"), ("eval_dataset", "eval_text_column")):
        if getattr(given, name) is not None:
            require_dataset(getattr(given, name), name)
        elif getattr(given, column) is not None:
            raise MixqError(f"{column} names a column of {name}, which is not set. Give both, or neither.")
    if given.written_samples and given.dataset is None:
        raise MixqError("written_samples adds to a dataset. Without one, all text is generated: raise num_samples.")
    if not isinstance(given.tokenizer, str | None) and not hasattr(given.tokenizer, "save_pretrained"):
        raise MixqError(f"tokenizer must be a name, a folder or a tokenizer, not a {type(given.tokenizer).__name__}.")


def _calibration(given: Options, effort: Effort, method: str) -> CalibrationSettings:
    count = effort.samples
    if given.dataset is None:
        # Without a dataset, the model generates all text. The generated samples that this effort level would add to a
        # dataset are then added to the main count.
        count *= 1 + effort.written_share
    count = given.num_samples or min(count, max(given.max_samples or count, effort.samples))
    if given.max_samples and given.max_samples < count:
        raise MixqError(f"max_samples={given.max_samples} must be at least {count}, as num_samples is. Lower that too.")
    written = given.written_samples
    if written is None:
        written = 0 if given.dataset is None else effort.written_share * count
    return CalibrationSettings(
        given.dataset,
        given.text_column,
        count,
        written,
        given.max_samples,
        given.gradient_samples,
        given.seq_len,
        given.batch_size,
        given.seed,
        effort,
        grows=method == "gptq" and not given.num_samples,
        fills=method == "gptq" and given.written_samples is None,
    )


def _candidates(given: Any) -> Candidates:
    is_uniform = given.preset in ONE_TYPE_PRESETS
    bits = [ONE_TYPE_PRESETS[given.preset]] if is_uniform else given.bits
    widths = None if bits is None else tuple(parse_width(value, "bits") for value in bits)
    groups = GROUP_SIZES if given.group_sizes is None else {whole_number(size) or 0 for size in given.group_sizes}
    if not groups or not set(groups) <= set(GROUP_SIZES):
        raise MixqError(f"group_sizes={given.group_sizes} must be chosen from {listing(GROUP_SIZES)}.")
    overrides = {} if given.overrides is None else given.overrides
    skip = tuple(given.modules_to_not_convert or ())
    if not isinstance(overrides, Mapping):
        raise MixqError('overrides must map name patterns to schemes, as in {"down_proj": 8}.')
    if not all(isinstance(pattern, str) and pattern for pattern in (*overrides, *skip)):
        raise MixqError('Patterns in overrides and modules_to_not_convert must be names, such as "down_proj".')
    pins = {pattern: _pin(pattern, value) for pattern, value in overrides.items()}
    runtime, format = _runtime_and_format(given, _types(widths, pins))
    if format_for(runtime, format) != "gguf":
        for name in ("base_gguf", "weigh_speed", "projector"):
            if not _is_default(name, getattr(given, name)):
                raise MixqError(f'{name} is only used by runtime="llama.cpp". Set that, or leave {name} out.')
    elif (given.tensor_parallel or 1) > 1:
        raise MixqError("A GGUF is planned for one card. Leave tensor_parallel out, and give all cards' memory as one.")
    elif given.group_sizes or any(pin.group_size or not pin.sym for pin in pins.values()):
        raise MixqError(
            "Each GGUF type has its own groups. Leave group_sizes out, and pin layers to a type or "
            "to a number of bits alone."
        )
    if given.base_gguf and not os.path.exists(given.base_gguf):
        raise MixqError(f"base_gguf: {given.base_gguf} is not there. Give a float GGUF file or a llama.cpp checkout.")
    return Candidates(
        runtime,
        format,
        widths,
        tuple(sorted(groups)),
        pins,
        skip,
        soft_floors(given.floors),
        given.tensor_parallel,
        given.weigh_speed,
        given.base_gguf and Path(given.base_gguf),
        is_uniform,
        given.projector,
    )


def _types(widths: Iterable[Width] | None, pins: Mapping[str, SchemeName]) -> set[str]:
    """Returns the named types, such as Q4_K, that the user asked for."""
    return NAMED_TYPES.keys() & {*(widths or ()), *(pin.width for pin in pins.values())}


def _runtime_and_format(given: Options, types: set[str]) -> tuple[str, str | None]:
    """Fills in the runtime and the format, where they aren't given, and refuses choices that conflict with them.

    A preset, a type such as Q4_K, `target_ram` or `kv_cache` implies a format, and a format its default runtime.
    """
    implied = {f"preset={given.preset}": PRESETS[given.preset]} if given.preset else {}
    implied |= {name: NAMED_TYPES[name] for name in sorted(types)}
    if given.target_ram:
        implied["target_ram (--ram)"] = "gguf"
    if given.kv_cache:
        implied[f"kv_cache={given.kv_cache}"] = KV_CACHES[given.kv_cache]
    format = given.format or next(iter(implied.values()), None)
    runtime = given.runtime or runtime_of(format)
    for name, needed in implied.items():
        if needed != format and not given.format:
            raise MixqError(f"{name} is for {needed} files, and {next(iter(implied))} for {format}. Leave one out.")
        if needed != format or needed not in RUNTIMES[runtime]:
            raise MixqError(f"{name} is for {needed} files. Leave runtime and format out.")
    if given.rounding == "autoround" and (types or given.kv_cache or runtime in ("llama.cpp", "mlx")):
        raise MixqError(
            'rounding="autoround" tunes plain integer weights only: not the types of llama.cpp or mlx, no FP8, FP4 or '
            "W8A8, and no kv_cache. Leave it out."
        )
    return runtime, format


def _pin(pattern: str, value: object) -> SchemeName:
    where = f"overrides[{pattern!r}]"
    keys = ("bits", "group_size", "sym")
    if isinstance(value, dict):
        for key in value:
            if key not in keys:
                raise MixqError(f"{where} has the unknown key {key!r}.{suggest(str(key), keys)}")
    name = parse_scheme_name(value, where)
    if name.group_size not in (0, *GROUP_SIZES):
        raise MixqError(f"{where}: the group size must be one of {listing(GROUP_SIZES)}.")
    return name


def targets_of(default: Target, **several: Any) -> list[Target]:
    """Returns a target for each given value of `bpw`, `size`, or `vram` and `ram` together, or else `default`."""
    if default.max_kl or default.plan:
        raise MixqError("Planning takes bits per weight or sizes, not max_kl or plan. Leave those out.")
    chosen = {option: as_list(given) for option, given in several.items() if given is not None}
    if not chosen:
        return [default]
    if len(chosen) > 1 and chosen.keys() != {"vram", "ram"}:
        raise MixqError("Give targets as bits per weight, as sizes or as memory, not as several of those.")
    if not all(chosen.values()):
        raise MixqError("Give at least one target.")
    # One of the two memories may come from the config, and the other from the list.
    first = Target(vram=default.vram, ram=default.ram) if chosen.keys() <= {"vram", "ram"} else Target()
    targets = [first]
    for option, values in chosen.items():
        numbers = [checked(f"target_{option}", value) for value in values]
        if f"target_{option}" in _MEMORIES:
            for number in numbers:
                _require_unit(f"target_{option}", number)
        targets = [replace(target, **{option: number}) for target in targets for number in numbers]
    return targets
