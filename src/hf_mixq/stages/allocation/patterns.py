"""Which layers a name pattern means."""

import fnmatch
import re
from collections.abc import Collection

from hf_mixq_spec.errors import MixqError, suggest
from hf_mixq.utils.patterns import compiled


def matching(pattern: str, names: Collection[str], option: str) -> set[str]:
    """Names that hold the pattern as whole dotted parts, with shell wildcards; failing that, as a regex."""
    wildcard = re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*"))
    found = {name for name in names if wildcard.match(f".{name}.")}
    if not found and re.search(r"[\\^$(|+*\[]", pattern):
        try:
            found = set(filter(compiled(pattern).search, names))
        except MixqError as error:
            raise MixqError(f"{option}: {pattern!r:.100} matches no layer by name. {error}") from None
    if not found:
        parts = pattern.count(".") + 1
        endings = {".".join(name.split(".")[-parts:]) for name in names}
        hint = suggest(pattern, endings) or f" Names look like {max(names, key=len)!r}."
        raise MixqError(f"{option}: {pattern!r} matches no layer.{hint}")
    return found
