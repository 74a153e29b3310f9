"""Stops `from_pretrained` from loading some weights, which the model then reads from its files as it needs them.

Those are quantized weights, and experts that go to the disk, of which Transformers would first write a copy there.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.accelerate import expand_device_map
from transformers.quantizers.quantizers_utils import get_module_from_name

from hf_mixq.hf.errors import refusing
from hf_mixq.hf.internals import conversions_of, ignore_unexpected, own_parameters, record_conversions
from hf_mixq.hf.model.experts import layout_of
from hf_mixq.hf.model.key_mapping import map_keys
from hf_mixq.hf.model.offload import StoredExperts, compute_device, supply
from hf_mixq.hf.model.structure import find_block_lists
from hf_mixq.hf.sources.conversion import as_loaded
from hf_mixq.hf.sources.decoded import DecodedTensor
from hf_mixq.quant.layer import PROJECTIONS, expert_part, portable_name
from hf_mixq.spec import MixqError
from hf_mixq.utils import StoredTensor


class Streaming:
    """Makes a model get some of its weights from our readers.

    Construct it before `from_pretrained` loads the weights, and call `attach` afterwards.
    """

    def __init__(
        self, model: PreTrainedModel, tensors: Mapping[str, StoredTensor], on_disk: Collection[str] = ()
    ) -> None:
        """It takes the weights that need decoding, and the parameters named in `on_disk`."""
        self._model = model
        self._on_disk = on_disk
        self._blocks = find_block_lists(model)[0]
        self._conversions = conversions_of(model)
        self._readers = dict(self._find_readers(tensors))
        self._expect_again = ignore_unexpected(model, ".")
        # Outside the blocks, Transformers loads unscaled FP8 codes as if they were weights, and `attach` replaces them
        # with the decoded values. Packed codes have another shape, so those are hidden from it there too.
        packed = {
            name
            for name, (source, *_) in map_keys(model, tensors).direct.items()
            if isinstance(source, DecodedTensor) and source.parts[0].shape != source.shape
        }
        self._withheld = [
            get_module_from_name(model, key)
            for key in self._readers
            if key.startswith(f"{self._blocks}.") or key in packed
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
        """Yields each parameter that we read: its name, and a function that computes it."""
        state = self._model.state_dict()
        names = map_keys(self._model, tensors)
        for name, sources in (names.direct | names.merged).items():
            if name not in self._on_disk and not any(isinstance(source, DecodedTensor) for source in sources):
                continue
            convert = partial(as_loaded, self._model, self._conversions if name in names.merged else [], name)
            load = partial(convert, sources)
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
                whole = partial(_decoded, load, key, state[name].dtype)
                parts = _by_expert(convert, key, sources)
                yield key, StoredExperts(whole, parts) if parts else whole


def _by_expert(convert: Callable[..., dict[str, Tensor]], key: str, sources: Sequence[Any]) -> list[list[StoredTensor]]:
    """Sorts the sources of a parameter of experts by projection and expert, if loading merely joins and stacks them.

    That is tried on the first expert. For any other parameter, the list is empty.
    """
    places = [expert_part(portable_name(source.key)) for source in sources]
    found = {(place.projection, place.index): source for place, source in zip(places, sources, strict=True) if place}
    projections = [name for name in PROJECTIONS if (name, 0) in found]
    count = len(sources) // max(len(projections), 1)
    if len(sources) == 1 or found.keys() != set(itertools.product(projections, range(count))) or not found:
        return []
    parts = [[found[name, expert] for expert in range(count)] for name in projections]
    firsts = [tensors[0] for tensors in parts]
    loaded = convert(firsts, StoredTensor.read)[key]
    return parts if loaded.ndim == 3 and loaded.equal(torch.cat([tensor.read() for tensor in firsts])[None]) else []


def experts_on_disk(model: PreTrainedModel, device_map: object) -> set[str]:
    """Names the parameters of fused experts that a finished device map puts on the disk."""
    if not isinstance(device_map, Mapping) or "disk" not in device_map.values():
        return set()
    layouts = {name: layout_of(module) for name, module in model.named_modules()}
    keys = [f"{name}.{parameter}" for name, layout in layouts.items() if layout for parameter in layout.projections]
    return {key for key, place in expand_device_map(device_map, keys).items() if place == "disk"}


def _decoded(load: Callable[..., dict[str, Tensor]], key: str, dtype: torch.dtype) -> Tensor:
    return load(lambda source: source.values().to(dtype))[key]
