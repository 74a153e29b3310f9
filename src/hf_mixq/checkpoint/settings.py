"""config.json and generation_config.json: the source's, which every loader is known to read, with the user's edits."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

_GENERATION = "generation_config.json"
_NO_EDITS = (
    "dtype",
    "quantization_config",
    "_name_or_path",
    "transformers_weights",
    "transformers_version",
    "_from_model_config",
)


def _as_json(config: PreTrainedConfig | GenerationConfig, use_diff: bool = False) -> dict[str, Any]:
    """Through Transformers' own writer, which spells infinities in a way that JSON allows."""
    return json.loads(config.to_json_string(use_diff))


def _with_edits(stored: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    edited = dict(stored)
    for key, value in after.items():
        if value != (old := before.get(key)) and key not in _NO_EDITS:
            is_section = isinstance(value, dict) and "model_type" in value and isinstance(stored.get(key), dict)
            edited[key] = _with_edits(stored[key], old or {}, value) if is_section else value
    return edited


def edited_config(model: PreTrainedModel, stored: Mapping[str, Any]) -> dict[str, Any]:
    def edited(section: Mapping[str, Any]) -> dict[str, Any]:
        plain = model.config._decode_special_floats(copy.deepcopy(dict(section)))
        return _with_edits(section, _as_json(type(model.config).from_dict(plain)), _as_json(model.config))

    if not stored:
        dtype = str(model.dtype).removeprefix("torch.")
        config = _as_json(model.config, use_diff=True) | {"architectures": [type(model).__name__], "dtype": dtype}
    elif stored.get("model_type") == model.config.model_type:
        config = edited(stored)
    elif isinstance(stored.get("text_config"), dict):  # a multimodal checkpoint that was loaded as text alone
        config = {**stored, "text_config": edited(stored["text_config"])}
    else:
        config = dict(stored)
    if (kind := type(model).__name__).endswith("ForSequenceClassification"):  # its base may have been another kind
        config["architectures"] = [kind]
    if isinstance(text := config.get("text_config"), dict):  # that of an FP8 source
        config["text_config"] = {key: value for key, value in text.items() if key != "quantization_config"}
    return {key: value for key, value in config.items() if key not in ("_name_or_path", "transformers_weights")}


def edited_generation_config(model: PreTrainedModel, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The file, if the model's settings are no longer those that the source would give."""
    if (current := getattr(model, "generation_config", None)) is None:
        return {}
    if _GENERATION in files:
        before = GenerationConfig.from_dict(json.loads(files[_GENERATION]))
    else:
        before = GenerationConfig.from_model_config(model.config)
    is_edited = _with_edits({}, _as_json(before), _as_json(current))
    return {_GENERATION: current.to_json_string().encode()} if is_edited else {}
