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

from hf_mixq.api.job import Job
from hf_mixq.api.load import OUR_LOADER
from hf_mixq.formats.common.layout import Blueprint, layout_for
from hf_mixq.hf.isolation import Unfinished, is_shortage, isolated
from hf_mixq.hf.model.auto import has_own_code, opens_both_ways
from hf_mixq.hf.model.key_mapping import KeyMapping, map_keys
from hf_mixq.hf.model.miniature import NoMiniature, miniature, whole_miniature
from hf_mixq.hf.model.replace import install, record_ties, unfuse_experts
from hf_mixq.hf.model.structure import ModelStructure, find_structure, untied, with_all_tables, with_towers
from hf_mixq.hf.nn.kv_cache import attention_modules, round_cache
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.hf.trial import STOCK_LOADER, Behaviour, Loader
from hf_mixq.publish.save import SaveState, write_checkpoint
from hf_mixq.quant import FLOAT, WORD, Layer, Packed, Runtime, Scheme, round_to_nearest
from hf_mixq.quant.scheme import Peaks
from hf_mixq.spec import STOCK, MixqError, first_line
from hf_mixq.stages.allocation.plans import Problem
from hf_mixq.stages.allocation.units import Unit, group_layers
from hf_mixq.utils import StoredTensor, TensorInfo, scratch_path
from hf_mixq.utils.shards import SHARD_BYTES

_SECONDS = 600


@dataclass(frozen=True)
class RehearsalResult:
    fault: str | None = None
    # The kinds of layer that cause the fault, named as within a block (such as `mlp.down_proj`). With these left float,
    # the checkpoint would work.
    failing_kinds: tuple[str, ...] = ()
    loaders: tuple[str, ...] = ()  # the loaders that ran the small copy in the format that will be saved


def rehearsed(job: Job) -> tuple[str, ...]:
    """Refuses a model whose checkpoint would be wrong. Returns the loaders that ran its small copy."""
    job.model.group.on_main(lambda: job.format.require_installed(job.problem.schemes))
    outcome = job.model.group.on_main(lambda: rehearse(job))
    if not outcome.fault:
        return outcome.loaders
    ways_out = []
    if outcome.fault.startswith(STOCK_LOADER):
        ways_out.append('runtime="hf-mixq" works: it needs only our own loader.')
    if outcome.failing_kinds:
        flags = " ".join(f"--skip {kind}" for kind in outcome.failing_kinds)
        ways_out.append(f"To keep the failing layers float, pass {flags} (modules_to_not_convert=).")
    raise MixqError(
        f"A checkpoint of {type(job.prepared.model).__name__} for {job.problem.rules.runtime.name} would not work, "
        f"as a small copy shows. {outcome.fault.rstrip('.!')}. {' '.join(ways_out) or 'Use another runtime or format.'}"
    )


def rehearse(job: Job) -> RehearsalResult:
    runtime = job.problem.rules.runtime
    loader = job.format.loader()
    if loader and runtime.name == STOCK:  # the installed libraries may be too old for some schemes
        for objection in filter(None, map(loader.objection, job.problem.schemes)):
            raise MixqError(f'{objection}. Upgrade it, or quantize for runtime="vllm".')

    def run(folder: Path) -> RehearsalResult:
        try:
            return _Rehearsal(job, folder).run()
        except NoMiniature as error:
            # No small copy of this model can be built. That is no loss if it would only have run in our own packed
            # modules, since evaluation runs those anyway.
            if runtime.packs_embedding and not loader:
                return RehearsalResult()
            raise MixqError(f'{error}. runtime="hf-mixq" needs none') from error

    cache = job.model.cache.root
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


class _Rehearsal:
    def __init__(self, job: Job, folder: Path) -> None:
        torch.manual_seed(0)
        real = job.prepared
        self.job = job
        self.folder = folder
        self.rounds_cache = job.settings.rounding.rounds_cache
        self.model = miniature(real.model, real.structure, job.format.cutting(real.text_config))
        self.names = _names(self.model, real.names)
        self.config = dict(real.config)
        self.openers = [_opener(self.model)]
        whole = whole_miniature(self.model, real.config)
        if whole:  # the source is multimodal, so the small checkpoint gets small towers too
            self.names = replace(self.names, unloaded=_towers(whole, real.names.unloaded))
            self.openers = [AutoModelForCausalLM if opens_both_ways(real.config) else self.openers[0], _opener(whole)]
            for key in whole.config.sub_configs:
                part = getattr(whole.config, key)
                if part and key != "text_config":
                    self.config[key] = part.to_diff_dict()
        self.structure = _like(self.model, real.structure)
        self.rules = replace(job.problem.rules, tensor_parallel=1)
        # For each kind of layer, the schemes that the real run may give it. The inner dict is an ordered set.
        self.offered: dict[str, dict[Scheme, None]] = defaultdict(dict)
        for unit in job.problem.units:
            for kind in set(map(real.structure.kind, unit.layers)):
                self.offered[kind] |= dict.fromkeys(unit.packed_options)
        self.loaders = self._choose_loaders()
        layers = group_layers(self.structure.layers, self.rules.runtime)
        self.units = [Unit(name, tuple(group), ()) for name, group in layers.items()]

    def _choose_loaders(self) -> list[Loader]:
        """Returns the loaders to try, and adapts the rules and the offered schemes to them."""
        format = self.job.format
        runtime = self.rules.runtime
        if format.has_template:
            # Our loader opens no format that starts from a template. Such a format tries its own small copy in its own
            # runtime as it makes the template, and what is left to show here is that our modules can run its types.
            for schemes in filter(None, self.offered.values()):
                schemes[max(runtime.widths)] = None  # the others may need longer rows than the copy has
            return []
        loader = format.loader()
        stock = format.runtime(STOCK)
        if not loader or (stock and not _may_load(stock, self.job.problem)):
            return [OUR_LOADER]
        if stock:
            for kind, schemes in self.offered.items():  # an older library may lack some of the runtime's schemes
                self.offered[kind] = {scheme: None for scheme in schemes if not loader.objection(scheme)} or schemes
            # If the final plan stays within Transformers' limits, the model card will say that it loads there. So the
            # small copy is held to those limits as well, and is tried in Transformers too.
            limits = {
                key: getattr(stock, key) for key in ("needs_packed_experts", "asymmetric_experts", "embedding_bits")
            }
            runtime = replace(runtime, uniform_experts=runtime.uniform_experts or stock.uniform_experts, **limits)
            self.rules = replace(self.rules, runtime=runtime)
        return [OUR_LOADER, loader]

    def run(self) -> RehearsalResult:
        """Runs the rehearsal. If Transformers fails on a quantized KV cache, runs it again with only our loader.

        Transformers reads the cache's scales for fewer models than vLLM does. So with such a cache, a failure in
        Transformers counts only if that is the target runtime.
        """
        outcome = self._run()
        if (outcome.fault or "").startswith(STOCK_LOADER) and self.rounds_cache and self.rules.runtime.name != STOCK:
            self.loaders = [OUR_LOADER]
            return self._run()
        return outcome

    def _run(self) -> RehearsalResult:
        kinds = {self._kinds(unit) for unit in self.units if not self._scheme(unit, 0).is_float}
        fault = self._fault(kinds) if kinds else None
        if not fault:
            return RehearsalResult(loaders=tuple(loader.name for loader in self.loaders if kinds))
        sound = {kind for kind in kinds if not self._fault({kind})}
        has_sound_blocks = any(self._kinds(unit) in sound and unit.in_block for unit in self.units)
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
        """Tries the small copy with only these kinds of layer packed, and the experts if the runtime needs that."""
        chosen: dict[Layer, Scheme] = {}
        for turn, unit in enumerate(self.units):
            is_packed = self._kinds(unit) in kinds or (
                unit.layers[0].expert and self.rules.runtime.needs_packed_experts
            )
            chosen |= dict.fromkeys(unit.layers, self._scheme(unit, turn) if is_packed else FLOAT)
        return isolated(partial(self._attempt, chosen), _SECONDS)

    def _attempt(self, chosen: Mapping[Layer, Scheme]) -> str | None:
        trusts_code = self.job.settings.loading.trust_remote_code or has_own_code(self.job.prepared.model)
        step = "Packing"
        try:
            model, expected = self._pack(chosen)
            if not self.loaders:
                difference = Behaviour.of(model, expected.generates).difference(expected)
                return difference and f"{step}: {difference}"
            step = "Saving"
            folder = self._save(model, chosen)
            for loader, opener in itertools.product(self.loaders, self.openers):
                step = loader.name
                actual = loader.run(folder, opener, expected.generates, trust_remote_code=trusts_code)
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
        reference = copy.deepcopy(self.model)
        # The two copies share their parameters, so a weight that is changed in one of them changes in the other too.
        model = copy.deepcopy(reference, {id(parameter): parameter for parameter in reference.parameters()})
        unfuse_experts(model)
        weights = {layer: _weight(model, layer) for layer, scheme in chosen.items() if not scheme.is_float}
        # Layers that a server fuses must share their per-tensor scale. One set of peaks for all layers ensures that.
        peaks = Peaks(max(weight.abs().max() for weight in weights.values()), torch.ones(()))
        packed = {}
        for layer, weight in weights.items():
            matrix = round_to_nearest(weight, chosen[layer], peaks=peaks)
            weight.copy_(matrix.dequantize())
            packed[layer.name] = Packed.of(matrix)
        if self.rounds_cache:
            for attention in attention_modules(model.get_submodule(self.structure.block_list)).values():
                round_cache(attention, torch.ones(1), torch.ones(1))
        install(model, self.structure, packed)
        record_ties(model, self.structure)
        return model, Behaviour.of(reference)

    def _save(self, model: PreTrainedModel, chosen: Mapping[Layer, Scheme]) -> Path:
        origin = self.job.model.source.origin
        layout = layout_for(
            Blueprint(self.model, self.structure, self.names, origin.config), self.rules.runtime, 1, chosen
        )
        format = self.job.format.build(replace(layout, rounds_cache=self.rounds_cache))
        layers = {layer.name: layer for layer in chosen}
        state = SaveState(Origin(origin.name, None, self.config), self.names, layers, format, {})
        code = {name: data for name, data in origin.side_files.items() if name.endswith(".py")}
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        write_checkpoint(folder, state.quantized(model), format, code, SHARD_BYTES)
        return folder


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

    return small.map(taught)


def _weight(model: PreTrainedModel, layer: Layer) -> torch.Tensor:
    """Returns a layer's weight as a [rows, columns] view of the model's own parameter."""
    module = model.get_submodule(layer.name)
    return module.weight.T if isinstance(module, Conv1D) else module.weight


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
        towers.append(replace(real, shape=shape, values=zeros))
    return towers


def _opener(model: PreTrainedModel) -> Any:
    """Returns the class that users will load the model with."""
    autos = (
        (AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING),
        (AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    )
    return next((auto for auto, known in autos if known.get(type(model.config), None) is type(model)), type(model))
