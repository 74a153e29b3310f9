"""Converts a checkpoint to another format with its values unchanged: one format reads them, and the other writes."""

from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import torch

from hf_mixq.api.load import load
from hf_mixq.formats import FORMATS, open_safetensors
from hf_mixq.formats.common.check import block_lists_of, verdict_on
from hf_mixq.formats.common.expected import Expected, expect
from hf_mixq.formats.common.format import Format, Prepared
from hf_mixq.formats.common.layout import ModelLayout, layout_for, unknown_layout
from hf_mixq.formats.common.safetensors_checkpoint import SafetensorsCheckpoint
from hf_mixq.hf.float_model import FloatModel, encoder_for, with_pooling
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.key_mapping import KeyMapping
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
from hf_mixq.quant import FLOAT, Runtime, Scheme
from hf_mixq.quant.ranges import Ranges, needs_bfloat16, widest
from hf_mixq.spec import OWN, Figures, MixqError, Summary, listing
from hf_mixq.spec.names import EXPORT_FORMATS
from hf_mixq.spec.reports import Requirements
from hf_mixq.spec.settings import LoadingSettings
from hf_mixq.stages.calibration.forward import measure_ranges, own_samples
from hf_mixq.utils import ProcessGroup, TensorInfo, cache_root, read_text, scratch_path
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
    remedy = f"Quantize the float model with --runtime {runtimes[0].name} --format {name}."
    model = replace(checkpoint.model, reports=read_reports(source))
    schemes = {key: exact for key, scheme in model.schemes.items() if (exact := kind.exact_scheme(scheme))}
    inexact = [f"{key} ({scheme})" for key, scheme in model.schemes.items() if key not in schemes]
    if inexact:
        others = [other for other in EXPORT_FORMATS if all(map(FORMATS[other].exact_scheme, model.schemes.values()))]
        flags = " or ".join(f"--format {other}" for other in others if other != checkpoint.format.name)
        way_out = f"Export it with {flags}, or quantize" if flags else "Quantize"
        raise MixqError(
            f"The {name} format can't hold the values of {listing(inexact, 3)}. "
            f"{way_out}{remedy.removeprefix('Quantize')}"
        )
    if base and base.is_file() and model.reports and model.reports.summary.get("changed_vectors"):
        raise MixqError(f'{source} was made with effort="best", which changes norms, so {base} lacks them. {remedy}')

    with scratch_path(cache_root(None), output) as scratch:
        expected = expect(checkpoint)
        if expected is None and kind.is_translated:
            raise MixqError(f"{source} can't be exported: Transformers doesn't know its architecture.")
        is_unmeasured = "large_activations" not in (read_summary(source) or {})
        needs_float = kind.has_template or (kind.has_own_models and is_unmeasured)
        opened = _as_float(checkpoint, scratch) if needs_float else None
        ranges = _ranges(checkpoint, opened)
        layout, prepared = _lay_out(checkpoint, expected, kind, schemes, runtimes[0], base, opened)
        layout = _within_ranges(layout, ranges)
        misfits = [list(runtime.misfits(layout.layers)) for runtime in runtimes]
        if all(misfits):
            fewest = min(misfits, key=len)
            raise MixqError(f"These layers don't fit the {name} format: {listing(fewest, 3)}. {remedy}")
        layout = replace(layout, runtime=runtimes[misfits.index([])])
        format = prepared.build(layout) if prepared else kind.build(layout)

        schemes |= {
            layout.stored_names[layer.name]: scheme for layer, scheme in layout.layers.items() if not scheme.is_float
        }
        widened = sum(schemes[key].bits > scheme.bits for key, scheme in model.schemes.items())
        dropped = expected.unused - {info.key for info in prepared.names.unloaded} if expected and prepared else set()
        model = replace(
            model,
            config=edited_config(expected.model, model.config) if expected else model.config,
            layers={key: layer.recoded(schemes[key]) for key, layer in model.layers.items()},
            floats={key: tensor for key, tensor in model.floats.items() if key not in dropped},
        )
        text = expected.model.config.get_text_config() if expected else SimpleNamespace(**model.config)
        needs = format.requirements(layout, model, text, ())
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


def _origin(checkpoint: SafetensorsCheckpoint) -> Origin:
    summary = read_summary(checkpoint.folder)
    return Origin(summary["base_model"] if summary else checkpoint.folder.resolve().name, None, dict(checkpoint.config))


def _as_float(checkpoint: SafetensorsCheckpoint, scratch: Path) -> FloatModel:
    model = load(checkpoint.folder, dtype="auto").dequantize()
    tensors = {key: TensorInfo(key, tuple(tensor.shape), tensor.dtype) for key, tensor in model.state_dict().items()}
    saved = Origin.of(checkpoint.folder)
    runner = Runner(model, with_pooling(find_structure(model), model, saved), ActivationCache())
    source = WeightSource(_origin(checkpoint), tensors)
    cache = ModelCache(scratch, "export")
    return FloatModel(
        runner, source, KeyMapping({}, {}, []), saved.side_files, cache, ProcessGroup(), saved.tokenizer(False)
    )


def _ranges(checkpoint: SafetensorsCheckpoint, opened: FloatModel | None) -> Ranges:
    """Returns the ranges of the unusually large activations, as recorded when the checkpoint was quantized.

    Older checkpoints and those of other tools have no such record. Their ranges are measured now on `opened`, the
    dequantized model, if it is given.
    """
    recorded = (read_summary(checkpoint.folder) or {}).get("large_activations")
    if recorded is not None or opened is None:
        return widest(recorded or {})
    runner = opened.runner
    length = min(_SAMPLE_TOKENS, runner.context or _SAMPLE_TOKENS)
    encoder = encoder_for(runner, Origin.of(checkpoint.folder), LoadingSettings(None, False, None), length)
    return measure_ranges(opened, own_samples(encoder))


def _within_ranges(layout: ModelLayout, ranges: Ranges) -> ModelLayout:
    """Moves each layer whose kernel would overflow to the format's widest type, which holds the same values."""
    runtime = layout.runtime
    overflowing = {
        layer.storage.unit
        for layer, scheme in layout.layers.items()
        if layer.storage and layer.module_name in ranges and runtime.overflows(scheme, ranges[layer.module_name])
    }
    layers = {
        layer: max(runtime.widths) if layer.storage and layer.storage.unit in overflowing else scheme
        for layer, scheme in layout.layers.items()
    }
    return replace(layout, layers=layers, needs_bfloat16=needs_bfloat16(ranges))


def _lay_out(
    checkpoint: SafetensorsCheckpoint,
    expected: Expected | None,
    kind: type[Format],
    schemes: Mapping[str, Scheme],
    runtime: Runtime,
    base: Path | None,
    opened: FloatModel | None,
) -> tuple[ModelLayout, Prepared | None]:
    model = checkpoint.model
    origin = _origin(checkpoint)
    ways = checkpoint.format.provenance.get("tensor_parallel", 1) if runtime.server else 1
    shapes = {key: tensor.shape for key, tensor in model.floats.items()}
    shapes |= {f"{key}.weight": layer.size for key, layer in model.layers.items()}
    # Every tensor is described as fp16, which is the type of the checkpoint's scales.
    tensors = {key: TensorInfo(key, shape, torch.float16) for key, shape in shapes.items()}
    if expected is None:
        return unknown_layout(origin, runtime, ways, block_lists_of(model), schemes, shapes), None
    owners = {key.removesuffix(".weight") for key in tensors if key.endswith(".weight")}
    stored = {layer.name: key for key in sorted(owners) if (layer := expected.layer(key))}
    direct = {expected.loaded(key): [tensor] for key, tensor in tensors.items() if key not in expected.unused}
    direct |= {f"{loaded}.weight": [tensors[f"{key}.weight"]] for loaded, key in stored.items()}
    unloaded = [checkpoint.stored.get(key, tensors[key]) for key in sorted(expected.unused & model.floats.keys())]
    names = KeyMapping(direct, {}, [tensor for tensor in unloaded if tensor.key.rpartition(".")[0] not in schemes])
    # A template's tensors are matched to the model's layers by their values, which takes the weights.
    if opened and kind.has_template:
        rounded = [loaded for loaded, key in stored.items() if key in schemes]
        prepared = kind.prepare(replace(opened, names=names), base, rounded)
    else:
        prepared = kind.outline(expected.model, find_structure(expected.model), names, model.config)
    layers = {layer: schemes.get(stored.get(layer.name, ""), FLOAT) for layer in prepared.structure.layers}
    by_tensor: dict[str, Scheme] = {}  # layers that share a tensor take the widest of their schemes
    for layer, scheme in sorted(layers.items(), key=itemgetter(1)):
        if layer.storage and not scheme.is_float:
            by_tensor[layer.storage.unit] = scheme
    layers |= {
        layer: by_tensor[layer.storage.unit]
        for layer, scheme in layers.items()
        if layer.storage and not scheme.is_float
    }
    layout = layout_for(expected.model, prepared.structure, prepared.names, origin, runtime, ways, layers)
    # `schemes` may name layers that the layout lacks, since other tools also pack the layers of towers.
    return replace(layout, schemes={**layout.schemes, **schemes}), prepared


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
