"""Regular expressions that come from users and their files. Some take longer to match than anyone would wait."""

import functools
import math
import time

import regex

from hf_mixq.spec import MixqError

_SECONDS = 2.0  # a pattern's full time budget
_SECONDS_A_MATCH = 1e-3  # what each match adds back to the budget
_MOST_REPEATS = 100_000  # compiling unrolls counted repeats, and nested ones multiply


class Pattern:
    """Matches within a time budget, which each match tops up a little. It uses `regex`, since `re` has no timeout."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._left = _SECONDS
        if math.prod(max(int(count), 1) for count in regex.findall(r"\{(\d{1,20})", text)) > _MOST_REPEATS:
            raise self._too_slow()
        try:
            self._compiled = regex.compile(text)
        except (regex.error, OverflowError, RecursionError) as error:
            raise MixqError(f"{text!r:.100} is no regular expression: {error}.") from None

    def _too_slow(self) -> MixqError:
        return MixqError(f"The pattern {self.text!r:.100} takes too long to match. Simplify it, or name the layers.")

    def _run(self, method: str, name: str) -> bool:
        start = time.process_time()
        try:
            match = getattr(self._compiled, method)(name, timeout=_SECONDS)
        except TimeoutError:
            raise self._too_slow() from None
        self._left = min(self._left + _SECONDS_A_MATCH - (time.process_time() - start), _SECONDS)
        if self._left < 0:
            raise self._too_slow()
        return match is not None

    search = functools.partialmethod(_run, "search")
    match = functools.partialmethod(_run, "match")
    fullmatch = functools.partialmethod(_run, "fullmatch")


compiled = functools.lru_cache(maxsize=4096)(Pattern)
