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

from hf_mixq.hf.errors import refusing
from hf_mixq.hf.internals import optional_file, own_parameters
from hf_mixq.hf.model.auto import other_class
from hf_mixq.hf.model.key_mapping import map_keys
from hf_mixq.hf.model.offload import reader, supply
from hf_mixq.hf.model.replace import follow_real_ties
from hf_mixq.hf.model.structure import find_block_lists
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.sources.folders import HubAccess
from hf_mixq.hf.sources.origin import Origin, WeightSource
from hf_mixq.spec import MixqError, first_line, listing
from hf_mixq.utils import StoredTensor, TensorInfo, compiled, file_digest, preserved_randomness, read_json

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
        weights = next(filter(None, files), None)
        if weights is None:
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
        base = self.settings.get("base_model_name_or_path")
        if not isinstance(base, str) or not base:
            raise MixqError(f"{self.folder / ADAPTER_CONFIG} names no base model. Set base_model_name_or_path in it.")
        return base

    @property
    def fingerprint(self) -> object:
        return self.settings, file_digest(self.weights)

    def over(self, base: Origin) -> Origin:
        """Returns the merged model's origin: the base's folder and config, under the adapter's name."""
        origin = Origin.of(self.folder, self.access)
        return replace(
            base, name=origin.name, repo_id=origin.repo_id, revision=origin.revision, adapter=origin.place, base=base
        )


class Merge:
    """Merges an adapter into a model.

    Construct it before the model's weights are loaded: the constructor checks that the adapter fits, and resizes a
    classifier's head. Call `into` once they are loaded.
    """

    def __init__(self, adapter: Adapter, model: PreTrainedModel, stored_config: Mapping[str, Any]) -> None:
        with preserved_randomness(), torch.device("cpu"):  # from_pretrained calls this on the meta device
            self._open(adapter, model, stored_config)

    def _open(self, adapter: Adapter, model: PreTrainedModel, stored_config: Mapping[str, Any]) -> None:
        try:
            import peft
        except ImportError as error:
            raise MixqError(f"{adapter.folder} is an adapter. Merging it needs PEFT: pip install peft.") from error
        self._adapter = adapter
        with refusing(f"The adapter {adapter.folder} is damaged", "Copy it again."):
            config = peft.PeftConfig.from_pretrained(str(adapter.folder))
            weights = peft.load_peft_weights(str(adapter.folder), device="cpu")
        unmergeable = "It can't be merged into the base's files as they are."
        if config.is_prompt_learning:
            raise MixqError(f"{adapter.folder} is a prompt-learning adapter. {unmergeable}")
        init_method = str(adapter.settings.get("init_lora_weights")).lower()
        if init_method.startswith(_CHANGE_THEIR_BASE):
            raise MixqError(f"{adapter.folder} is a {init_method} adapter, which changed its base. {unmergeable}")
        if adapter.task == Task.SCORE:
            _fit_labels(model, weights)
        with torch.device("meta"):
            empty = type(model)(copy.deepcopy(model.config))
        try:
            self._fit(empty, config, weights)
        except MixqError:
            # The adapter may be for a multimodal model's other class (text-only or whole), with other layer names.
            if other := other_class(model, stored_config):
                with suppress(MixqError):
                    return self._fit(other, config, weights)
            raise

    def _fit(self, empty: PreTrainedModel, config: Any, weights: Mapping[str, Tensor]) -> None:
        import peft

        adapter = self._adapter
        config = copy.deepcopy(config)
        self._prefixes = _prefixes(empty)
        _require_quick_patterns(config, empty)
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
        unfilled = [key for key, parameter in wrapped.named_parameters() if parameter.is_meta and ".default" in key]
        stray = outcome.unexpected_keys or unfilled
        if stray:
            raise MixqError(f"{misfit}: only one of them has {listing(stray, 2)}. {way_out}")
        tuners_of: dict[nn.Module, list[Any]] = defaultdict(list)
        for module in wrapped.modules():
            if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
                tuners_of[module.get_base_layer()].append(module)
            elif isinstance(module, peft.utils.ModulesToSaveWrapper):
                module.original_module = module.modules_to_save["default"]
        self._trained_as = plain = wrapped.base_model.unload()
        self._tuners = {name: tuners_of[module] for name, module in plain.named_modules() if module in tuners_of}
        # The base's weights are still the placeholders from `_fill_with_zeros`, whose strides are 0. Any other
        # parameter came from the adapter's file: it is a bias, or part of a whole module, that was trained beside the
        # adapter.
        parameters = plain.named_parameters(remove_duplicate=False)
        self._replaced = {key: parameter.detach() for key, parameter in parameters if any(parameter.stride())}

    def into(self, model: PreTrainedModel, base: WeightSource) -> WeightSource:
        state = model.state_dict()
        stored = map_keys(self._trained_as, base.tensors).direct
        tensors = dict(base.tensors)
        prefixes = list(zip(self._prefixes, _prefixes(model), strict=True))

        def in_model(key: str) -> str:
            return next((new + key.removeprefix(old) for old, new in prefixes if key.startswith(old)), key)

        def source_of(key: str) -> StoredTensor:
            source = stored[key][0] if key in stored else None
            if not isinstance(source, StoredTensor):
                raise MixqError(
                    f"The adapter changes {key}, which {type(model).__name__} leaves out. Load it with "
                    "AutoModelForImageTextToText."
                )
            return source

        def current(key: str) -> Callable[[], Tensor]:
            return reader(model, in_model(key)) if in_model(key) in state else source_of(key).read

        readers: dict[str, Callable[[], Tensor]] = {key: tensor.clone for key, tensor in self._replaced.items()}
        for owner, tuners in self._tuners.items():
            keys = {name: f"{owner}.{name}" for name, _ in tuners[0].get_base_layer().named_parameters(recurse=False)}
            before = {name: readers.get(key) or current(key) for name, key in keys.items()}
            readers |= {key: partial(_merged, tuners, before, name) for name, key in keys.items()}
        for key, read in readers.items():
            if in_model(key) in state:
                supply(model, in_model(key), read)
            else:  # a tower's tensor, which the loaded model lacks but the saved checkpoint will have
                old = source_of(key)
                tensors[old.key] = StoredTensor(old.key, old.shape, old.dtype, old.file, read)
        changed = [*map(in_model, readers), *follow_real_ties(model)]
        names = map_keys(model, base.tensors)
        for key in changed:
            if key in state and key not in names.direct and key not in names.merged:
                tensors[key] = TensorInfo(key, tuple(state[key].shape), state[key].dtype)
        fingerprint = (base.fingerprint, self._adapter.fingerprint)
        return WeightSource(self._adapter.over(base.origin), tensors, base.coding, fingerprint)


def _prefixes(model: PreTrainedModel) -> list[str]:
    """Returns the name prefixes of the head and of the language model.

    They differ between the text-only class and the whole class of a multimodal model.
    """
    head = next((name for name, module in model.named_modules() if module is model.get_output_embeddings()), "")
    return [f"{head}.", f"{find_block_lists(model)[0].rpartition('.')[0]}."]


def _require_quick_patterns(config: Any, model: nn.Module) -> None:
    """Tries the config's regular expressions under a time limit, since PEFT would match them with none."""
    whole = (getattr(config, key, None) for key in ("target_modules", "exclude_modules"))
    endings = (key for kind in ("rank_pattern", "alpha_pattern") for key in getattr(config, kind, None) or ())
    patterns = [pattern for pattern in whole if isinstance(pattern, str)]
    patterns += [rf"(.*\.)?({key})" for key in endings]
    for pattern in patterns:
        for name, _ in model.named_modules():
            compiled(pattern).fullmatch(name)


def _fit_labels(model: Any, weights: Mapping[str, Tensor]) -> None:
    """Resizes the classifier's head to match the adapter's saved one, which alone tells the number of labels."""
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    name, head = layers[-1]
    saved = weights.get(f"base_model.model.{name}.weight")
    if saved is not None and head.out_features == model.config.num_labels != len(saved):
        model.config.num_labels = model.num_labels = len(saved)
        place = {"device": head.weight.device, "dtype": head.weight.dtype}
        model.set_submodule(name, nn.Linear(head.in_features, len(saved), head.bias is not None, **place))


def _fill_with_zeros(empty: PreTrainedModel) -> None:
    """Replaces each weight with a single zero, expanded to its shape with strides of 0.

    If the weights stayed on the meta device, PEFT would move the adapter there too.
    """
    for module in empty.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            zeros = torch.zeros((), dtype=torch.float32).expand(parameter.shape)
            setattr(module, name, nn.Parameter(zeros, requires_grad=False))


@torch.no_grad()
def _merged(tuners: list[Any], before: Mapping[str, Callable[[], Tensor]], name: str) -> Tensor:
    layer = tuners[0].get_base_layer()
    parameters = own_parameters(layer)
    placeholders = dict(parameters)
    parameters.update({key: nn.Parameter(read().to("cpu", copy=True), False) for key, read in before.items()})
    try:
        for tuner in tuners:
            tuner.merge()
            tuner.merged_adapters.clear()
        return parameters[name].detach()
    finally:
        parameters.update(placeholders)
