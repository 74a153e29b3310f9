"""Stops `from_pretrained` from loading FP8 or MXFP4 weights. The model decodes them from its files as it needs them."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from hf_mixq.hf.internals import conversions_of, ignore_unexpected, own_parameters, record_conversions
from hf_mixq.hf.model.offload import compute_device, supply
from hf_mixq.hf.model.structure import find_block_lists
from hf_mixq.hf.sources.decoded import DecodedTensor
from hf_mixq.spec import MixqError, first_line
from hf_mixq.utils import StoredTensor


class Streaming:
    """Makes a model get its FP8 or MXFP4 weights from our decoders.

    Construct it before `from_pretrained` loads the weights, and call `attach` afterwards.
    """

    def __init__(self, model: PreTrainedModel, tensors: Mapping[str, StoredTensor]) -> None:
        self._model = model
        self._blocks = find_block_lists(model)[0]
        self._conversions = conversions_of(model)
        self._readers = self._find_readers(tensors)
        self._expect_again = ignore_unexpected(model, ".")
        # Only the blocks' weights are hidden from Transformers. Outside the blocks it loads the unscaled codes as if
        # they were weights, and `attach` replaces them with the decoded values.
        self._withheld = [key for key in self._readers if key.startswith(f"{self._blocks}.")]
        for module, name in map(self._place, self._withheld):
            # The parameter becomes a plain attribute. Transformers then doesn't load it, but a parent module's weight
            # initialization still finds it.
            vars(module)[name] = own_parameters(module).pop(name)

    def _place(self, key: str) -> tuple[Any, str]:
        owner, _, name = key.rpartition(".")
        return self._model.get_submodule(owner), name

    def attach(self) -> None:
        model = self._model
        self._expect_again()
        record_conversions(model, self._conversions)
        devices = [compute_device(block) for block in model.get_submodule(self._blocks).children()]
        for module, name in map(self._place, self._withheld):
            others = {key: own_parameters(module).pop(key) for key in list(own_parameters(module))}
            own_parameters(module).update({name: vars(module).pop(name), **others})
        prefix = f"{self._blocks}."
        for key, read in self._readers.items():
            block = int(key.removeprefix(prefix).partition(".")[0]) if key.startswith(prefix) else 0
            supply(*self._place(key), read, devices[block])
        if any(original in self._readers for original in model.all_tied_weights_keys.values()):
            model.tie_weights()

    def _find_readers(self, tensors: Mapping[str, StoredTensor]) -> dict[str, Callable[[], Tensor]]:
        """Maps the name of each parameter that is made from a decoded tensor to a function that computes its values."""
        state = self._model.state_dict()
        renamings = [step for step in self._conversions if isinstance(step, WeightRenaming)]
        converters = [step for step in self._conversions if isinstance(step, WeightConverter)]
        groups: dict[str, list[tuple[str | None, StoredTensor]]] = defaultdict(list)
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self._model.base_model_prefix, state)
            if name not in state and key in state:
                name = key
                pattern = None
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
        converted = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}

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
