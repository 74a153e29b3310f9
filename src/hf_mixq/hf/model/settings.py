"""Reads the settings of a language model's config that a runtime must follow."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from hf_mixq.hf.model.structure import context_length

NEGLIGIBLE_EPSILON = 1e-4  # below it, a norm gives nearly the same with any epsilon
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act")
_SAME_ACTIVATION = {"swish": "silu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python"), "gelu"
)


def rope_of(config: object) -> Mapping[str, Any]:
    """Returns the rope's parameters. If they differ between blocks, returns those of the full-attention blocks."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get("full_attention", parameters) or {}


def local_rope_of(config: object) -> Mapping[str, Any]:
    """Returns the rope parameters of the sliding-window blocks, if they have their own."""
    return (getattr(config, "rope_parameters", None) or {}).get("sliding_attention") or {}


def rope_switch(config: object) -> int | None:
    """Returns the length past which the rope's scaling changes, if a text can get that long."""
    rope = rope_of(config)
    switches = rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta")
    length = rope.get("original_max_position_embeddings")
    return length if switches and length and length < (context_length(config) or math.inf) else None


def sliding_window(config: object) -> int | None:
    """Returns the sliding window's size, if any block has one and a text can be longer than that."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if not isinstance(window, int) or "sliding_attention" not in kinds:
        return None
    return window if 0 < window < (context_length(config) or math.inf) else None


def full_attention_period(config: object) -> int | None:
    """Returns N if exactly every Nth block has full attention, or None if there is no such pattern.

    If no block has full attention, N is the number of blocks plus one.
    """
    kinds = list(getattr(config, "layer_types", None) or ())
    period = [*kinds, "full_attention"].index("full_attention") + 1
    is_regular = all((kind == "full_attention") == ((index + 1) % period == 0) for index, kind in enumerate(kinds))
    return period if is_regular else None


def changed_activations(config: object) -> Iterator[str]:
    """Yields the activation settings that differ from the architecture's default, which other runtimes hard-code."""
    for key in _ACTIVATION_KEYS:
        given = getattr(config, key, None)
        usual = getattr(type(config), key, None)
        if isinstance(given, str) and isinstance(usual, str):
            if _SAME_ACTIVATION.get(given, given) != _SAME_ACTIVATION.get(usual, usual):
                yield f"{key}={given!r}"


def other_values(config: Any, built_in: Mapping[str, Mapping[str, object]]) -> Iterator[str]:
    """Yields the settings that differ from the values that a runtime hard-codes.

    `built_in` maps a string of space-separated model types to the {setting: value} that the runtime uses for them.
    """
    kind = config.model_type.removesuffix("_text")
    for kinds, values in built_in.items():
        for key, value in values.items() if kind in kinds.split() else ():
            given = getattr(config, key, value)
            if (given or None) != (value or None):
                yield f"{key}={given!r}"
