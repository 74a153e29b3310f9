"""The rounding stage. Its results go to disk, and the model stays float until they are installed in it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from torch import Tensor

from hf_mixq.hf.data.sample import digest
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.memory import sizes_at_once
from hf_mixq.hf.model.offload import home_device, write_parameter
from hf_mixq.hf.model.passes import Walk
from hf_mixq.hf.model.replace import adjustable_vectors, install, unfuse_experts
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.nn.kv_cache import round_cache
from hf_mixq.hf.sources.released import ReleasedLayers
from hf_mixq.quant import ImportedImatrix, Packed, Scheme
from hf_mixq.quant.scheme import Packing
from hf_mixq.spec import MixqError
from hf_mixq.spec.settings import RoundingSettings
from hf_mixq.stages.allocation.plans import Plan
from hf_mixq.stages.calibration.statistics import Needs
from hf_mixq.stages.rounding.driver import Size, rounding
from hf_mixq.stages.rounding.results import Rounded, RoundedModel
from hf_mixq.stages.rounding.rounders import ROUNDERS
from hf_mixq.stages.rounding.rounders.rtn import Rounder, RoundingInputs
from hf_mixq.utils import grouped

_LAYOUT = 2  # raise it when finished blocks are stored in another way


def prepare_rounding(
    model: FloatModel, settings: RoundingSettings, imported: ImportedImatrix | None, keeps_vectors: bool
) -> RoundingInputs:
    """Returns the rounder's inputs, still without a measurement, and refuses a model that the rounder can't take.

    With `keeps_vectors`, no norm or bias may change.
    """
    ROUNDERS[settings.method].require_fit(model.runner, model.group)
    released = ReleasedLayers(model.structure, model.names).readers()
    if released and settings.method == "autoround":
        raise MixqError(
            f'rounding="autoround" would change the values of this {model.source.coding} model. Leave it out.'
        )
    scales_channels = settings.scales_channels and not released  # that would change the released values too
    adjusts = (settings.refines or scales_channels) and model.structure.predicts_tokens and not keeps_vectors
    vectors = adjustable_vectors(model.runner.model) if adjusts else frozenset()
    return RoundingInputs(None, imported, settings.seed, scales_channels, vectors, settings.rounds_cache, released)


def needs_calibration(settings: RoundingSettings, schemes: Iterable[Scheme]) -> bool:
    needs_peaks = settings.rounds_cache or any(scheme.has_input_scale for scheme in schemes)
    needs_statistics = ROUNDERS[settings.method].needs is not Needs.NOTHING and not settings.imatrix
    return settings.refines or needs_peaks or needs_statistics


def rounding_key(model: FloatModel, rounder: type[Rounder], inputs: RoundingInputs, plan: Plan) -> tuple[object, ...]:
    """Returns everything that decides the rounded weights. A killed run finds its finished blocks by this key."""
    measured = inputs.measurement
    text = measured and (
        measured.entry.folder.name,
        measured.entry.facts["rows"],
        digest(measured.added),
        measured.batch_size,
        measured.forward_batch_size,
        measured.weights,
    )
    settings = (inputs.seed, inputs.scales_channels, bool(inputs.vectors), inputs.rounds_cache)
    return _LAYOUT, text, inputs.imported and inputs.imported.digest, rounder.name, settings, plan.packed, model.group


def rounding_walks(sizes: Sequence[Size]) -> list[Walk[None]]:
    """Puts the sizes into teams that share a float stream, as far as memory allows. That changes no result."""

    def kind(size: Size) -> object:
        inputs = size.rounder.inputs
        # Scaling channels changes the float block, and in a different way for each size.
        return size if inputs.scales_channels else (type(size.rounder), id(inputs.measurement))

    walks = []
    for alike in grouped(sizes, kind).values():
        first = alike[0].rounder
        measured = first.inputs.measurement
        tokens = sum(map(len, measured.given)) if measured else 0
        most = min(first.group.gather(sizes_at_once(first.runner, tokens)))
        walks += [rounding(alike[start : start + most]) for start in range(0, len(alike), most)]
    return walks


def install_rounded(runner: Runner, results: RoundedModel, packing_for: Callable[[Scheme], Packing]) -> None:
    """Puts packed modules into the user's model, with the norms, biases and cache scales that belong to them."""
    for index in runner.structure.by_block:
        within = "" if index is None else runner.structure.block_name(index)
        layers: dict[str, Packed] = {}
        rounded = results.read(index)
        if index is not None:
            unfuse_experts(runner.model, within, rounded.errors)
        for key, vector in rounded.vectors.items():
            write_parameter(runner.model, key, vector)
        for name, scales in rounded.caches.items():
            attention = runner.model.get_submodule(name)
            round_cache(attention, *scales.to(home_device(attention)).split(1))
        for stack, packed in rounded.stacks:
            home = home_device(runner.model.get_submodule(stack.first.name))
            packed = packed.repacked(packing_for(packed.scheme)).map(partial(Tensor.to, device=home))
            by_name = Rounded([(stack, packed)]).layers
            # With offloading, even the codes may not fit in memory, so they stay mapped from the results.
            if home.type == "cpu" and not runner.offloaded:
                by_name = {name: layer.map(Tensor.clone) for name, layer in by_name.items()}
            layers |= by_name
        install(runner.model, runner.structure, layers, within)
    results.group.gather(None)  # a process that went on might delete its share of the results while another reads it
