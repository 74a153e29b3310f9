"""What Transformers will expect of a packed checkpoint, worked out from its config alone."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from hf_mixq.errors import MixqError
from hf_mixq.layers import EXPERT, portable_name
from hf_mixq.model.opening import empty_model, read_config
from hf_mixq.model.survey import survey_model

_PACKED_PARTS = ("qweight", "qzeros", "scales", "g_idx", "trits", "negative_scales")


@dataclass(frozen=True)
class Expected:
    shapes: dict[str, tuple[int, int]]  # of the matrices that can be packed, by portable name
    tied: bool
    missing: list[str]  # tensors that the model has and the files lack
    unused: set[str]  # the reverse, for float matrices
    loaded: Callable[[str], str]  # the loaded name of a stored tensor


def expect(folder: Path, keys: Collection[str]) -> Expected | None:
    """None for an architecture that Transformers doesn't have."""
    try:
        config = read_config(folder)
        config.quantization_config = None
        model = empty_model(config)
        survey = survey_model(model)
    except MixqError:
        return None
    state, steps = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]

    def loaded(key: str) -> str:
        owner, _, part = key.rpartition(".")
        key = f"{owner}.weight" if part in _PACKED_PARTS else key
        name = rename_source_key(
            key, renamings, [] if EXPERT.match(owner) else converters, model.base_model_prefix, state
        )[0]
        return key if name not in state and key in state else name

    present = {portable_name(loaded(key)): key for key in keys}
    banks = {layer.bank for layer in survey.layers if layer.bank}
    wanted = [key for key in state if key.rpartition(".")[0] not in banks]
    wanted += [
        layer.name for layer in survey.layers if layer.bank and portable_name(f"{layer.bank}.down_proj") not in present
    ]
    spare = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    if any(portable_name(copy) in present for copy in model.all_tied_weights_keys):
        spare |= {key for key in model.all_tied_weights_keys.values() if f"{survey.head}.qweight" not in keys}
    # One stored tensor may be split into several at loading; then only the first of them shows up by name.
    splits = any(len(step.target_patterns) > 1 for step in converters)
    missing = [] if splits else [key for key in wanted if portable_name(key) not in present and key not in spare]
    known = {portable_name(key) for key in (*state, *wanted)}
    unused = {key for key in keys if portable_name(loaded(key)) not in known}
    shapes = {portable_name(layer.name): (layer.rows, layer.columns) for layer in survey.layers}
    return Expected(shapes, survey.tied, missing, unused, loaded)
