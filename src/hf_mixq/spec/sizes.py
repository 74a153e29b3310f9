"""Byte counts as people write them."""

import math
import re

from hf_mixq.spec.errors import MixqError

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(value: object, option: str) -> int:
    """Returns the bytes that a number or a string such as "4GB" stands for.

    accelerate's parser won't do: it reads "4gb" as gigabits and "8.2GB" a byte short, and refuses "500M" and "1TB".
    """
    number = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        number = value
    elif isinstance(value, str):
        match = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\d)?)\s*(?:([kmgt])(i?))?b?", value.strip().lower())
        if match:
            number = float(match[1].replace("_", "")) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""]
    if not 1 <= number < 2**63:
        raise MixqError(f'{option}={value!r} is not a size. Give bytes, or a string such as "4GB" or "3.5GiB".')
    return int(number + 1e-6)


def parse_machine(text: str) -> tuple[int, int, int]:
    """Returns the number of GPUs, the bytes of each and the bytes of RAM, for a text such as "8x80GB,1TB"."""
    gpu, _, ram = (part.strip().lower() for part in re.sub("[;+]", ",", str(text)).partition(","))
    parts = re.fullmatch(r"(?:(\d{1,4})\s*[x×*]\s*)?(.*)", gpu, re.DOTALL)
    assert parts
    has_none = re.fullmatch(r"0+\s*([kmgt]i?)?b?", parts[2]) or (parts[1] and not int(parts[1]))
    try:
        sizes = [parse_size(size, "machine") for size in ([ram] if has_none else [parts[2], ram])]
    except MixqError:
        sizes = [0]
    if min(sizes) < 1_000_000:  # a unit was left out
        raise MixqError(
            f"--machine {text!r:.60} (machine=) is not a GPU's memory and then the RAM, each with its unit. Give "
            "one such as 24GB,128GB, or 8x80GB,1TB for several GPUs, or 0,64GB for none."
        )
    return (0, 0, sizes[0]) if has_none else (int(parts[1] or 1), sizes[0], sizes[1])


def format_size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= factor:
            return f"{count / factor:.2f} {unit}"
    return f"{count:.0f} B"


def size_argument(count: int) -> str:
    """Writes a size as a flag takes it, rounded up to three digits so that it is never too little."""
    step = 10 ** max(len(str(count)) - 3, 0)
    number, unit = format_size(-(-count // step) * step).split()
    return f"{float(number):g}{unit}"
