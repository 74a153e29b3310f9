"""Keeps decoded weights from `from_pretrained`, and has the model read them from its files as it needs them."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from hf_mixq_spec.errors import MixqError, first_line
from hf_mixq.hf.model.key_mapping import conversions_of
from hf_mixq.hf.model.lazy import supply
from hf_mixq.hf.model.offload import compute_device
from hf_mixq.hf.model.structure import find_block_list
from hf_mixq.hf.sources.decoded import DecodedTensor
from hf_mixq.utils.shards import StoredTensor


class Streaming:
    """Make it before the weights are loaded, and call `attach` after."""

    def __init__(self, model: PreTrainedModel, tensors: Mapping[str, StoredTensor]) -> None:
        self._model, self._stack, self._conversions = model, find_block_list(model), conversions_of(model)
        self._readers = self._find_readers(tensors)
        self._ignored, model._keys_to_ignore_on_load_unexpected = model._keys_to_ignore_on_load_unexpected, {"."}
        # Outside the blocks, Transformers loads the bare codes, and `attach` puts the values in their place.
        self._withheld = [key for key in self._readers if key.startswith(f"{self._stack}.")]
        for module, name in map(self._place, self._withheld):
            vars(module)[name] = module._parameters.pop(name)  # where a parent's initialization still finds it

    def _place(self, key: str) -> tuple[Any, str]:
        owner, _, name = key.rpartition(".")
        return self._model.get_submodule(owner), name

    def attach(self) -> None:
        model = self._model
        model._keys_to_ignore_on_load_unexpected, model._weight_conversions = self._ignored, self._conversions
        devices = [compute_device(block) for block in model.get_submodule(self._stack).children()]
        for module, name in map(self._place, self._withheld):
            module._parameters = {name: vars(module).pop(name), **module._parameters}
        for key, read in self._readers.items():
            block = (
                int(key.removeprefix(f"{self._stack}.").partition(".")[0]) if key.startswith(f"{self._stack}.") else 0
            )
            supply(*self._place(key), read, devices[block])
        if any(original in self._readers for original in model.all_tied_weights_keys.values()):
            model.tie_weights()

    def _find_readers(self, tensors: Mapping[str, StoredTensor]) -> dict[str, Callable[[], Tensor]]:
        """By loaded name, for each parameter with a decoded tensor among its sources."""
        model, state = self._model, self._model.state_dict()
        renamings = [step for step in self._conversions if isinstance(step, WeightRenaming)]
        converters = [step for step in self._conversions if isinstance(step, WeightConverter)]
        groups: dict[str, list[tuple[str | None, StoredTensor]]] = defaultdict(list)
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            name, pattern = (key, None) if name not in state and key in state else (name, pattern)
            groups[name].append((pattern, tensors[key]))
        readers: dict[str, Callable[[], Tensor]] = {}
        for name, sources in groups.items():
            if name in state and any(isinstance(tensor, DecodedTensor) for _, tensor in sources):
                converter = next((step for step in converters if sources[0][0] in step.source_patterns), None)
                convert = partial(self._convert, name, converter, sources, state[name].dtype)
                for result in self._results(name, convert, state):
                    readers[result] = partial(_one_of, convert, result)
        return readers

    def _convert(
        self, name: str, converter: Any, sources: list[tuple[str | None, StoredTensor]], dtype: torch.dtype, dry: bool
    ) -> dict[str, Tensor]:
        def read(tensor: StoredTensor) -> Tensor:
            return torch.empty(tensor.shape, device="meta") if dry else tensor.values().to(dtype)

        if converter is None:
            return {name: read(sources[0][1])}
        converter = copy.deepcopy(converter)
        for pattern, tensor in sources:
            converter.add_tensor(name, tensor.key, pattern, partial(read, tensor))
        found = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in found.items()}

    @staticmethod
    def _results(name: str, convert: Callable[..., dict[str, Tensor]], state: Mapping[str, Tensor]) -> list[str]:
        try:
            shapes = {key: tensor.shape for key, tensor in convert(dry=True).items() if key in state}
        except (RuntimeError, ValueError) as error:
            raise MixqError(
                f"The tensors of {name} don't fit together ({first_line(error)}). Download them again."
            ) from error
        for key, shape in shapes.items():
            if shape != state[key].shape:
                raise MixqError(
                    f"The files give {key} as {list(shape)}, but config.json makes it {list(state[key].shape)}. "
                    "Copy or download them again."
                )
        return list(shapes)


def _one_of(convert: Callable[..., dict[str, Tensor]], name: str) -> Tensor:
    return convert(dry=False)[name]
