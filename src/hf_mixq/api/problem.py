"""Poses the allocation problem of a model: its runtime, its units, and the schemes that each unit may take."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from torch import Tensor
from transformers import PreTrainedModel

from hf_mixq.api.budget import ServingMemory, TooLittleMemory, with_everything
from hf_mixq.api.plan_files import load_map
from hf_mixq.formats import format_named
from hf_mixq.formats.common.format import Prepared
from hf_mixq.formats.common.layout import Blueprint
from hf_mixq.hf.data.sample import has_images
from hf_mixq.hf.model.structure import ModelStructure, is_block_table
from hf_mixq.hf.nn.kv_cache import attention_modules
from hf_mixq.quant.runtime import runtime_for
from hf_mixq.spec import MixqError, Options, Settings, Target, resolve, warn
from hf_mixq.spec.names import NAMED_TYPES, runtime_of
from hf_mixq.spec.options import checked
from hf_mixq.spec.settings import COARSE_INPUTS, ServingSettings
from hf_mixq.spec.sizes import size_argument
from hf_mixq.stages.allocate import pose_problem
from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.stages.allocation.units import Rules

_USUAL_BITS = 4
_MARGIN = 1.02
_ANY_RAM = 10**15


def with_runtime(settings: Settings, structure: ModelStructure, quietly: bool = False) -> Settings:
    """Switches to a runtime that loads this architecture, if the user chose none and the default one doesn't."""
    settings = _served_as_planned(_as_planned(settings))
    cases = sorted({layer.special_case for layer in structure.layers if layer.special_case})
    default = settings.candidates.runtime
    if not cases or "runtime" in settings.given or default != runtime_of(None):
        return settings
    runtime = runtime_for(cases)
    if not quietly:
        warn(f'{default} loads no packed {cases[0]}, so this checkpoint is made for runtime="{runtime}".')
    candidates = replace(settings.candidates, runtime=runtime)
    return replace(settings, candidates=candidates, given={**settings.given, "runtime": runtime})


def _as_planned(settings: Settings) -> Settings:
    """Switches to the format that the user's plan file was made for, unless they chose a runtime or a format."""
    if not settings.target.plan or {"runtime", "format"} & settings.given.keys():
        return settings
    bit_map = load_map(settings.target.plan)
    types = {str(scheme.width) for scheme in bit_map.schemes.values()}
    stated = (bit_map.facts or {}).get("format") if bit_map.tool == "hf-mixq" else None
    format = stated or next((owner for name, owner in NAMED_TYPES.items() if name in types), None)
    if not format:
        return settings
    planned = resolve(Options(**settings.given, format=format))
    if types & COARSE_INPUTS and planned.rounding.method == "gptq" and planned.given.get("scale_channels", True):
        return replace(planned, rounding=replace(planned.rounding, scales_channels=True))
    return planned


def _served_as_planned(settings: Settings) -> Settings:
    """A plan for two budgets fits them only with its own context and cache, so those are the defaults."""
    facts = (load_map(settings.target.plan).facts or {}) if settings.target.plan else {}
    if "spill" not in facts or format_named(settings.candidates).name != facts.get("format"):
        return settings
    given = asdict(settings.serving)
    planned = {name: value or checked(name, facts.get(name)) for name, value in given.items()}
    return replace(settings, serving=ServingSettings(**planned))


def rules_for(settings: Settings) -> Rules:
    candidates = settings.candidates
    return Rules.of(candidates, settings.target, format_named(candidates).target(candidates.runtime))


def outlined(blueprint: Blueprint, settings: Settings) -> Prepared:
    """Prepares a model for its format from shapes alone, as a dry run and the checks before loading do."""
    return with_everything(blueprint, format_named(settings.candidates).outline(blueprint), settings)


def problem_for(prepared: Prepared, settings: Settings, samples: Sequence[Tensor] | None = None) -> Problem:
    """Poses the allocation problem of a model.

    A vision tower is held to 8 bits unless the calibration `samples` have images. If the samples have not been read yet
    (None), any dataset that the user gave is assumed to have images.
    """
    _require_linear_blocks(prepared.model, prepared.structure)
    if settings.rounding.rounds_cache:
        _require_plain_caches(prepared.model, prepared.structure)
    sees_images = settings.calibration.dataset is not None if samples is None else any(map(has_images, samples))
    rules = replace(rules_for(settings), has_images=sees_images)
    memory = ServingMemory(prepared, settings)

    def largest_file(vram: int, least: int) -> int:
        try:
            return memory.largest_file(vram, least)
        except TooLittleMemory as error:
            raise MixqError(f"{error} {ram_advice(prepared, settings) or ''}".strip()) from None

    def posed(variant: Prepared) -> Problem:
        problem = pose_problem(variant.structure, variant.text_config, rules, variant.other_bytes)
        return replace(problem, usual_time=variant.usual_time, largest_file=largest_file, overheads=memory.overheads)

    if prepared.padded is None:
        return posed(prepared)
    padded = posed(prepared.padded)
    try:
        return replace(posed(prepared), padded=padded)
    except MixqError:  # the quantization types that the user chose fit the experts only once the experts are padded
        return padded


def ram_advice(blueprint: Blueprint, settings: Settings) -> str | None:
    """Says how much RAM would do beside the user's card, if the runtime that `--ram` chooses runs this model."""
    vram = settings.target.vram or 0
    flags = ""
    with_ram = resolve(Options(target_ram=_ANY_RAM, context=settings.serving.context))
    if settings.candidates.runtime != with_ram.candidates.runtime:
        if {"runtime", "format"} & settings.given.keys():
            flags = ", without --runtime and --format,"
        settings = with_ram
    settings = replace(settings, target=Target(vram=vram, ram=_ANY_RAM))
    try:
        problem = problem_for(outlined(blueprint, settings), settings)
    except MixqError:
        return None
    least = problem.least_ram(vram)
    usual = problem.least_ram(vram, _USUAL_BITS)
    if least is None or usual is None:
        return None
    what = "experts" if any(layer.expert for layer in blueprint.structure.layers) else "some blocks, far more slowly,"
    # The estimate from shapes alone may be a little under the converted model's need.
    least_text, usual_text = (size_argument(round(_MARGIN * ram)) for ram in (least, usual))
    smallest = f", and the smallest file needs {least_text}" if least_text != usual_text else ""
    return (
        f"{with_ram.candidates.runtime} can run {what} from RAM: adding --ram {usual_text} (target_ram=){flags} gives "
        f"at least {_USUAL_BITS} bits per weight{smallest}."
    )


def _require_linear_blocks(model: PreTrainedModel, structure: ModelStructure) -> None:
    listed = sum(layer.weights for layer in structure.block_layers)
    parameters = dict(model.get_submodule(structure.block_list).named_parameters(structure.block_list))
    parameters = {key: parameter for key, parameter in parameters.items() if not is_block_table(key)}
    share = 1 - listed / sum(parameter.numel() for parameter in parameters.values())
    if share > 0.5:
        packable = {layer.parameter for layer in structure.layers}
        largest = max(parameters.keys() - packable, key=lambda name: (parameters[name].numel(), name))
        raise MixqError(
            f"{share:.0%} of the blocks' weights, such as {largest}, are in no linear layer and no layout of experts "
            "that hf-mixq knows, so they would stay float. Use another tool for this architecture."
        )


def _require_plain_caches(model: PreTrainedModel, structure: ModelStructure) -> None:
    attending = {layer.block for layer in structure.layers if layer.name.endswith((".k_proj", ".qkv_proj"))} - {None}
    blocks = model.get_submodule(structure.block_list)
    if not attending or not all(attention_modules(blocks.get_submodule(str(index))) for index in attending):
        raise MixqError(
            f'kv_cache="fp8": hf-mixq can\'t calibrate the cache of {type(model).__name__}, which has no '
            "self_attn modules with whole keys and values. Leave it out. vLLM's --kv-cache-dtype fp8 needs no scales."
        )
