"""Fixes the date that some chat templates put in the prompt, so that runs on different days give the same files."""

import json
import re
from collections.abc import Callable
from datetime import datetime

_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


def with_fixed_date(template: str, date: Callable[[str], str] = datetime(2025, 1, 15).strftime) -> str:
    """Replaces each `strftime_now(format)` call in the template with the text `date(format)`.

    The template's source is edited, since Transformers passes no function into a template.
    """
    return _CALL.sub(lambda call: json.dumps(date(call[2])), template)
