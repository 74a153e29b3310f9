"""Which layers a name pattern means."""

import fnmatch
import re
from collections.abc import Collection

from hf_mixq.errors import MixqError, suggest


def matching(pattern: str, names: Collection[str], option: str) -> set[str]:
    """Names that hold the pattern as whole dotted parts, with shell wildcards; failing that, as a regex."""
    wildcard = re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*"))
    found = {name for name in names if wildcard.match(f".{name}.")}
    if not found and re.search(r"[\\^$(|+*\[]", pattern):
        try:
            found = {name for name in names if re.search(pattern, name)}
        except re.error:
            found = set()
    if not found:
        parts = pattern.count(".") + 1
        endings = {".".join(name.split(".")[-parts:]) for name in names}
        hint = suggest(pattern, endings) or f" Names look like {max(names, key=len)!r}."
        raise MixqError(f"{option}: {pattern!r} matches no layer.{hint}")
    return found
