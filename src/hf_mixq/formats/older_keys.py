"""The rope settings as Transformers 4 spelt them in config.json. Other runtimes still read those."""

from collections.abc import Mapping
from typing import Any

OLDER_ROPE_KEYS = frozenset(
    ("rope_theta", "rope_scaling", "partial_rotary_factor", "rope_local_base_freq", "rotary_emb_base", "rotary_pct")
)


def older_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    kind, rope, older = settings.get("model_type"), settings.get("rope_parameters") or {}, {}
    if kind in ("gemma3_text", "olmo3") and "full_attention" in rope:
        local = rope.get("sliding_attention") or {}
        rope, older = rope["full_attention"], {"rope_local_base_freq": local["rope_theta"]} if local else {}
    if "rope_theta" not in rope:
        return older
    older |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if kind == "gpt_neox":
        return {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    is_plain = rope.get("rope_type", "default") == "default"
    return older | {"rope_scaling": None if is_plain else {"type": rope["rope_type"], **rope}}
