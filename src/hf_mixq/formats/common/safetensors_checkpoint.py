"""A checkpoint with a config.json and safetensors files: how to find it, read it and try it in real loaders."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from hf_mixq.formats.common.check import verdict_on
from hf_mixq.formats.common.checkpoint import Checkpoint, ForeignFormat, Verdict
from hf_mixq.formats.common.expected import Expected, expect
from hf_mixq.formats.common.layout import stored_layers
from hf_mixq.formats.common.safetensors_format import SafetensorsFormat
from hf_mixq.hf.isolation import Unfinished, is_shortage, isolated
from hf_mixq.hf.model.auto import auto_class, read_config
from hf_mixq.hf.sources.origin import text_section
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.hf.trial import Behaviour, Loader
from hf_mixq.quant import USUAL_SPLITS, head_split_objection
from hf_mixq.quant.model import QuantizedModel
from hf_mixq.spec import STOCK, MixqError, first_line, format_size, listing
from hf_mixq.utils import LazyTensor, StoredTensor, read_headers, read_json, weight_files
from hf_mixq.utils.devices import free_bytes

# Running a checkpoint takes about this many times its size in memory: its float tensors double in fp32, and each layer
# is unpacked to run.
_MEMORY_FACTOR = 4
_SECONDS = 3600


@dataclass(frozen=True)
class SafetensorsCheckpoint(Checkpoint):
    format_of: Callable[[Mapping[str, Any], object], SafetensorsFormat]  # the registry's, which recognizes a config

    @cached_property
    def config(self) -> Mapping[str, Any]:
        return read_json(self.path)

    @cached_property
    def format(self) -> SafetensorsFormat:
        return self.format_of(self.config, self.folder)

    @property
    def files(self) -> list[Path]:
        return sorted({tensor.file for tensor in self.stored.values()})

    @cached_property
    def stored(self) -> dict[str, StoredTensor]:
        files = weight_files(self.folder)
        if not files:
            raise MixqError(f"{self.folder} has no safetensors weights. Check the path.")
        return read_headers(files)

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        return {key: LazyTensor.of(tensor) for key, tensor in self.stored.items()}

    def read(self) -> QuantizedModel:
        return self.format.read(self.config, self.tensors)

    @cached_property
    def expected(self) -> Expected | None:
        return expect(self)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored.values())

    @property
    def heads(self) -> list[int | None]:
        text = text_section(self.config, CONFIG)
        counts = text.get("num_attention_heads", text.get("n_head")), text.get("num_key_value_heads")
        return [count if isinstance(count, int) else None for count in counts]  # some models list a count per block

    def describe(self) -> dict[str, Any]:
        return {
            "kind": f"{self.format.method} checkpoint",
            "model_type": self.config["model_type"],
            "file_bytes": self.file_bytes,
            "modules_by_scheme": dict(Counter(map(str, sorted(self.model.schemes.values())))),
            "note": self.format.unreadable,
        }

    def require_loadable(self) -> None:
        verdict = verdict_on(self, None if self.format.is_translated or "runtime" in self.format.provenance else STOCK)
        if verdict.faults:
            raise MixqError(f"The checkpoint would not load in {verdict.runtime}: {listing(verdict.faults, 3)}.")

    def examine(self, runtime: str | None, ways: int | None, reason_not_to_run: str | None, ours: Loader) -> Verdict:
        verdict = verdict_on(self, runtime, ways)
        if verdict.faults:
            return verdict
        if not verdict.known and not self.config.get("auto_map"):
            fault = f"this Transformers can't build a {self.config['model_type']!r:.60} model. Upgrade it"
            return replace(verdict, faults=[f"config.json: {fault}"], supported=False)
        format = self.format
        target = verdict.runtime
        verdict.wrong_splits = self._wrong_splits(target)
        others = {other: verdict_on(self, other, 1).faults for other in format.compared_runtimes if other != target}
        remarks = {
            other: f"It will not load in {other}: {reasons[0]}." if reasons else f"Its files suit {other} too."
            for other, reasons in others.items()
        }
        reason = reason_not_to_run or self._obstacle_to_running()
        if reason:
            verdict.notes += [*remarks.values(), f"No loader was run: {reason}."]
            return verdict
        # A loader's failure is a fault of the checkpoint if it is the target runtime's loader. If the user named no
        # runtime and hf-mixq made the checkpoint, that goes for every loader that our model card says will work: all
        # of them, except Transformers when the KV cache is quantized, since it reads the scales for only some models.
        is_promised = not runtime and format.provenance
        reference = None  # the output of the last loader that worked
        for loader in (ours, format.loader()):
            if not loader or others.get(loader.runtime):
                continue
            objection = next(filter(None, map(loader.objection, self.model.schemes.values())), None)
            if objection:
                verdict.notes.append(f"{loader.name} was not run. {objection}.")
                continue
            try:
                outcome = isolated(partial(_attempt, loader, self.folder, reference, ours), _SECONDS)
            except Unfinished as error:
                raise MixqError(
                    f"{loader.name} stopped: {error}. That says nothing of the checkpoint. Try --no-run."
                ) from error
            if isinstance(outcome, Behaviour):
                reference = outcome
                verdict.ran += (loader.name,)
            elif outcome:
                remarks.pop(loader.runtime, None)
                if loader.runtime == target or (is_promised and (loader is ours or not format.rounds_cache)):
                    verdict.faults.append(f"{loader.name}: {outcome}")
                else:
                    remarks[loader.name] = f"It fails in {loader.name}: {outcome}"
        verdict.notes += remarks.values()
        return verdict

    def _wrong_splits(self, name: str) -> tuple[int, ...]:
        """Returns the usual tensor-parallel sizes that the attention heads allow, but some packed layer doesn't."""
        runtime = self.format.runtime(name)
        if not (runtime and runtime.server):
            return ()
        layers = stored_layers(self.model).items()
        loadable = {layer: scheme for layer, scheme in layers if not runtime.objection(layer, scheme)}
        return tuple(
            ways
            for ways in USUAL_SPLITS
            if not head_split_objection(*self.heads, ways=ways)
            and (any(runtime.misfits(loadable, ways)) or any(self.format.split_faults(self.model, ways)))
        )

    def _obstacle_to_running(self) -> str | None:
        needed = _MEMORY_FACTOR * self.weight_bytes
        if needed > free_bytes(torch.device("cpu")):
            return f"that takes about {format_size(needed)} of free memory"
        if self.format.unreadable:
            return self.format.unreadable
        try:
            read_config(self.folder)
        except MixqError:
            return "it needs code that Transformers lacks, and `check` never runs a checkpoint's code"
        return None


def _attempt(loader: Loader, folder: Path, reference: Behaviour | None, ours: Loader) -> Behaviour | str | None:
    """Returns the loader's output, or why it failed, or None if it doesn't read this format."""
    try:
        behaviour = loader.run(folder, auto_class(read_config(folder)), False, trust_remote_code=False)
    except ForeignFormat:
        return None  # our modules can't read this format, which is no fault of the checkpoint
    except Exception as error:  # a loader may raise anything
        if is_shortage(error):
            raise
        return f"{first_line(error):.300}"
    difference = behaviour.difference(reference)
    if difference and reference:
        return f"against {ours.name}, {difference}"
    return difference or behaviour
