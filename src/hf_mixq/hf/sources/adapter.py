"""A base model with a PEFT adapter. PEFT does the merging, on one tensor at a time."""

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from hf_mixq.hf.internals import optional_file, own_parameters
from hf_mixq.hf.model.auto import other_class
from hf_mixq.hf.model.key_mapping import map_keys
from hf_mixq.hf.model.offload import compute_device, reader, supply
from hf_mixq.hf.model.replace import follow_real_ties
from hf_mixq.hf.model.structure import find_block_lists
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.folders import HubAccess
from hf_mixq.hf.sources.origin import Origin, WeightSource
from hf_mixq.spec import MixqError, first_line, listing
from hf_mixq.utils import (
    StoredTensor,
    TensorInfo,
    TranslatedTensor,
    compiled,
    file_digest,
    preserved_randomness,
    read_json,
)

ADAPTER_CONFIG = "adapter_config.json"
_CHANGE_THEIR_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    weights: Path
    access: HubAccess

    @classmethod
    def at(cls, name: str | os.PathLike[str], **hub: Any) -> "Adapter":
        folder = Path(cached_file(name, ADAPTER_CONFIG, **hub)).absolute().parent
        names = ("adapter_model.safetensors", "adapter_model.bin")
        files = (optional_file(name, file, **hub) for file in names)
        if (weights := next(filter(None, files), None)) is None:
            raise MixqError(f"The adapter {name} lacks {names[0]}. Copy or download it again.")
        return cls(folder, Path(weights), HubAccess.of(hub))

    @property
    def settings(self) -> dict[str, Any]:
        return read_json(self.folder / ADAPTER_CONFIG)

    @property
    def task(self) -> Task | None:
        return Task.SCORE if self.settings.get("task_type") == "SEQ_CLS" else None

    @property
    def base(self) -> str:
        if not isinstance(base := self.settings.get("base_model_name_or_path"), str) or not base:
            raise MixqError(f"{self.folder / ADAPTER_CONFIG} names no base model. Set base_model_name_or_path in it.")
        return base

    @property
    def fingerprint(self) -> object:
        return self.settings, file_digest(self.weights)

    def over(self, base: Origin) -> Origin:
        own = Origin.of(self.folder, self.access)
        return replace(base, name=own.name, repo_id=own.repo_id, revision=own.revision, adapter=own.place, base=base)


class Merge:
    """Making it checks that the adapter fits, and sizes a classifier's head. So it goes before the weights load."""

    def __init__(self, adapter: Adapter, model: PreTrainedModel, stored_config: Mapping[str, Any]) -> None:
        with preserved_randomness(), torch.device("cpu"):  # from_pretrained calls this on the meta device
            self._open(adapter, model, stored_config)

    def _open(self, adapter: Adapter, model: PreTrainedModel, stored_config: Mapping[str, Any]) -> None:
        try:
            import peft
        except ImportError as error:
            raise MixqError(f"{adapter.folder} is an adapter. Merging it needs PEFT: pip install peft.") from error
        self._adapter, start = adapter, str(adapter.settings.get("init_lora_weights")).lower()
        try:
            config = peft.PeftConfig.from_pretrained(str(adapter.folder))
            weights = peft.load_peft_weights(str(adapter.folder), device="cpu")
        except Exception as error:  # PEFT, safetensors and torch share no base class
            raise MixqError(
                f"The adapter {adapter.folder} is damaged ({first_line(error):.200}). Copy it again."
            ) from error
        if config.is_prompt_learning or start.startswith(_CHANGE_THEIR_BASE):
            kind = (
                "a prompt-learning adapter"
                if config.is_prompt_learning
                else f"a {start} adapter, which changed its base"
            )
            raise MixqError(f"{adapter.folder} is {kind}. It can't be merged into the base's files as they are.")
        if adapter.task == Task.SCORE:
            _fit_labels(model, weights)
        with torch.device("meta"):
            own = type(model)(copy.deepcopy(model.config))
        try:
            self._fit(own, config, weights)
        except MixqError:
            # A multimodal model's text class and its whole class give the same layers other names.
            if other := other_class(model, stored_config):
                with suppress(MixqError):
                    return self._fit(other, config, weights)
            raise

    def _fit(self, empty: PreTrainedModel, config: Any, weights: Mapping[str, Tensor]) -> None:
        import peft

        adapter, config, self._prefixes = self._adapter, copy.deepcopy(config), _prefixes(empty)
        _require_quick_patterns(config, [name for name, _ in empty.named_modules()])
        _fill_with_zeros(empty)
        misfit = f"The adapter {adapter.folder} was made for another base than {adapter.base}"
        way_out = "Correct base_model_name_or_path in its adapter_config.json."
        try:
            wrapped: Any = peft.get_peft_model(empty, config, low_cpu_mem_usage=True)
            outcome: Any = peft.set_peft_model_state_dict(wrapped, dict(weights), low_cpu_mem_usage=True)
        except (KeyError, RuntimeError, ValueError) as error:
            cause = next(
                (line.strip() for line in str(error).splitlines() if "size mismatch" in line), first_line(error)
            )
            raise MixqError(f"{misfit} ({cause:.300}). {way_out}") from error
        tuners = [one for one in wrapped.modules() if isinstance(one, peft.tuners.tuners_utils.BaseTunerLayer)]
        unfilled = [key for key, one in wrapped.named_parameters() if one.is_meta and ".default" in key]
        if stray := outcome.unexpected_keys or unfilled:
            raise MixqError(f"{misfit}: only one of them has {listing(stray, 2)}. {way_out}")
        held: dict[nn.Module, list[Any]] = defaultdict(list)
        for tuner in tuners:
            held[tuner.get_base_layer()].append(tuner)
        for wrapper in wrapped.modules():
            if isinstance(wrapper, peft.utils.ModulesToSaveWrapper):
                wrapper.original_module = wrapper.modules_to_save["default"]
        self._trained_as = plain = wrapped.base_model.unload()
        self._tuners = {name: held[module] for name, module in plain.named_modules() if module in held}
        # Whole modules and biases that were trained beside the adapter.
        every = plain.named_parameters(remove_duplicate=False)
        self._replaced = {key: one.detach() for key, one in every if any(one.stride())}

    def into(self, model: PreTrainedModel, base: WeightSource) -> WeightSource:
        state, stored, tensors = model.state_dict(), map_keys(self._trained_as, base.tensors).direct, dict(base.tensors)
        prefixes = list(zip(self._prefixes, _prefixes(model), strict=True))

        def in_model(key: str) -> str:
            return next((new + key.removeprefix(old) for old, new in prefixes if key.startswith(old)), key)

        def source_of(key: str) -> StoredTensor:
            if not isinstance(found := next(iter(stored.get(key, ())), None), StoredTensor):
                raise MixqError(
                    f"The adapter changes {key}, which {type(model).__name__} leaves out. Load it with "
                    "AutoModelForImageTextToText."
                )
            return found

        def current(key: str) -> Callable[[], Tensor]:
            owner, _, name = in_model(key).rpartition(".")
            return reader(model.get_submodule(owner), name) if in_model(key) in state else source_of(key).read

        readers: dict[str, Callable[[], Tensor]] = {key: tensor.clone for key, tensor in self._replaced.items()}
        for owner, tuners in self._tuners.items():
            keys = {name: f"{owner}.{name}" for name in _own(tuners[0].get_base_layer())}
            before = {name: readers.get(key) or current(key) for name, key in keys.items()}
            readers |= {key: partial(_merged, tuners, before, name) for name, key in keys.items()}
        for key, read in readers.items():
            if in_model(key) in state:
                owner, _, name = in_model(key).rpartition(".")
                supply(module := model.get_submodule(owner), name, read, compute_device(module))
            else:  # of a tower, which the model doesn't hold and the checkpoint will
                old = source_of(key)
                tensors[old.key] = TranslatedTensor(old.key, old.shape, old.dtype, old.file, partial(_as, old, read))
        changed, names = [*map(in_model, readers), *follow_real_ties(model)], map_keys(model, base.tensors)
        for key in changed:
            if key in state and key not in names.direct and key not in names.merged:
                tensors[key] = TensorInfo(key, tuple(state[key].shape), state[key].dtype)
        fingerprint = (base.fingerprint, self._adapter.fingerprint)
        return WeightSource(self._adapter.over(base.origin), tensors, base.coding, fingerprint)


def _as(stored: TensorInfo, read: Callable[[], Tensor]) -> Tensor:
    return read().to(stored.dtype)


def _prefixes(model: PreTrainedModel) -> list[str]:
    """Of the head and of the language model, whose places differ between a multimodal model's two classes."""
    head = next((name for name, module in model.named_modules() if module is model.get_output_embeddings()), "")
    return [f"{head}.", f"{find_block_lists(model)[0].rpartition('.')[0]}."]


def _require_quick_patterns(config: Any, names: list[str]) -> None:
    """PEFT would match them with no limit on the time."""
    whole = (getattr(config, key, None) for key in ("target_modules", "exclude_modules"))
    endings = (key for kind in ("rank_pattern", "alpha_pattern") for key in getattr(config, kind, None) or ())
    for pattern in (*(one for one in whole if isinstance(one, str)), *(rf"(.*\.)?({key})" for key in endings)):
        for name in names:
            compiled(pattern).fullmatch(name)


def _fit_labels(model: Any, weights: Mapping[str, Tensor]) -> None:
    """Only the head that an adapter saved tells how many labels it was trained for."""
    layers = [(name, one) for name, one in model.named_modules() if isinstance(one, nn.Linear)]
    name, head = layers[-1]
    saved = weights.get(f"base_model.model.{name}.weight")
    if saved is not None and head.out_features == model.config.num_labels != len(saved):
        model.config.num_labels = model.num_labels = len(saved)
        place = {"device": head.weight.device, "dtype": head.weight.dtype}
        model.set_submodule(name, nn.Linear(head.in_features, len(saved), head.bias is not None, **place))


def _fill_with_zeros(empty: PreTrainedModel) -> None:
    """Each weight is a single zero, seen with strides of 0. PEFT would move an adapter to a meta weight's device."""
    for module in empty.modules():
        for name in _own(module):
            zeros = torch.zeros((), dtype=torch.float32).expand(module.get_parameter(name).shape)
            setattr(module, name, nn.Parameter(zeros, requires_grad=False))


def _own(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters(recurse=False)]


@torch.no_grad()
def _merged(tuners: list[Any], before: Mapping[str, Callable[[], Tensor]], name: str) -> Tensor:
    layer = tuners[0].get_base_layer()
    empty = dict(parameters := own_parameters(layer))
    parameters.update({key: nn.Parameter(read().to("cpu", copy=True), False) for key, read in before.items()})
    try:
        for tuner in tuners:
            tuner.merge()
            tuner.merged_adapters.clear()
        return parameters[name].detach()
    finally:
        parameters.update(empty)
