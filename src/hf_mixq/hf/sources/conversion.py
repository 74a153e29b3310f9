"""Repeats what `from_pretrained` does to stored tensors, such as stacking the experts of a block into one tensor."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from hf_mixq.utils import TensorInfo


def as_loaded(
    model: PreTrainedModel, steps: Sequence[Any], name: str, sources: Sequence[TensorInfo], read: Callable[..., Tensor]
) -> dict[str, Tensor]:
    """Returns the model's tensors that loading makes of `sources`, each of which is read with `read`.

    `name` and `sources` are an entry of a `KeyMapping`, and `steps` are the rules by which loading converts them.
    """
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    _, pattern = rename_source_key(sources[0].key, renamings, converters)
    if pattern is None:
        return {name: read(sources[0])}
    # Of several converters with the same pattern, Transformers takes the last.
    converter = copy.deepcopy(next(step for step in reversed(converters) if pattern in step.source_patterns))
    for source in sorted(sources, key=lambda source: dot_natural_key(source.key)):
        _, pattern = rename_source_key(source.key, renamings, converters)
        converter.add_tensor(name, source.key, pattern, partial(read, source))
    results = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
