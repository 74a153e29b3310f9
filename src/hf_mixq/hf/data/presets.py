"""The data sets that the GPTQ paper calibrates on, under the names that other tools give them."""

import itertools
import random
from typing import Any

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.errors import refusing
from hf_mixq.spec import MixqError

_WIKITEXT_ROWS = 1000
_C4_FILES = {"train": "en/c4-train.00000-of-01024.json.gz", "validation": "en/c4-validation.00000-of-00008.json.gz"}


def _load(name: str, held_out: bool) -> Any:
    import datasets

    with refusing(f"Could not fetch the {name} dataset", "Give a local file instead."):
        if name == "wikitext2":
            return datasets.load_dataset(
                "Salesforce/wikitext", "wikitext-2-raw-v1", split="test" if held_out else "train"
            )
        split = "validation" if held_out else "train"
        return datasets.load_dataset("allenai/c4", split=split, data_files={split: _C4_FILES[split]})


def preset_windows(name: str, encoder: Encoder, count: int, seed: int, held_out: bool) -> list[list[int]]:
    """Returns `count` runs of tokens, each from a random place of a document that is long enough."""
    rows = _load(name, held_out)
    chance = random.Random(seed)
    if name == "wikitext2":  # its rows are single paragraphs, so they are joined into one document
        documents: Any = [encoder.tokens("".join(text or " \n" for text in rows[:_WIKITEXT_ROWS]["text"]))]
    else:
        documents = (encoder.tokens(rows[row]["text"]) for row in chance.sample(range(len(rows)), len(rows)))
    long_enough = list(itertools.islice((ids for ids in documents if len(ids) >= encoder.length), count))
    if not long_enough:
        raise MixqError(f"{name} has no text of {encoder.length:,} tokens. Lower seq_len.")
    windows = []
    for ids in itertools.islice(itertools.cycle(long_enough), count):
        start = chance.randint(0, len(ids) - encoder.length)
        windows.append(encoder.with_bos(ids[start : start + encoder.length]))
    return windows
