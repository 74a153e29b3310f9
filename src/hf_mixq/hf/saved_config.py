"""Builds the config.json and generation_config.json to save: the source's files, with the user's edits applied.

They start from the source's files because loaders are known to accept those.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from hf_mixq.hf.internals import config_from_json
from hf_mixq.hf.sources.side_files import GENERATION, without_host_facts

_NO_EDITS = (
    "dtype",
    "quantization_config",
    "_name_or_path",
    "transformers_weights",
    "transformers_version",
    "_from_model_config",
)
_TIED = "tie_word_embeddings"


def _as_json(config: PreTrainedConfig | GenerationConfig, use_diff: bool = False) -> dict[str, Any]:
    """Converts through Transformers' own writer, which spells infinities in a way that JSON allows."""
    return json.loads(config.to_json_string(use_diff))


def _edits(before: PreTrainedConfig | GenerationConfig, after: PreTrainedConfig | GenerationConfig) -> dict[str, Any]:
    old = _as_json(before)
    return {key: value for key, value in _as_json(after).items() if value != old.get(key) and key not in _NO_EDITS}


def _section(stored: Mapping[str, Any], before: Any, after: PreTrainedConfig, with_defaults: bool) -> dict[str, Any]:
    """Returns `stored`, a section of config.json, with every setting in which `after` differs from `before`.

    `before` is the config that `stored` loads as, and `after` is the model's present config.
    """
    parts = {key: part for key, part in vars(after).items() if isinstance(part, PreTrainedConfig)}
    edits = _edits(before, after)
    for key in (key for key in parts if isinstance(stored.get(key), dict) and vars(before).get(key) is not None):
        edits[key] = _section(stored[key], vars(before)[key], parts[key], with_defaults)
    # A setting that the source leaves out takes Transformers' default. That default is written out, since other
    # runtimes have other defaults.
    defaults = _as_json(after, use_diff=True) if with_defaults else {}
    absent = {key: value for key, value in defaults.items() if key not in (*stored, *parts, *_NO_EDITS)}
    # If the source has an edited setting under an older name, that entry is updated too. Otherwise its stale value
    # would override the edit, in Transformers or in another runtime.
    aliases = {alias: edits[key] for alias, key in after.attribute_map.items() if alias in stored and key in edits}
    written = {**stored, **absent, **edits, **aliases}
    if "rope_parameters" in edits and written.keys() & OLDER_ROPE_KEYS:
        written = {key: value for key, value in written.items() if key not in OLDER_ROPE_KEYS}
        written |= older_rope({"model_type": after.model_type, **written})
    return written


def edited_config(model: PreTrainedModel, stored: Mapping[str, Any], with_defaults: bool = True) -> dict[str, Any]:
    def edited(section: Mapping[str, Any]) -> dict[str, Any]:
        return _section(section, config_from_json(model.config, section), model.config, with_defaults)

    is_text_alone = isinstance(stored.get("text_config"), dict) and stored.get("model_type") != model.config.model_type
    if not stored:
        dtype = str(model.dtype).removeprefix("torch.")
        config = _as_json(model.config, use_diff=True) | {"architectures": [type(model).__name__], "dtype": dtype}
    elif is_text_alone and "text_config" not in vars(model.config):
        text = edited(stored["text_config"])
        config = {**stored, "text_config": text}
        if _TIED in text and with_defaults:
            config[_TIED] = text[_TIED]
    else:
        config = edited(stored)
    class_name = type(model).__name__
    if class_name.endswith("ForSequenceClassification"):  # the source's config may name its base's class
        config["architectures"] = [class_name]
    inner = config.get("text_config")
    if isinstance(inner, dict):  # an FP8 source may have its quantization_config in there
        config["text_config"] = {key: value for key, value in inner.items() if key != "quantization_config"}
    return without_host_facts({key: value for key, value in config.items() if key != "transformers_weights"})


def is_edited(model: PreTrainedModel, stored: Mapping[str, Any]) -> bool:
    """Tells whether the model's config differs from what its folder gives."""
    settings = edited_config(model, stored, with_defaults=False)
    plain = without_host_facts(dict(stored))
    return settings != {key: plain.get(key) for key in settings}


def edited_generation_config(model: PreTrainedModel, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns {"generation_config.json": contents} if the model's settings differ from the source's, or else {}."""
    current = getattr(model, "generation_config", None)
    if current is None:
        return {}
    if GENERATION in files:
        before = GenerationConfig.from_dict(json.loads(files[GENERATION]))
    else:
        before = GenerationConfig.from_model_config(model.config)
    return {GENERATION: current.to_json_string().encode()} if _edits(before, current) else {}


def add_stop_tokens(model: PreTrainedModel, tokens: Sequence[int]) -> None:
    """Adds the tokens to each config's `eos_token_id`, since runtimes differ in which config they read."""
    for config in (model.generation_config, model.config.get_text_config(), model.config):
        if hasattr(config, "eos_token_id"):
            known = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
            if not set(tokens) <= set(known):
                config.eos_token_id = [token for token in dict.fromkeys([*tokens, *known]) if token is not None]


OLDER_ROPE_KEYS = frozenset(
    ("rope_theta", "rope_scaling", "partial_rotary_factor", "rope_local_base_freq", "rotary_emb_base", "rotary_pct")
)


def older_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the rope settings as Transformers 4 spelt them. Other runtimes still read those."""
    kind = settings.get("model_type")
    rope = settings.get("rope_parameters") or {}
    older: dict[str, Any] = {}
    if kind in ("gemma3_text", "olmo3") and "full_attention" in rope:
        local = rope.get("sliding_attention") or {}
        rope = rope["full_attention"]
        older = {"rope_local_base_freq": local["rope_theta"]} if local else {}
    if "rope_theta" not in rope:
        return older
    older |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if kind == "gpt_neox":
        return {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    is_plain = rope.get("rope_type", "default") == "default"
    return older | {"rope_scaling": None if is_plain else {"type": rope["rope_type"], **rope}}
