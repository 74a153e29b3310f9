"""Describes the memory that serves a checkpoint, and where llama.cpp keeps it, for cards and the terminal."""

from collections.abc import Iterator

from hf_mixq.spec import format_size
from hf_mixq.spec.reports import Placement, Serving

_NOTABLE_SHARE = 0.05  # a smaller part of a budget or of a need isn't worth a reader's attention


def both_sides(placement: Placement) -> str:
    ram = f"{format_size(placement['ram_bytes'])} of RAM"
    return f"{format_size(placement['card_bytes'])} on the card and {ram}" if placement["card_bytes"] else ram


def memory_text(serving: Serving) -> str:
    return both_sides(serving["placement"]) if "ram_bytes" in serving else format_size(serving["total_bytes"])


def card_alone_text(serving: Serving) -> str:
    """Older reports have only the need of the whole file, in one memory."""
    return both_sides(serving["card_alone"]) if "card_alone" in serving else format_size(serving["total_bytes"])


def _in_ram(placement: Placement) -> str:
    if not placement["card_bytes"]:
        return "Everything"
    parts = ["The embedding"]
    if placement["cpu_moe_blocks"] > placement["cpu_blocks"]:
        parts.append(f"the experts of {_first_blocks(placement['cpu_moe_blocks'])}")
    if placement["cpu_blocks"]:
        parts.append(f"all of {_first_blocks(placement['cpu_blocks'])}")
    return ", and ".join(parts)


def _first_blocks(count: int) -> str:
    return "the first block" if count == 1 else f"the first {count} blocks"


def placement_rows(placement: Placement, unused_ram: int = 0) -> Iterator[tuple[str, str]]:
    reads = []
    bandwidths = []
    if placement["card_bytes"]:
        reads.append(f"{format_size(placement['card_read_bytes'])} from the card")
        bandwidths.append(f"{placement['card_bandwidth'] / 1e9:.0f} GB/s on the card")
    if placement["ram_read_bytes"]:
        reads.append(f"{format_size(placement['ram_read_bytes'])} from RAM")
        bandwidths.append(f"{placement['ram_bandwidth'] / 1e9:.0f} GB/s in RAM")
    speed = placement["tokens_a_second"]
    yield "In RAM", f"{_in_ram(placement)} (`{placement['flags']}`)"
    yield "Weights that a token reads", " and ".join(reads)
    yield "Tokens a second", f"At most {speed:,.{1 if speed < 10 else 0}f}, with {' and '.join(bandwidths)}"
    if unused_ram > _NOTABLE_SHARE * (unused_ram + placement["ram_bytes"]):
        yield (
            "RAM left",
            f"{format_size(unused_ram)}, since no wider type that fits there would lower the KL noticeably",
        )
