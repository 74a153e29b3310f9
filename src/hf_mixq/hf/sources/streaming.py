"""Stops `from_pretrained` from loading FP8 or MXFP4 weights. The model decodes them from its files as it needs them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.quantizers_utils import get_module_from_name

from hf_mixq.hf.errors import refusing
from hf_mixq.hf.internals import conversions_of, ignore_unexpected, own_parameters, record_conversions
from hf_mixq.hf.model.key_mapping import map_keys
from hf_mixq.hf.model.offload import compute_device, supply
from hf_mixq.hf.model.structure import find_block_lists
from hf_mixq.hf.sources.conversion import as_loaded
from hf_mixq.hf.sources.decoded import DecodedTensor
from hf_mixq.spec import MixqError
from hf_mixq.utils import StoredTensor


class Streaming:
    """Makes a model get its FP8 or MXFP4 weights from our decoders.

    Construct it before `from_pretrained` loads the weights, and call `attach` afterwards.
    """

    def __init__(self, model: PreTrainedModel, tensors: Mapping[str, StoredTensor]) -> None:
        self._model = model
        self._blocks = find_block_lists(model)[0]
        self._conversions = conversions_of(model)
        self._readers = dict(self._find_readers(tensors))
        self._expect_again = ignore_unexpected(model, ".")
        # Only the blocks' weights are hidden from Transformers. Outside the blocks it loads the unscaled codes as if
        # they were weights, and `attach` replaces them with the decoded values.
        self._withheld = [
            get_module_from_name(model, key) for key in self._readers if key.startswith(f"{self._blocks}.")
        ]
        for module, name in self._withheld:
            # The parameter becomes a plain attribute. Transformers then doesn't load it, but a parent module's weight
            # initialization still finds it.
            vars(module)[name] = own_parameters(module).pop(name)

    def attach(self) -> None:
        model = self._model
        self._expect_again()
        record_conversions(model, self._conversions)
        devices = [compute_device(block) for block in model.get_submodule(self._blocks).children()]
        for module, name in self._withheld:
            parameters = own_parameters(module)
            restored = {name: vars(module).pop(name)} | parameters  # a weight comes before its bias
            parameters.clear()
            parameters.update(restored)
        prefix = f"{self._blocks}."
        for key, read in self._readers.items():
            block = int(key.removeprefix(prefix).partition(".")[0]) if key.startswith(prefix) else 0
            supply(model, key, read, devices[block])
        if any(original in self._readers for original in model.all_tied_weights_keys.values()):
            model.tie_weights()

    def _find_readers(self, tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[str, Callable[[], Tensor]]]:
        """Yields each parameter that is made from a decoded tensor: its name, and a function that computes it."""
        state = self._model.state_dict()
        names = map_keys(self._model, tensors)
        for name, sources in (names.direct | names.merged).items():
            if not any(isinstance(source, DecodedTensor) for source in sources):
                continue
            load = partial(as_loaded, self._model, self._conversions if name in names.merged else [], name, sources)
            with refusing(f"The tensors of {name} don't fit together", "Download them again."):
                empties = load(lambda source: torch.empty(source.shape, device="meta"))
            for key, empty in empties.items():
                if key not in state:
                    continue
                if empty.shape != state[key].shape:
                    raise MixqError(
                        f"The files give {key} as {list(empty.shape)}, but config.json makes it "
                        f"{list(state[key].shape)}. Copy or download them again."
                    )
                yield key, partial(_decoded, load, key, state[name].dtype)


def _decoded(load: Callable[..., dict[str, Tensor]], key: str, dtype: torch.dtype) -> Tensor:
    return load(lambda source: source.values().to(dtype))[key]
