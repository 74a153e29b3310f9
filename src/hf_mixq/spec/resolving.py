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
    ROUNDINGS,
    RUNTIMES,
    SENSITIVITIES,
    UNIFORM_PRESETS,
    SchemeName,
    Width,
    format_for,
    one_of,
    parse_scheme_name,
    parse_width,
    runtime_of,
    whole_number,
)
from hf_mixq.spec.options import BUDGETS, OPTIONS, Options, checked
from hf_mixq.spec.roles import soft_floors
from hf_mixq.spec.settings import (
    COARSE_INPUTS,
    DEFAULT_BPW,
    EFFORTS,
    CalibrationSettings,
    Candidates,
    EvaluationSettings,
    LoadingSettings,
    RoundingSettings,
    ServingSettings,
    Settings,
    Target,
)


def plain(options: Options) -> Options:
    """Returns a copy with each value checked, and with the default budget if none is given."""
    given = Options(**{name: checked(name, getattr(options, name)) for name in OPTIONS})
    budgets = [name for name in BUDGETS if getattr(given, name) is not None]
    if len(budgets) > 1:
        way_out = ""
        if given.preset in UNIFORM_PRESETS:
            way_out = " To fit a budget with its types, give those as bits, as in nvfp4,fp8."
        raise MixqError(f"{' and '.join(budgets)} are both set. Give only one of {', '.join(BUDGETS)}.{way_out}")
    if given.target_vram and int(given.target_vram) < 1000:
        raise MixqError(
            f"target_vram={given.target_vram} is a number of bytes. Give a unit, as in {given.target_vram}GB."
        )
    if not budgets:
        widths = _widths(given) or ()
        # A single type such as Q4_K fixes the size, so it needs no budget.
        if len(widths) != 1 or widths[0] not in NAMED_TYPES:
            given.target_bpw = DEFAULT_BPW
    return replace(given, effort=given.effort.strip().lower())


def _widths(given: Any) -> tuple[Width, ...] | None:
    return None if given.bits is None else tuple(parse_width(value, "bits") for value in given.bits)


def _format_choosers(given: Any) -> dict[str, str]:
    """Maps each given choice that only one format supports to that format."""
    pins = given.overrides.items() if isinstance(given.overrides, Mapping) else ()
    widths = (*(_widths(given) or ()), *(_pin(pattern, value).width for pattern, value in pins))
    choosers = {f"preset={given.preset}": PRESETS[given.preset]} if given.preset else {}
    choosers |= {str(width): NAMED_TYPES[str(width)] for width in widths if width in NAMED_TYPES}
    if given.kv_cache:
        choosers[f"kv_cache={given.kv_cache}"] = KV_CACHES[given.kv_cache]
    return choosers


def _with_format(given: Options) -> Options:
    """Fills in the format and the runtime, where they aren't given, and refuses choices that conflict.

    A preset, a type such as Q4_K, or a `kv_cache` implies a format, and a format implies its default runtime.
    """
    choosers = _format_choosers(given)
    format = next(iter(choosers.values()), None) if given.format is None else given.format
    runtime = runtime_of(format) if given.runtime is None else one_of("runtime", given.runtime, RUNTIMES)
    for name, needed in choosers.items():
        if needed != format and not given.format:
            raise MixqError(f"{name} is for {needed} files, and {next(iter(choosers))} for {format}. Leave one out.")
        if needed != format or needed not in RUNTIMES[runtime]:
            raise MixqError(f"{name} is for {needed} files. Leave runtime and format out.")
    return replace(given, runtime=runtime, format=format)


def resolve(options: Options) -> Settings:
    if not isinstance(options, Options):
        raise MixqError(f"config must be a MixedQuantConfig, not a {type(options).__name__}.")
    stated = plain(options)
    given: Any = _with_format(stated)
    effort = EFFORTS[one_of("effort", given.effort, EFFORTS)]
    method = one_of("rounding", effort.rounding if given.rounding is None else given.rounding, ROUNDINGS)
    count = effort.samples
    if given.dataset is None:
        # Without a dataset, the model generates all text. The generated samples that this effort level would add to a
        # dataset are then added to the main count.
        count *= 1 + effort.written_share
    count = given.num_samples or min(count, max(given.max_samples or count, effort.samples))
    written = given.written_samples
    if written is None:
        written = 0 if given.dataset is None else effort.written_share * count
    _require_agreement(given, method, count)
    calibration = CalibrationSettings(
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
        grows=method == "gptq" and given.num_samples is None,
        fills=method == "gptq" and given.written_samples is None,
    )
    scales = given.scale_channels and method == "gptq" and (effort.scales_channels or _has_coarse_inputs(given))
    held_out = (given.eval_dataset, given.eval_text_column, given.eval_samples, effort.held_out_samples)
    return Settings(
        _target(given),
        _candidates(given),
        calibration,
        given.sensitivity,
        RoundingSettings(
            method,
            scales,
            effort.samples_a_refining > 0,
            given.imatrix and Path(given.imatrix),
            given.seed,
            given.kv_cache == "fp8",
        ),
        EvaluationSettings(*held_out, bool(given.max_kl)) if given.evaluate else None,
        LoadingSettings(given.tokenizer, given.trust_remote_code, given.cache_dir),
        ServingSettings(given.context, given.kv_cache),
        given.effort,
        {name: value for name, value in vars(stated).items() if not _is_default(name, value)},
    )


def _has_coarse_inputs(given: Any) -> bool:
    return any(name.removeprefix("preset=") in COARSE_INPUTS for name in _format_choosers(given))


def _target(given: Any) -> Target:
    target = Target(given.target_bpw, given.target_size, given.max_kl, given.plan, given.preset, given.target_vram)
    return replace(target, bpw=FLOAT_WIDTH) if target == Target() or given.preset in ONE_TYPE_PRESETS else target


def _is_default(name: str, value: object) -> bool:
    return isinstance(value, str | int | None) and value == OPTIONS[name].default


def _require_agreement(given: Options, method: str, samples: int) -> None:
    if given.max_samples and given.max_samples < samples:
        raise MixqError(
            f"max_samples={given.max_samples} must be at least {samples}, as num_samples is. Lower that too."
        )
    if given.sensitivity not in SENSITIVITIES and not os.path.isfile(given.sensitivity):
        near = suggest(str(given.sensitivity), SENSITIVITIES)
        raise MixqError(f'sensitivity={given.sensitivity!r} is not "fisher", "kl" or a file.{near}')
    if given.plan and (given.bits or given.group_sizes):
        raise MixqError("A plan fixes every scheme, so bits and group_sizes have no effect. Edit it, or use overrides.")
    if method == "autoround" and given.runtime in ("llama.cpp", "mlx"):
        raise MixqError(f'rounding="autoround" tunes plain integers, not the types of {given.runtime}. Leave it out.')
    if method == "autoround":
        for name in _format_choosers(given):
            if name != "preset=W4A16":
                raise MixqError(
                    f'rounding="autoround" tunes plain integer weights only, which rules out {name}. Leave it out.'
                )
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


def _candidates(given: Any) -> Candidates:
    format = format_for(given.runtime, given.format)
    widths = (ONE_TYPE_PRESETS[given.preset],) if given.preset in ONE_TYPE_PRESETS else _widths(given)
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
    if format != "gguf" and given.base_gguf:
        raise MixqError('base_gguf is only used by runtime="llama.cpp". Set that, or leave base_gguf out.')
    if format != "gguf" and not given.weigh_speed:
        raise MixqError('Only runtime="llama.cpp" weighs decoding speed. Set that, or leave weigh_speed out.')
    if format != "gguf" and not given.projector:
        raise MixqError('Only runtime="llama.cpp" has a projector. Set that, or leave projector out.')
    has_groups = given.group_sizes or any(pin.group_size or not pin.sym for pin in pins.values())
    if format == "gguf" and (has_groups or (given.tensor_parallel or 1) > 1):
        raise MixqError(
            "Each GGUF type has its own groups. Leave group_sizes and tensor_parallel out, and pin layers to a type or "
            "to a number of bits alone."
        )
    if given.base_gguf and not os.path.exists(given.base_gguf):
        raise MixqError(f"base_gguf: {given.base_gguf} is not there. Give a float GGUF file or a llama.cpp checkout.")
    return Candidates(
        given.runtime,
        given.format,
        widths,
        tuple(sorted(groups)),
        pins,
        skip,
        soft_floors(given.floors),
        given.tensor_parallel,
        given.weigh_speed,
        given.base_gguf and Path(given.base_gguf),
        given.preset in ONE_TYPE_PRESETS,
        given.projector,
    )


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
    """Returns a target for each given value of `bpw`, `size` or `vram`, or else `default`."""
    if default.max_kl or default.plan:
        raise MixqError("Planning takes bits per weight or sizes, not max_kl or plan. Leave those out.")
    chosen = {option: given for option, given in several.items() if given is not None}
    if len(chosen) > 1:
        raise MixqError("Give targets as bits per weight, as sizes or as memory, not as several of those.")
    for option, given in chosen.items():
        values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not values:
            raise MixqError("Give at least one target.")
        return [Target(**{option: checked(f"target_{option}", value)}) for value in values]
    return [default]
