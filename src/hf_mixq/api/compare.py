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
from transformers.utils import cached_file

from hf_mixq.api.load import load
from hf_mixq.formats import fetch_checkpoint, find_checkpoint, format_of, weight_file
from hf_mixq.formats.common.checkpoint import Checkpoint, ForeignFormat
from hf_mixq.hf.float_model import encoder_for, fitted_length, with_pooling
from hf_mixq.hf.identity import WeightsDigest
from hf_mixq.hf.model.activation_cache import ActivationCache
from hf_mixq.hf.model.auto import auto_class, explained, has_file, open_model, read_config
from hf_mixq.hf.model.runnable import in_fp32
from hf_mixq.hf.model.runner import Runner
from hf_mixq.hf.model.structure import find_structure, outline
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.model.variant import Variant
from hf_mixq.hf.sources.adapter import ADAPTER_CONFIG
from hf_mixq.hf.sources.loading import base_of, open_source
from hf_mixq.hf.sources.origin import WeightSource, coding_of, quantization_of
from hf_mixq.hf.sources.side_files import CARD, CONFIG
from hf_mixq.publish.card_merge import read_card, split_card
from hf_mixq.publish.family import members
from hf_mixq.publish.front_page import write_pages
from hf_mixq.publish.provenance import have_one_base, read_summary, record_results
from hf_mixq.spec import REPORT_FILE, Figures, MixqError, Settings, Summary, first_line, listing, warn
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
    summary: Summary  # the summary in hf-mixq's report, or {} if there is none
    config: PreTrainedConfig | None  # set if Transformers can build the model
    weights: Checkpoint | None  # set otherwise; they are then run inside the base model

    @classmethod
    def of(cls, name: str, options: dict[str, Any]) -> "Candidate":
        folder = Path(name)
        checkpoint = fetch_checkpoint(name) if weight_file(folder.name) else find_checkpoint(folder)
        if checkpoint and checkpoint.runs_in_base:
            checkpoint.describe()  # refuses a damaged file before the base is loaded
            return cls(name, checkpoint.folder, read_summary(checkpoint.folder) or {}, None, checkpoint)
        config = read_config(name, **options)
        if not checkpoint:  # it is on the Hub, so its card and report are fetched
            has_file(name, CARD)
            has_file(name, REPORT_FILE)
            folder = Path(cached_file(name, CONFIG)).parent
        return cls(name, folder, read_summary(folder) or {}, config, None)

    @property
    def file_bytes(self) -> int:
        if self.weights:
            return self.weights.file_bytes
        files = (
            weight_files(self.folder) or [*self.folder.glob("*.safetensors")] or self.folder.glob("pytorch_model*.bin")
        )
        return sum(file.stat().st_size for file in files)

    @property
    def public_name(self) -> str:
        return Path(self.name).resolve().name if os.path.exists(self.name) else self.name

    @property
    def is_ours(self) -> bool:
        """Tells whether hf-mixq made it. Another tool's file may lie in a folder of ours, beside our report."""
        return bool(self.weights.label if self.weights else self.summary)

    def named_base(self) -> str | None:
        """Returns the float model that its report, card or file names as its base."""
        if not self.summary:
            named = split_card(read_card(self.folder) or "")[0].get("base_model")
            if isinstance(named, list) and len(named) == 1:
                named = named[0]
            if isinstance(named, str):
                return named
            return self.weights.source_repository if self.weights else None
        name = self.summary["base_model"]
        if "/" in name:
            return name
        # A report holds only the last part of a local model's path. So a folder of that name is looked for in the two
        # folders above the checkpoint, and in the current one.
        near = (place / name for place in (*self.folder.resolve().parents[:2], Path.cwd()))
        marker = ADAPTER_CONFIG if self.summary.get("merged_into") else CONFIG
        return next((str(path) for path in near if (path / marker).is_file() and not read_summary(path)), None)


def _find_base(candidates: Sequence[Candidate]) -> tuple[str, str | None]:
    """Returns the base that the checkpoints name, and its revision."""
    names = {candidate.named_base() for candidate in candidates} - {None}
    revisions = {candidate.summary.get("base_revision") for candidate in candidates} - {None}
    if not names:
        shown = listing((candidate.name for candidate in candidates), 3)
        raise MixqError(f"{shown}: no base that can be found is named. Give --base.")
    for found in (names, revisions):
        if len(found) > 1:
            raise MixqError(f"The checkpoints name different bases: {listing(sorted(map(str, found)))}. Give --base.")
    return str(names.pop()), next(iter(revisions), None)


def _open_base(
    base: str, candidates: Sequence[Candidate], options: dict[str, Any]
) -> tuple[PreTrainedModel, WeightSource]:
    """Loads the float model, once its config shows that the candidates can be compared with it."""
    for candidate in candidates:
        merged_into = candidate.summary.get("merged_into")
        if merged_into and Path(base).name == Path(merged_into["name"]).name:
            adapter = candidate.summary["base_model"]
            warn(f"{base} lacks the adapter {adapter}, so the KL counts the fine-tuning as an error.")
    _, plain, plain_options = base_of(base, **options)
    base_config = read_config(plain, **plain_options)
    coding_of(base_config.to_dict(), f"The base, {base},")
    auto_class(base_config)  # refuses a kind of model that can't be compared, before any weights load
    made_for = None
    for candidate in candidates:
        config = candidate.config
        if config:
            if base_config.get_text_config().vocab_size != config.get_text_config().vocab_size:
                raise MixqError(
                    f"{candidate.name} and {base} have different vocabularies. Give the model that it was made from."
                )
            # A base may be opened for several tasks, and the checkpoint records which one it was quantized for.
            made_for = made_for or (quantization_of(config.to_dict()).get("hf_mixq") or {}).get("task")
    return open_source(base, made_for and Task(made_for), **options)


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
    model, source = _open_base(base, candidates, options | ({"revision": revision} if revision else {}))
    identity: Summary = {"base_model": source.origin.name, "base_weights": WeightsDigest.of(model)}
    for candidate in candidates:
        if not is_given and candidate.summary and not have_one_base(candidate.summary, identity):
            raise MixqError(
                f"{base} has other weights than the model that {candidate.name} was made from. Give --base."
            )
    structure = find_structure(model) if any(candidate.weights for candidate in candidates) else outline(model)
    runner = Runner(model, with_pooling(structure, model, source.origin), ActivationCache())
    if tasks and not structure.predicts_tokens:
        raise MixqError(f"--tasks needs a model that predicts tokens, and this one gives {structure.task}s.")
    encoder = encoder_for(
        runner, source.origin, settings.loading, fitted_length(settings.calibration.seq_len, runner.context)
    )
    assert settings.evaluation is not None
    reference = Reference(runner, held_out(encoder, settings.evaluation))
    float_scores = None

    def judge(candidate: Candidate) -> Figures:
        nonlocal float_scores
        if candidate.weights:
            judged = candidate.weights.in_base(reference.runner, base)
        else:
            judged = Variant(_runner_of(candidate, runner, base, options))
        quality = reference.judge(replace(judged, runner=in_fp32(judged.runner))) | reference.loops(judged)
        entry: Figures = {"name": candidate.name, "file_bytes": candidate.file_bytes, "quality": quality}
        if tasks:
            float_scores = float_scores or tasks.score(whole_model(Variant(runner)), encoder.tokenizer, _TASK_BATCH)
            scores = tasks.score(whole_model(judged), encoder.tokenizer, _TASK_BATCH)
            entry["tasks"] = beside_float(scores, float_scores)
        return entry

    entries = []
    for candidate in candidates:
        try:
            entries.append(judge(candidate))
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
        if not candidate.is_ours
    ]
    for candidate, entry in judged:
        folder = candidate.folder
        has_report = candidate.is_ours and os.path.exists(candidate.name) and candidate.summary
        if has_report and record_results(folder, entry, others, base):
            write_pages(folder)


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
