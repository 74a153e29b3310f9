"""Converts a checkpoint to another format with its values unchanged: one format reads them, and the other writes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from hf_mixq.api.load import load
from hf_mixq.formats import FORMATS, open_safetensors
from hf_mixq.formats.common.check import verdict_on
from hf_mixq.formats.common.expected import Expected
from hf_mixq.formats.common.format import Format, Prepared
from hf_mixq.formats.common.layout import Blueprint, layout_for, unknown_layout
from hf_mixq.formats.common.safetensors_checkpoint import SafetensorsCheckpoint
from hf_mixq.hf.float_model import FloatModel, encoder_for, with_pooling
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.key_mapping import KeyMapping
from hf_mixq.hf.model.passes import together
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.saved_config import edited_config
from hf_mixq.hf.sources.origin import Origin, WeightSource
from hf_mixq.hf.sources.side_files import CARD, CONFIG
from hf_mixq.publish.card import render_card
from hf_mixq.publish.card_merge import merge_cards, with_tags
from hf_mixq.publish.output import kept_files, new_checkpoint, require_output
from hf_mixq.publish.provenance import read_reports, read_summary
from hf_mixq.publish.record import checkpoint_files, is_weights
from hf_mixq.publish.reports import report_files, size_figures
from hf_mixq.publish.save import write_checkpoint
from hf_mixq.quant import FLOAT, Layer, QuantizedModel, Runtime, Scheme
from hf_mixq.quant.ranges import Ranges, needs_bfloat16, widest
from hf_mixq.spec import OWN, Figures, MixqError, Summary, listing
from hf_mixq.spec.names import EXPORT_FORMATS
from hf_mixq.spec.reports import Requirements
from hf_mixq.spec.settings import LoadingSettings
from hf_mixq.stages.calibration.forward import measure_ranges, own_samples
from hf_mixq.utils import ProcessGroup, TensorInfo, cache_root, grouped, read_text, scratch_path
from hf_mixq.utils.cache_index import ModelCache

_SAMPLE_TOKENS = 512


@torch.no_grad()
def export(source: Path, output: Path, name: str, overwrite: bool = False, base: Path | None = None) -> Figures:
    """Writes `source` in the format `name`. `base` is a file that the format starts from, if it needs one."""
    checkpoint = open_safetensors(source)
    kind = FORMATS[name]
    require_output(output, [source], overwrite)
    if checkpoint.format.name == name:
        raise MixqError(f"{source} is in the {name} format already.")
    if checkpoint.format.rounds_cache:
        raise MixqError(
            f"{source} has scales for an FP8 KV cache, which the {name} format can't hold. Quantize for it."
        )
    faults = verdict_on(checkpoint, OWN, 1).faults
    if faults:
        raise MixqError(f"{source} can't be exported: {listing(faults, 2)}.")
    runtimes = [
        runtime for runtime in kind.runtimes if runtime.name != OWN and kind.export_runtime in (None, runtime.name)
    ]
    remedy = f"the float model with --runtime {runtimes[0].name} --format {name}."
    stored = replace(checkpoint.model, reports=read_reports(source))
    schemes = _exact_schemes(checkpoint, kind, remedy)
    summary = read_summary(source) or {}
    if base and base.is_file() and summary.get("changed_vectors"):
        raise MixqError(
            f'{source} was made with effort="best", which changes norms, so {base} lacks them. Quantize {remedy}'
        )
    expected = checkpoint.expected
    if expected is None and kind.is_translated:
        raise MixqError(f"{source} can't be exported: Transformers doesn't know its architecture.")
    ways = checkpoint.format.provenance.get("tensor_parallel", 1) if runtimes[0].server else 1
    with scratch_path(cache_root(None), output) as scratch:
        # Older checkpoints and those of other tools have no record of their unusually large activations.
        recorded = summary.get("large_activations")
        needs_float = kind.has_template or (kind.has_own_models and recorded is None)
        opened = _as_float(source, summary, scratch) if needs_float else None
        ranges = _measured_ranges(opened, source) if opened and recorded is None else widest(recorded or {})
        if expected:
            prepared, layers = _prepare(checkpoint, expected, kind, schemes, base, opened)
            layout = layout_for(prepared, runtimes[0], ways, _by_whole_tensors(layers, runtimes[0], ranges))
            # `schemes` may name layers that the layout lacks, since other tools also pack the layers of towers.
            layout = replace(layout, schemes={**layout.schemes, **schemes})
            build = prepared.build
            dropped = expected.unused - {tensor.key for tensor in prepared.names.unloaded}
            floats = {key: tensor for key, tensor in stored.floats.items() if key not in dropped}
            stored = replace(stored, config=edited_config(expected.model, stored.config), floats=floats)
        else:
            layout = unknown_layout(_recoded(stored, schemes), runtimes[0], ways)
            build = kind.build
        misfits = [list(runtime.misfits(layout.layers)) for runtime in runtimes]
        if all(misfits):
            fewest = min(misfits, key=len)
            raise MixqError(f"These layers don't fit the {name} format: {listing(fewest, 3)}. Quantize {remedy}")
        layout = replace(layout, runtime=runtimes[misfits.index([])], needs_bfloat16=needs_bfloat16(ranges))
        format = build(layout)
        schemes |= layout.packed_as_stored
        widened = sum(schemes[key].bits > scheme.bits for key, scheme in stored.schemes.items())
        model = _recoded(stored, schemes)
        needs = format.requirements(layout, model, ())
        record = checkpoint_files(source)
        files = {file: (source / file).read_bytes() for file in record.files if not is_weights(file) and file != CONFIG}
        if model.reports:
            _amend(model.reports.summary, name, *format.size(model), needs, widened)
            model.reports.summary.setdefault("remote_code", expected is None)
            old = files.get(CARD, b"").decode(errors="replace")
            files |= report_files(model.reports) | {CARD: merge_cards(render_card(model, format, files), old).encode()}
        elif CARD in files:  # another tool wrote this card, so it only gets our tags
            files[CARD] = with_tags(read_text(source / CARD), format.tags).encode()
        with new_checkpoint(output, overwrite, record) as draft:
            write_checkpoint(draft, model, format, kept_files(kind, files), format.shard_bytes)
            weights = (path for path in draft.iterdir() if is_weights(path.name) and path.suffix != ".json")
            size = sum(path.stat().st_size for path in weights)
    return {"widened_layers": widened, "file_bytes": size, "loads_in": ", ".join(needs["runtimes"])}


def _exact_schemes(checkpoint: SafetensorsCheckpoint, kind: type[Format], remedy: str) -> dict[str, Scheme]:
    """Returns, for each packed layer, the scheme of the format `kind` that holds its values."""
    stored = checkpoint.model.schemes
    schemes = {key: exact for key, scheme in stored.items() if (exact := kind.exact_scheme(scheme))}
    inexact = [f"{key} ({scheme})" for key, scheme in stored.items() if key not in schemes]
    if not inexact:
        return schemes
    others = [other for other in EXPORT_FORMATS if all(map(FORMATS[other].exact_scheme, stored.values()))]
    flags = " or ".join(f"--format {other}" for other in others if other != checkpoint.format.name)
    way_out = f"Export it with {flags}, or quantize" if flags else "Quantize"
    raise MixqError(f"The {kind.name} format can't hold the values of {listing(inexact, 3)}. {way_out} {remedy}")


def _recoded(model: QuantizedModel, schemes: Mapping[str, Scheme]) -> QuantizedModel:
    return replace(model, layers={key: layer.recoded(schemes[key]) for key, layer in model.layers.items()})


def _as_float(source: Path, summary: Summary, scratch: Path) -> FloatModel:
    """Opens a checkpoint as a float model, with its dequantized values."""
    model = load(source, dtype="auto").dequantize()
    tensors = {key: TensorInfo(key, tuple(tensor.shape), tensor.dtype) for key, tensor in model.state_dict().items()}
    saved = Origin.of(source)
    runner = Runner(model, with_pooling(find_structure(model), model, saved), ActivationCache())
    weights = WeightSource(Origin(summary.get("base_model", source.resolve().name), None, saved.config), tensors)
    cache = ModelCache(scratch, "export")
    return FloatModel(
        runner, weights, KeyMapping({}, {}, []), saved.side_files, cache, ProcessGroup(), saved.tokenizer(False)
    )


def _measured_ranges(opened: FloatModel, source: Path) -> Ranges:
    length = min(_SAMPLE_TOKENS, opened.runner.context or _SAMPLE_TOKENS)
    encoder = encoder_for(opened.runner, Origin.of(source), LoadingSettings(None, False, None), length)
    return together(opened.runner, "Measuring ranges", measure_ranges(opened, own_samples(encoder)))[0]


def _prepare(
    checkpoint: SafetensorsCheckpoint,
    expected: Expected,
    kind: type[Format],
    schemes: Mapping[str, Scheme],
    base: Path | None,
    opened: FloatModel | None,
) -> tuple[Prepared, dict[Layer, Scheme]]:
    """Prepares the checkpoint's model for the format `kind`, and gives each layer the scheme of its stored name."""
    model = checkpoint.model
    shapes = {key: tensor.shape for key, tensor in model.floats.items()}
    shapes |= {f"{key}.weight": layer.size for key, layer in model.layers.items()}
    direct = {}
    unloaded = []
    packed = {}
    for key, shape in sorted(shapes.items()):
        # Every tensor is described as fp16, which is the type of the checkpoint's scales.
        tensor = TensorInfo(key, shape, torch.float16)
        owner = key.removesuffix(".weight")
        if key not in expected.unused:
            direct[expected.loaded(key)] = [tensor]
        elif key in model.floats and key.rpartition(".")[0] not in schemes:
            unloaded.append(checkpoint.stored.get(key, tensor))
        layer = expected.layer(owner) if owner != key else None
        if layer:
            direct[f"{layer.name}.weight"] = [tensor]
            if owner in schemes:
                packed[layer.name] = schemes[owner]
    names = KeyMapping(direct, {}, unloaded)
    # A template's tensors are matched to the model's layers by their values, which takes the weights.
    if opened and kind.has_template:
        prepared = kind.prepare(replace(opened, names=names), base, packed)
    else:
        prepared = kind.outline(Blueprint(expected.model, find_structure(expected.model), names, model.config))
    return prepared, {layer: packed.get(layer.name, FLOAT) for layer in prepared.structure.layers}


def _by_whole_tensors(layers: dict[Layer, Scheme], runtime: Runtime, ranges: Ranges) -> dict[Layer, Scheme]:
    """Gives the layers that share a tensor the widest of their schemes.

    If that scheme's kernel would overflow, they get the format's widest type, which holds the same values.
    """
    tensors = {layer: layer.storage.unit for layer, scheme in layers.items() if layer.storage and not scheme.is_float}
    widened = dict(layers)
    for sharing in grouped(tensors, tensors.get).values():
        scheme = max(layers[layer] for layer in sharing)
        if any(
            runtime.overflows(scheme, ranges[layer.module_name]) for layer in sharing if layer.module_name in ranges
        ):
            scheme = max(runtime.widths)
        widened |= dict.fromkeys(sharing, scheme)
    return widened


def _amend(summary: Summary, name: str, nbytes: int, weights: int | None, needs: Requirements, widened: int) -> None:
    """Updates the report's summary to describe the export.

    `weights` is the number of weights in the export if its format leaves some tensors out, and otherwise None.
    """
    growth = nbytes - summary["result_bytes"]
    weights_before = 8 * summary["result_bytes"] / summary["whole_file_bpw"]
    weights_now = weights or weights_before
    source_bytes = round(summary["source_bytes"] * min(weights_now / weights_before, 1))
    summary |= size_figures(source_bytes, nbytes, weights_now)
    if serving := summary.get("serving"):
        serving["total_bytes"] += growth
    if uniform := summary.get("uniform"):
        uniform["added_bytes"] -= growth
    summary["command"] = f"{summary.get('command', '')}\nhf-mixq export quantized --format {name} -o {name}".lstrip()
    summary["requirements"] = needs
    summary["exported"] = {"format": name, "widened_layers": widened}
