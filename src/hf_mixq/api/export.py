"""Writes a checkpoint's very values in another format: one format reads them, and the other writes them."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import torch

from hf_mixq.api.load import load
from hf_mixq.formats import FORMATS, open_checkpoint
from hf_mixq.formats.common.check import block_lists_of, requirements, verdict_on
from hf_mixq.formats.common.checkpoint import Checkpoint, Expected, expect
from hf_mixq.formats.common.format import Format, Prepared
from hf_mixq.formats.common.layout import ModelLayout, layout_for, unknown_layout
from hf_mixq.hf.float_model import FloatModel, with_pooling
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.key_mapping import KeyMapping
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure
from hf_mixq.hf.saved_config import edited_config
from hf_mixq.hf.sources.origin import Origin, WeightSource
from hf_mixq.hf.sources.side_files import CARD, CONFIG
from hf_mixq.publish.card import render_card
from hf_mixq.publish.card_merge import merge_cards, with_tags
from hf_mixq.publish.output import new_checkpoint, require_output
from hf_mixq.publish.provenance import read_reports, read_summary
from hf_mixq.publish.record import checkpoint_files, is_weights
from hf_mixq.publish.reports import report_files, size_figures
from hf_mixq.publish.save import kept_files, write_checkpoint
from hf_mixq.quant import FLOAT, Runtime, Scheme
from hf_mixq.utils import ProcessGroup, TensorInfo, cache_root, read_text, scratch_path
from hf_mixq_spec import OWN, Figures, MixqError, Summary, listing
from hf_mixq_spec.reports import Requirements


@torch.no_grad()
def export(source: Path, output: Path, name: str, overwrite: bool = False, base: Path | None = None) -> Figures:
    """`base` is a file that the format starts from, if it needs one."""
    checkpoint, kind = open_checkpoint(source), FORMATS[name]
    require_output(output, [source], overwrite)
    if checkpoint.format.name == name:
        raise MixqError(f"{source} is in the {name} format already.")
    if checkpoint.format.rounds_cache:
        raise MixqError(
            f"{source} has scales for an FP8 KV cache, which the {name} format can't hold. Quantize for it."
        )
    if faults := verdict_on(checkpoint, OWN, 1).faults:
        raise MixqError(f"{source} can't be exported: {listing(faults, 2)}.")
    runtimes = [one for one in kind.runtimes if one.name != OWN and kind.export_runtime in (None, one.name)]
    remedy = f"Quantize the float model with --runtime {runtimes[0].name} --format {name}."
    model = replace(checkpoint.model, reports=read_reports(source))
    schemes = {key: exact for key, scheme in model.schemes.items() if (exact := kind.exact_scheme(scheme))}
    if odd := [f"{key} ({scheme})" for key, scheme in model.schemes.items() if key not in schemes]:
        raise MixqError(f"The {name} format can't hold the values of {listing(odd, 3)}. {remedy}")
    if base and base.is_file() and model.reports and model.reports.summary.get("changed_vectors"):
        raise MixqError(f'{source} was made with effort="best", which changes norms, so {base} lacks them. {remedy}')

    with scratch_path(cache_root(None), output) if kind.is_single_file else nullcontext(Path()) as scratch:
        expected = expect(checkpoint)
        if expected is None and kind.is_translated:
            raise MixqError(f"{source} can't be exported: Transformers doesn't know its architecture.")
        layout, prepared = _lay_out(checkpoint, expected, kind, schemes, runtimes[0], base, scratch)
        misfits = [list(runtime.misfits(layout.layers)) for runtime in runtimes]
        if all(misfits):
            fewest = min(misfits, key=len)
            raise MixqError(f"These layers don't fit the {name} format: {listing(fewest, 3)}. {remedy}")
        layout = replace(layout, runtime=runtimes[misfits.index([])])
        format = prepared.build(layout) if prepared else kind.build(layout)

        schemes |= {layout.stored_names[layer.name]: one for layer, one in layout.layers.items() if not one.is_float}
        widened = sum(schemes[key].bits > scheme.bits for key, scheme in model.schemes.items())
        dropped = expected.unused - {one.key for one in prepared.names.unloaded} if expected and prepared else set()
        model = replace(
            model,
            config=edited_config(expected.model, model.config) if expected else model.config,
            layers={key: layer.recoded(schemes[key]) for key, layer in model.layers.items()},
            floats={key: one for key, one in model.floats.items() if key not in dropped},
        )
        text = expected.model.config.get_text_config() if expected else SimpleNamespace(**model.config)
        needs, record = requirements(format, layout, model, text, ()), checkpoint_files(source)
        files = {one: (source / one).read_bytes() for one in record.files if not is_weights(one) and one != CONFIG}
        if model.reports:
            _amend(model.reports.summary, name, *format.size(model), needs, widened)
            model.reports.summary.setdefault("remote_code", expected is None)
            old = files.get(CARD, b"").decode(errors="replace")
            files |= report_files(model.reports) | {CARD: merge_cards(render_card(model, format, files), old).encode()}
        elif CARD in files:  # another tool's
            files[CARD] = with_tags(read_text(source / CARD), format.tags).encode()
        with new_checkpoint(output, overwrite, record) as draft:
            write_checkpoint(draft, model, format, kept_files(kind, files), format.shard_bytes)
            weights = (path for path in draft.iterdir() if is_weights(path.name) and path.suffix != ".json")
            size = sum(path.stat().st_size for path in weights)
    return {"widened_layers": widened, "file_bytes": size, "loads_in": ", ".join(needs["runtimes"])}


def _lay_out(
    checkpoint: Checkpoint,
    expected: Expected | None,
    kind: type[Format],
    schemes: Mapping[str, Scheme],
    runtime: Runtime,
    base: Path | None,
    scratch: Path,
) -> tuple[ModelLayout, Prepared | None]:
    model, summary = checkpoint.model, read_summary(checkpoint.folder)
    origin = Origin(summary["base_model"] if summary else checkpoint.folder.resolve().name, None, dict(model.config))
    ways = checkpoint.format.provenance.get("tensor_parallel", 1) if runtime.server else 1
    shapes = {key: one.shape for key, one in model.floats.items()}
    shapes |= {f"{key}.weight": layer.size for key, layer in model.layers.items()}
    tensors = {key: TensorInfo(key, shape, torch.float16) for key, shape in shapes.items()}  # as the scales are
    if expected is None:
        return unknown_layout(origin, runtime, ways, block_lists_of(model), schemes, shapes), None
    owners = {key.removesuffix(".weight") for key in tensors if key.endswith(".weight")}
    stored = {layer.name: key for key in sorted(owners) if (layer := expected.layer(key))}
    direct = {expected.loaded(key): [one] for key, one in tensors.items() if key not in expected.unused}
    direct |= {f"{loaded}.weight": [tensors[f"{key}.weight"]] for loaded, key in stored.items()}
    unloaded = [checkpoint.stored.get(key, tensors[key]) for key in sorted(expected.unused & model.floats.keys())]
    names = KeyMapping(direct, {}, [one for one in unloaded if one.key.rpartition(".")[0] not in schemes])
    if kind.is_single_file:  # it finds each row's place by its values
        floats = load(checkpoint.folder, dtype="auto").dequantize()
        held = {key: TensorInfo(key, tuple(one.shape), one.dtype) for key, one in floats.state_dict().items()}
        saved, source = Origin.of(checkpoint.folder), WeightSource(origin, held)
        runner = Runner(floats, with_pooling(find_structure(floats), floats, saved), ActivationCache())
        opened = FloatModel(
            runner, source, names, saved.side_files, "", scratch, ProcessGroup(), saved.tokenizer(False)
        )
        prepared = kind.prepare(opened, base, [loaded for loaded, key in stored.items() if key in schemes])
    else:
        prepared = kind.outline(expected.model, find_structure(expected.model), names, model.config)
    layers = {layer: schemes.get(stored.get(layer.name, ""), FLOAT) for layer in prepared.structure.layers}
    widest: dict[str, Scheme] = {}  # layers that share a tensor take the widest of their schemes
    for layer, scheme in sorted(layers.items(), key=itemgetter(1)):
        widest |= {layer.storage.unit: scheme} if layer.storage and not scheme.is_float else {}
    layers |= {one: widest[one.storage.unit] for one, own in layers.items() if one.storage and not own.is_float}
    layout = layout_for(expected.model, prepared.structure, prepared.names, origin, runtime, ways, layers)
    return replace(layout, schemes={**layout.schemes, **schemes}), prepared  # other tools pack towers too


def _amend(summary: Summary, name: str, nbytes: int, weights: int | None, needs: Requirements, widened: int) -> None:
    """`weights` is how many the export holds, if it leaves some out."""
    growth, before = nbytes - summary["result_bytes"], 8 * summary["result_bytes"] / summary["whole_file_bpw"]
    summary |= size_figures(
        round(summary["source_bytes"] * min((weights or before) / before, 1)), nbytes, weights or before
    )
    if serving := summary.get("serving"):
        serving["total_bytes"] += growth
    if uniform := summary.get("uniform"):
        uniform["added_bytes"] -= growth
    summary["command"] = f"{summary.get('command', '')}\nhf-mixq export quantized --format {name} -o {name}".lstrip()
    summary["requirements"], summary["exported"] = needs, {"format": name, "widened_layers": widened}
