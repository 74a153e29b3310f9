"""Measures saved checkpoints, ours or other tools', against the float model that they were made from.

That model, the base, runs only once for all of them.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_mixq.api.load import ForeignFormat, load
from hf_mixq.formats import ModelFile, format_of
from hf_mixq.hf.float_model import encoder_for, fitted_length, with_pooling
from hf_mixq.hf.identity import weights_digest
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.auto import auto_class, explained, open_model, read_config
from hf_mixq.hf.model.offload import read_parameters
from hf_mixq.hf.model.runnable import in_fp32
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure, outline
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.loading import base_of, open_source
from hf_mixq.hf.sources.origin import coding_of, quantization_of
from hf_mixq.publish.family import STATE, link_cards, members
from hf_mixq.publish.provenance import described_folder, have_one_base, named_base, read_summary, record_results
from hf_mixq.spec import Figures, MixqError, Settings, Summary, first_line, listing, warn
from hf_mixq.spec.reports import COMPARISON_SCHEMA
from hf_mixq.stages.evaluation.data import held_out
from hf_mixq.stages.evaluation.reference import Reference
from hf_mixq.stages.evaluation.tasks import Tasks, beside_float, whole_model
from hf_mixq.utils import fast_matmuls, weight_files

_TASK_BATCH = 8


@dataclass(frozen=True)
class Candidate:
    name: str
    folder: Path  # the folder that holds the checkpoint's model card and report
    file: ModelFile | None
    config: PreTrainedConfig | None

    @classmethod
    def of(cls, name: str, options: dict[str, Any]) -> "Candidate":
        file = ModelFile.fetch(name)
        config = None if file else read_config(name, **options)
        return cls(name, described_folder(name, file), ModelFile.open(file) if file else None, config)

    @property
    def file_bytes(self) -> int:
        if self.file:
            return self.file.file_bytes
        files = (
            weight_files(self.folder) or [*self.folder.glob("*.safetensors")] or self.folder.glob("pytorch_model*.bin")
        )
        return sum(file.stat().st_size for file in files)

    @property
    def public_name(self) -> str:
        return Path(self.name).resolve().name if os.path.exists(self.name) else self.name

    @property
    def is_own(self) -> bool:
        """Tells whether the report in the folder is about this checkpoint, and is local, so that it may be updated."""
        is_beside = self.file and not ModelFile.is_ours(self.file.files[0].name)
        return os.path.exists(self.name) and not is_beside and read_summary(self.folder) is not None


def _find_base(candidates: Sequence[Candidate]) -> tuple[str, str | None]:
    named = dict.fromkeys(filter(None, (named_base(candidate.folder, candidate.file) for candidate in candidates)))
    if not named:
        shown = listing((candidate.name for candidate in candidates), 3)
        raise MixqError(f"{shown}: no base that can be found is named. Give --base.")
    names, revisions = (list(dict.fromkeys(filter(None, values))) for values in zip(*named, strict=True))
    if len(names) > 1 or len(revisions) > 1:
        raise MixqError(
            f"The checkpoints name different bases: {listing(names if names[1:] else revisions)}. Give --base."
        )
    return names[0], next(iter(revisions), None)


@torch.no_grad()
@fast_matmuls()
def compare(
    checkpoints: Sequence[str], base: str | None, settings: Settings, tasks: Tasks | None = None, **options: Any
) -> dict[str, Any]:
    """Measures each checkpoint against the float model `base`, and returns a document with an entry for each.

    A family's folder stands for all the sizes in it. If one of several checkpoints fails, its entry has an `error`.
    """
    names: list[str] = []
    for name in checkpoints:
        names += [str(member.folder) for member in members(Path(name))] or [name]
    candidates = [Candidate.of(name, options) for name in dict.fromkeys(names)]
    is_given = base is not None
    base, revision = (base, None) if base else _find_base(candidates)
    for summary in filter(None, (read_summary(candidate.folder) for candidate in candidates)):
        if Path(base).name == Path((summary.get("merged_into") or {}).get("name", "")).name:
            warn(f"{base} lacks the adapter {summary['base_model']}, so the KL counts the fine-tuning as an error.")
    base_options = options | ({"revision": revision} if revision else {})
    _, plain, plain_options = base_of(base, **base_options)
    base_config = read_config(plain, **plain_options)
    coding_of(base_config.to_dict(), f"The base, {base},")
    auto_class(base_config)  # refuses a kind of model that can't be compared, before any weights load
    made_for = None
    for name, config in ((candidate.name, candidate.config) for candidate in candidates if candidate.config):
        if base_config.get_text_config().vocab_size != config.get_text_config().vocab_size:
            raise MixqError(f"{name} and {base} have different vocabularies. Give the model that it was made from.")
        # A base may be opened for several tasks, and the checkpoint records which one it was quantized for.
        made_for = made_for or (quantization_of(config.to_dict()).get("hf_mixq") or {}).get("task")
    model, source = open_source(base, made_for and Task(made_for), **base_options)
    identity: Summary = {"base_model": source.origin.name, "base_weights": weights_digest(read_parameters(model))}
    for candidate in candidates if not is_given else ():
        reported = read_summary(candidate.folder)
        if reported and not have_one_base(reported, identity):
            raise MixqError(
                f"{base} has other weights than the model that {candidate.name} was made from. Give --base."
            )
    structure = find_structure(model) if any(candidate.file for candidate in candidates) else outline(model)
    runner = Runner(model, with_pooling(structure, model, source.origin), ActivationCache())
    if tasks and structure.task != Task.TEXT:
        raise MixqError(f"--tasks needs a model that predicts tokens, and this one gives {structure.task}s.")
    encoder = encoder_for(
        runner, source.origin, settings.loading, fitted_length(settings.calibration.seq_len, runner.context)
    )
    assert settings.evaluation is not None
    reference = Reference(runner, held_out(encoder, settings.evaluation))
    float_scores = None

    def judge(candidate: Candidate) -> dict[str, Any]:
        nonlocal float_scores
        parts: tuple[Any, ...] = ()
        # A GGUF runs inside the base model, whose embedding, head and blocks are swapped for the file's.
        if candidate.file:
            judged = reference.runner
            parts = candidate.file.as_candidate(judged, base)
        else:
            judged = _runner_of(candidate, runner, base, options)
        result: dict[str, Any] = {"quality": reference.judge(in_fp32(judged), *parts) | reference.loops(judged, *parts)}
        if tasks:
            float_scores = float_scores or tasks.score(whole_model(runner), encoder.tokenizer, _TASK_BATCH)
            scores = tasks.score(whole_model(judged, *parts), encoder.tokenizer, _TASK_BATCH)
            result["tasks"] = beside_float(scores, float_scores)
        return {"file_bytes": candidate.file_bytes, **result}

    entries = []
    for candidate in candidates:
        try:
            entries.append({"name": candidate.name, **judge(candidate)})
        except MixqError as error:
            if len(candidates) == 1:
                raise
            entries.append({"name": candidate.name, "error": str(error)})
    _record([pair for pair in zip(candidates, entries, strict=True) if "error" not in pair[1]], identity)
    return {"schema": COMPARISON_SCHEMA, "base": source.origin.name, "checkpoints": entries}


def _record(judged: Sequence[tuple[Candidate, Figures]], base: Summary) -> None:
    others = [
        {"name": candidate.public_name, "file_bytes": entry["file_bytes"], "quality": entry["quality"]}
        for candidate, entry in judged
        if not (ModelFile.is_ours(candidate.file.files[0].name) if candidate.file else read_summary(candidate.folder))
    ]
    for candidate, entry in judged:
        folder = candidate.folder
        if candidate.is_own and record_results(folder, entry, others, base):
            link_cards(folder.parent if (folder.parent / STATE).exists() else folder)


def _runner_of(candidate: Candidate, floats: Runner, base: str, options: dict[str, Any]) -> Runner:
    is_quantized = any(hasattr(candidate.config, key) for key in ("quantization_config", "quantization"))
    model = _open_candidate(candidate.name, is_quantized, options)
    structure = replace(outline(model), pooling=floats.structure.pooling)
    if structure.task != floats.structure.task:
        kind = type(model).__name__
        base_kind = type(floats.model).__name__
        raise MixqError(f"{candidate.name} is a {kind}, but {base} a {base_kind}. Give its own base.")
    return Runner(model, structure, floats.store)


def _open_candidate(name: str, is_quantized: bool, options: dict[str, Any]) -> PreTrainedModel:
    """Loads the checkpoint `name` for evaluation.

    Our packed modules are used if they can read it, since they are exact and fast. Otherwise Transformers loads it.
    """
    if is_quantized:
        try:
            return load(name, **{"dtype": "auto", **options})
        except ForeignFormat:
            # Some formats, such as MLX, name and arrange a model's tensors in their own way. Transformers can't read
            # those either, so there is nothing to fall back on.
            if format_of(read_config(name, **options).to_dict(), name).has_own_models:
                raise
    try:
        with explained(name):
            model, info = open_model(name, output_loading_info=True, **options)
    except ImportError as error:
        raise MixqError(f"Could not load {name}: {first_line(error)}") from error
    if info["missing_keys"]:
        raise MixqError(f"{name} loads without {sorted(info['missing_keys'])[0]}, so it would run on random weights.")
    return model
