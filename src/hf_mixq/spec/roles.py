"""A layer's role, by its name, and the least bits for each role."""

import re
from collections.abc import Mapping
from functools import lru_cache

from hf_mixq.spec.errors import MixqError, suggest
from hf_mixq.spec.names import Width, parse_width

# The first match wins.
_ROLES = {
    "lm_head": r"(^|\.)(lm_head|embed_out)$",
    "embedding": r"(^|\.)(embed_tokens\w*|wte|embed_in|word_embeddings)$",
    "router": r"\.(gate|router(\.\w+)?|shared_expert_gate|modality_router)$",
    "expert.gate": r"\.experts\.\d+\.(gate_proj|w1)$",
    "expert.up": r"\.experts\.\d+\.(up_proj|w3)$",
    "expert.down": r"\.experts\.\d+\.\w+$",
    "mla.a": r"\.(q_a_proj|kv_a_proj\w*)$",
    "lin_attn.ab": r"\.in_proj_(a|b|ba)$",
    "ssm.x_dt": r"\.(x_proj|dt_proj)$",
    "lin_attn": r"\.(linear_attn|mamba|mixer|conv)\.",
    "attention": r"\.\w*(attn|attention)(?!_hyper_connection)\w*\.",
    "mlp.gate": r"\.(gate_proj|gate_up_proj|w1)$",
    "mlp.up": r"\.(up_proj|c_fc|fc1|fc_in|w3|dense_h_to_4h)$",
    "mlp.down": r"\.(down_proj|c_proj|fc2|fc_out|w2|dense_4h_to_h)$",
    "other": r"",
}


ROLES = tuple(_ROLES)


def role_of(name: str) -> str:
    return _role_of(re.sub(r"\.experts\.\d+\.", ".experts.0.", name))


@lru_cache(maxsize=256)
def _role_of(name: str) -> str:
    return next(role for role, pattern in _ROLES.items() if re.search(pattern, name))


# The least bits for these roles, whatever the budget. Those from `soft_floors` give way if the budget is too small.
HARD_FLOORS = {"mla.a": 8, "lin_attn.ab": 8, "ssm.x_dt": 8}

_DYNQUANT = {
    "lm_head": 8,
    "embedding": 4,
    "attention": 4,
    "lin_attn": 4,
    "mlp.gate": 4,
    "expert.gate": 4,
    "mlp.up": 3,
    "mlp.down": 3,
    "expert.up": 2,
    "expert.down": 2,
}


def soft_floors(floors: object) -> dict[str, Width]:
    """Returns the narrowest type that the `floors` option allows for each role, as a number of bits or a name.

    A key such as "mlp" stands for all roles that start with it.
    """
    if floors is None:
        return {}
    if floors == "dynquant":
        return dict(_DYNQUANT)
    if not isinstance(floors, Mapping):
        raise MixqError(f'floors={floors!r} is neither "dynquant" nor a mapping such as {{"attention": 4}}.')
    by_role: dict[str, Width] = {}
    for key in sorted(floors, key=lambda key: len(str(key))):  # so that "mlp.up" overrides "mlp"
        roles = [role for role in ROLES if role == key or role.startswith(f"{key}.")]
        if not roles:
            raise MixqError(f"floors: {key!r} is not a role.{suggest(str(key), ROLES)} Roles: {', '.join(ROLES)}.")
        by_role |= dict.fromkeys(roles, parse_width(floors[key], f"floors[{key!r}]"))
    return by_role
