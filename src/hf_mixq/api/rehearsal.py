"""Before the long work, a small copy of the model is packed, saved, opened by the real loaders and run."""

import copy
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from hf_mixq.api.load import OUR_LOADER
from hf_mixq.formats import format_named
from hf_mixq.formats.common.layout import layout_for
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.isolation import Unfinished, is_shortage, isolated
from hf_mixq.hf.model.auto import has_own_code, opens_both_ways
from hf_mixq.hf.model.experts import layout_of
from hf_mixq.hf.model.key_mapping import KeyMapping, map_keys
from hf_mixq.hf.model.miniature import NoMiniature, miniature, whole_miniature
from hf_mixq.hf.model.replace import install, record_ties, unfuse_experts
from hf_mixq.hf.model.structure import ModelStructure, find_structure, untied, with_all_tables, with_towers
from hf_mixq.hf.nn.kv_cache import attention_modules, round_cache
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.hf.trial import STOCK_LOADER, Behaviour
from hf_mixq.publish.save import SaveState, write_checkpoint
from hf_mixq.quant import FLOAT, WORD, Layer, Packed, Runtime, Scheme, round_to_nearest
from hf_mixq.quant.scheme import Peaks
from hf_mixq.spec import STOCK, MixqError, Settings, first_line
from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.stages.allocation.units import Rules, Unit, group_layers
from hf_mixq.utils import StoredTensor, TensorInfo, TranslatedTensor, scratch_path
from hf_mixq.utils.shards import SHARD_BYTES

_SECONDS = 600


@dataclass(frozen=True)
class RehearsalResult:
    fault: str | None = None
    # The kinds of layer that cause the fault, named as within a block (such as `mlp.down_proj`). With these left float,
    # the checkpoint would work.
    failing_kinds: tuple[str, ...] = ()
    loaders: tuple[str, ...] = ()  # the loaders that ran the small copy in the format that will be saved


def rehearsed(model: FloatModel, settings: Settings, problem: Problem) -> tuple[str, ...]:
    """Refuses a model whose checkpoint would be wrong. Returns the loaders that ran its small copy."""
    outcome = model.group.on_main(lambda: rehearse(model, settings, problem))
    if not outcome.fault:
        return outcome.loaders
    ways_out = []
    if outcome.fault.startswith(STOCK_LOADER):
        ways_out.append('runtime="hf-mixq" works: it needs only our own loader.')
    if outcome.failing_kinds:
        flags = " ".join(f"--skip {kind}" for kind in outcome.failing_kinds)
        ways_out.append(f"To keep the failing layers float, pass {flags} (modules_to_not_convert=).")
    raise MixqError(
        f"A checkpoint of {type(model.runner.model).__name__} for {problem.rules.runtime.name} would not work, as a "
        f"small copy shows. {outcome.fault.rstrip('.!')}. {' '.join(ways_out) or 'Use another runtime or format.'}"
    )


def rehearse(model: FloatModel, settings: Settings, problem: Problem) -> RehearsalResult:
    def run(folder: Path) -> RehearsalResult:
        try:
            return _Rehearsal(model, settings, problem, folder).run()
        except NoMiniature as error:
            # No small copy of this model can be built. That is no loss if it would only have run in our own packed
            # modules, since evaluation runs those anyway.
            if problem.rules.runtime.packs_embedding and not format_named(settings.candidates).loader():
                return RehearsalResult()
            raise MixqError(f'{error}. runtime="hf-mixq" needs none') from error

    _require_loader_version(settings, problem)
    cache = model.cache.root
    with scratch_path(cache, cache) as folder:
        folder.mkdir()
        try:
            return isolated(partial(run, folder), _SECONDS)
        except Unfinished as error:
            raise MixqError(
                f"The rehearsal, which saves and loads a small copy of the model in {cache}, stopped: {error}. "
                "Without it, nothing shows that the checkpoint would be right. If memory or disk space ran out, make "
                "room or give another cache_dir, and run again."
            ) from error


def _require_loader_version(settings: Settings, problem: Problem) -> None:
    """Refuses a run for the Transformers runtime if the installed libraries are too old to load its schemes."""
    loader = format_named(settings.candidates).loader()
    if loader and problem.rules.runtime.name == STOCK:
        objection = next(filter(None, map(loader.objection, problem.schemes)), None)
        if objection:
            raise MixqError(f'{objection}. Upgrade it, or quantize for runtime="vllm".')


class _Rehearsal:
    def __init__(self, model: FloatModel, settings: Settings, problem: Problem, folder: Path) -> None:
        torch.manual_seed(0)
        real = model.structure
        self.folder = folder
        self.origin = model.source.origin
        self.rules: Rules = replace(problem.rules, tensor_parallel=1)
        self.format = format_named(settings.candidates)
        self.model = miniature(model.runner.model, real, self.format.cutting(model.runner.text_config))
        self.code = {name: data for name, data in self.origin.side_files.items() if name.endswith(".py")}
        self.names = _names(self.model, model.names)
        self.config = self.origin.config
        self.openers = [_opener(self.model)]
        whole = whole_miniature(self.model, self.origin.config)
        if whole:  # the source is multimodal, so the small checkpoint gets small towers too
            self.names = replace(self.names, unloaded=_towers(whole, model.names.unloaded))
            is_mapped = opens_both_ways(self.origin.config)
            self.openers = [AutoModelForCausalLM if is_mapped else self.openers[0], _opener(whole)]
            towers = {
                key: part.to_diff_dict() for key in whole.config.sub_configs if (part := getattr(whole.config, key))
            }
            self.config = self.config | towers | {"text_config": self.config["text_config"]}
        self.options = {"trust_remote_code": settings.loading.trust_remote_code or has_own_code(model.runner.model)}
        # For each kind of layer, the schemes that the real run may give it. The inner dict is an ordered set.
        self.offered: dict[str, dict[Scheme, None]] = defaultdict(dict)
        for unit in problem.units:
            for kind in {real.kind(layer) for layer in unit.layers}:
                self.offered[kind] |= dict.fromkeys(scheme for scheme in unit.options if not scheme.is_float)
        # Our loader opens no format that starts from a template. Such a format tries its own small copy in its own
        # runtime as it makes the template, and what is left to show here is that our modules can run its types.
        self.loaders = [] if self.format.has_template else [OUR_LOADER]
        if not self.loaders:
            for schemes in filter(None, self.offered.values()):
                schemes[max(self.rules.runtime.widths)] = None  # the others may need longer rows than the copy has
        stock = self.format.runtime(STOCK)
        loader = self.format.loader()
        if loader and not stock:
            self.loaders.append(loader)
        elif loader and stock and _may_load(stock, problem):
            for kind, schemes in self.offered.items():  # an older library may lack some of the runtime's schemes
                self.offered[kind] = {scheme: None for scheme in schemes if not loader.objection(scheme)} or schemes
            # If the final plan stays within Transformers' limits, the model card will say that it loads there. So the
            # small copy is held to those limits as well, and is tried in Transformers too.
            uniform = self.rules.runtime.uniform_experts or stock.uniform_experts
            limits = {
                key: getattr(stock, key) for key in ("needs_packed_experts", "asymmetric_experts", "embedding_bits")
            }
            self.rules = replace(self.rules, runtime=replace(self.rules.runtime, uniform_experts=uniform, **limits))
            self.loaders.append(loader)
        self.rounds_cache = settings.rounding.rounds_cache
        self.needs_stock = problem.rules.runtime.name == STOCK
        self.structure = _like(self.model, real)
        layers = group_layers(self.structure.layers, self.rules.runtime)
        self.units = [Unit(name, tuple(group), ()) for name, group in layers.items()]
        experts = self.units if self.rules.runtime.needs_packed_experts else ()
        self.always = {self._kinds(unit) for unit in experts if unit.layers[0].expert}  # packed in every attempt

    def run(self) -> RehearsalResult:
        """Runs the rehearsal. If Transformers fails on a quantized KV cache, runs it again with only our loader.

        Transformers reads the cache's scales for fewer models than vLLM does. So with such a cache, a failure in
        Transformers counts only if that is the target runtime.
        """
        outcome = self._run()
        if (outcome.fault or "").startswith(STOCK_LOADER) and self.rounds_cache and not self.needs_stock:
            self.loaders = [OUR_LOADER]
            return self._run()
        return outcome

    def _run(self) -> RehearsalResult:
        kinds = {self._kinds(unit) for unit in self.units if not self._scheme(unit, 0).is_float}
        fault = self._fault(kinds) if kinds else None
        if not fault:
            return RehearsalResult(loaders=tuple(loader.name for loader in self.loaders if kinds))
        sound = {kind for kind in kinds if not self._fault({kind})}
        has_sound_blocks = any(self._kinds(unit) in sound and unit.layers[0].block is not None for unit in self.units)
        if not has_sound_blocks or self._fault(sound):
            return RehearsalResult(fault)
        return RehearsalResult(fault, tuple(part for kind in sorted(kinds - sound) for part in kind))

    def _kinds(self, unit: Unit) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(self.structure.kind, unit.layers)))

    def _scheme(self, unit: Unit, turn: int) -> Scheme:
        """Picks a scheme for the unit from those that the real run may use. `turn` is the unit's index.

        Units get different schemes on purpose. A loader gives the default scheme to a layer that it doesn't find in the
        config, so a wrong layer name there shows only if the layer has another scheme.
        """
        if not all(self.offered[kind] for kind in self._kinds(unit)):
            return FLOAT
        offered = list(self.offered[self._kinds(unit)[0]])
        for schemes in (offered, [scheme.grouped(WORD, scheme.sym) for scheme in offered]):
            fitting = [scheme for scheme in schemes if not unit.objection(scheme, self.rules)]
            if fitting:
                stride = 5 if len(fitting) % 5 else 7  # one that divides the count would skip most schemes
                return fitting[-1 - stride * turn % len(fitting)]
        return FLOAT

    def _fault(self, kinds: Collection[tuple[str, ...]]) -> str | None:
        chosen = {
            layer: self._scheme(unit, turn) if self._kinds(unit) in {*kinds, *self.always} else FLOAT
            for turn, unit in enumerate(self.units)
            for layer in unit.layers
        }
        return isolated(partial(self._attempt, chosen), _SECONDS)

    def _attempt(self, chosen: Mapping[Layer, Scheme]) -> str | None:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        step = "Packing"
        try:
            model, expected = self._pack(chosen)
            if not self.loaders:
                difference = Behaviour.of(model, expected.generates).difference(expected)
                return difference and f"{step}: {difference}"
            step = "Saving"
            self._save(model, chosen, folder)
            for loader, opener in itertools.product(self.loaders, self.openers):
                step = loader.name
                actual = loader.run(folder, opener, expected.generates, **self.options)
                difference = actual.difference(expected)
                if difference:
                    return f"{step}: {difference}"
        except Exception as error:  # a loader may raise anything
            if is_shortage(error):
                raise
            return f"{step}: {first_line(error):.300}"
        return None

    @torch.no_grad()
    def _pack(self, chosen: Mapping[Layer, Scheme]) -> tuple[PreTrainedModel, Behaviour]:
        """Rounds a small copy to the `chosen` schemes.

        Also returns the outputs that it should give: those of the model's own float code on the dequantized weights.
        """
        model = copy.deepcopy(self.model)
        packed = {}
        # Layers that a server fuses must share their per-tensor scale. One set of peaks for all layers ensures that.
        peaks = Peaks(max(_weight(model, layer).abs().max() for layer in chosen), torch.ones(()))
        for layer, scheme in chosen.items():
            if not scheme.is_float:
                weight = _weight(model, layer)
                matrix = round_to_nearest(weight, scheme, peaks=peaks)
                weight.copy_(matrix.dequantize())
                packed[layer.name] = Packed.of(matrix)
        expected = Behaviour.of(model)
        for block in model.get_submodule(self.structure.block_list) if self.rounds_cache else ():
            for attention in attention_modules(block).values():
                round_cache(attention, torch.ones(1), torch.ones(1))
        unfuse_experts(model)
        install(model, self.structure, packed)
        record_ties(model, self.structure)
        return model, expected

    def _save(self, model: PreTrainedModel, chosen: Mapping[Layer, Scheme], folder: Path) -> None:
        layout = layout_for(self.model, self.structure, self.names, self.origin, self.rules.runtime, 1, chosen)
        format = self.format.build(replace(layout, rounds_cache=self.rounds_cache))
        layers = {layer.name: layer for layer in chosen}
        state = SaveState(Origin(self.origin.name, None, self.config), self.names, layers, format, {})
        write_checkpoint(folder, state.quantized(model), format, self.code, SHARD_BYTES)


def _may_load(stock: Runtime, problem: Problem) -> bool:
    """Tells whether Transformers may load a plan for this problem."""
    packed = {unit.layers[0].special_case for unit in problem.budgeted}
    has_float_experts = any(unit.layers[0].expert and unit.float_reason for unit in problem.units)
    experts = {
        (unit.layers[0], scheme) for unit in problem.budgeted if unit.layers[0].expert for scheme in unit.options
    }
    if any(scheme.has_own_groups and stock.objection(layer, scheme) for layer, scheme in experts):
        return False
    return packed <= {None, *stock.special_cases} and not (has_float_experts and stock.needs_packed_experts)


def _like(model: PreTrainedModel, real: ModelStructure) -> ModelStructure:
    """Returns the small copy's structure.

    Its layers take their roles from the real model, so that the layers of both are grouped into the same units.
    """
    twins = {layer.name: layer for layer in real.layers}
    small = find_structure(model)
    if small.tied and not real.tied:
        head = model.get_submodule(small.head)
        small = untied(small, model)
        head.weight = torch.nn.Parameter(head.get_parameter("weight").clone())
    usual = {layer.name for layer in small.layers}
    small = with_towers(with_all_tables(small, model), model)
    small = replace(small, layers=tuple(layer for layer in small.layers if layer.name in usual or layer.name in twins))

    def taught(layer: Layer) -> Layer:
        twin = twins.get(layer.name, layer)
        return replace(layer, role=twin.role, float_reason=twin.float_reason, first_reader=twin.first_reader)

    return replace(small, layers=tuple(map(taught, small.layers)))


def _weight(model: PreTrainedModel, layer: Layer) -> torch.Tensor:
    """Returns a layer's weight as a [rows, columns] view of the model's own parameter."""
    if not layer.expert or not layer.fused_in:
        module = model.get_submodule(layer.name)
        return module.weight.T if isinstance(module, Conv1D) else module.weight
    experts = model.get_submodule(layer.expert.group)
    layout = layout_of(experts)
    split = layout.split(experts, experts.get_parameter) if layout else None
    assert split is not None
    return split.get_parameter(f"{layer.expert.projection}.weight")[layer.expert.index]


def _names(model: PreTrainedModel, real: KeyMapping) -> KeyMapping:
    """Maps the small copy's tensors to the names that they have in the real source's files.

    Those names may be in an older style than the ones that Transformers would save today.
    """
    state = model.state_dict()

    def cut(sources: Mapping[str, list[TensorInfo]]) -> dict[str, list[TensorInfo]]:
        return {
            key: [TensorInfo(tensors[0].key, tuple(state[key].shape), state[key].dtype)]
            for key, tensors in sources.items()
            if key in state
        }

    return KeyMapping(cut(real.direct), cut(real.merged), [])


def _towers(whole: PreTrainedModel, unloaded: Sequence[TensorInfo]) -> list[TensorInfo]:
    """Returns the tensors of the small copy's towers, under the real source's names.

    They are all zeros, since the rehearsal runs only text, which never passes through a tower.
    """
    state = whole.state_dict()
    towers: list[TensorInfo] = []
    for key, (real, *_) in map_keys(whole, {tensor.key: tensor for tensor in unloaded}).direct.items():
        assert isinstance(real, StoredTensor)
        shape = tuple(state[key].shape)
        zeros = partial(torch.zeros, shape, dtype=real.dtype)
        towers.append(TranslatedTensor(real.key, shape, real.dtype, real.file, zeros))
    return towers


def _opener(model: PreTrainedModel) -> Any:
    """Returns the class that users will load the model with."""
    autos = (
        (AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING),
        (AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    )
    return next((auto for auto, known in autos if known.get(type(model.config), None) is type(model)), type(model))
