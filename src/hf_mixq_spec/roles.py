"""The least bits for each role. Hard floors always hold; soft ones give way when the budget demands."""

from collections.abc import Mapping

from hf_mixq.quant.layer import ROLES
from hf_mixq_spec.errors import MixqError, suggest
from hf_mixq.quant.types import parse_width

HARD_FLOORS = {"mla.a": 8, "lin_attn.ab": 8, "ssm.x_dt": 8}

_DYNQUANT = {
    "lm_head": 8,
    **dict.fromkeys(("embedding", "attention", "lin_attn", "mlp.gate", "expert.gate"), 4),
    **dict.fromkeys(("mlp.up", "mlp.down"), 3),
    **dict.fromkeys(("expert.up", "expert.down"), 2),
}


def soft_floors(floors: object) -> dict[str, int]:
    """Floors by role. A key such as "mlp" stands for all roles that start with it."""
    if floors is None:
        return {}
    if floors == "dynquant":
        return dict(_DYNQUANT)
    if not isinstance(floors, Mapping):
        raise MixqError(f'floors={floors!r} is neither "dynquant" nor a mapping such as {{"attention": 4}}.')
    found: dict[str, int] = {}
    for key in sorted(floors, key=lambda key: len(str(key))):
        roles = [role for role in ROLES if role == key or role.startswith(f"{key}.")]
        if not roles:
            raise MixqError(f"floors: {key!r} is not a role.{suggest(str(key), ROLES)} Roles: {', '.join(ROLES)}.")
        found |= dict.fromkeys(roles, int(parse_width(floors[key], f"floors[{key!r}]").bits))
    return found
