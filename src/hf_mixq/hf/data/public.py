"""Calibration text from public data sets, for a model that would take too long to write its own."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from huggingface_hub import HfApi
from torch import Tensor

from hf_mixq.hf.data.columns import Conversation, Document
from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.errors import refusing

_PATIENCE = 10  # seconds to wait for the Hub's first answer
_C4 = ("allenai/c4", "1588ec454efa1a09f29cd18ddd04fe05fc8653a2")


class _Source(NamedTuple):
    repo: str
    revision: str
    config: str | None = None
    split: str = "train"


_CHAT = _Source("HuggingFaceH4/ultrachat_200k", "8049631c405ae6576f93f445c6b8166f76f5505a", split="train_sft")
_CODE = _Source("ise-uiuc/Magicoder-OSS-Instruct-75K", "5f839b1f368a76b161028bb9edff055db34022b2")
_ENGLISH, _CHINESE, _RUSSIAN = (_Source(*_C4, language) for language in ("en", "zh", "ru"))
# Samples come from the sources in these turns. Experts specialize, so code and other scripts must be there.
_TURNS = (_CHAT, _ENGLISH, _CODE, _CHINESE, _CHAT, _ENGLISH, _CODE, _CHAT, _RUSSIAN, _CHAT)
_REPOS = {source.repo: source.revision for source in _TURNS}
NAME = "from " + ", ".join(f"{repo}@{revision[:7]}" for repo, revision in _REPOS.items())


def is_reachable() -> bool:
    """Asks the Hub once for each data set, since `datasets` would go on trying for minutes."""
    try:
        for repo, revision in _REPOS.items():
            HfApi().dataset_info(repo, revision=revision, timeout=_PATIENCE, expand=["sha"])
    except Exception:  # the Hub client's errors share no base class
        return False
    return True


def public_samples(encoder: Encoder) -> Iterator[Tensor]:
    samples = {source: _samples(source, encoder) for source in _TURNS}
    for source in itertools.cycle(_TURNS):
        with refusing(f"Could not read the dataset {source.repo}", "Run again, or give a dataset of your own."):
            sample = next(samples[source])
        yield sample


def _samples(source: _Source, encoder: Encoder) -> Iterator[Tensor]:
    import datasets

    rows = datasets.load_dataset(
        source.repo, source.config, split=source.split, revision=source.revision, streaming=True
    )
    # No document fills more than one sample, so that the text is varied.
    yield from encoder.pack((encoder.encode(_document(row), most=encoder.length) for row in rows), encoder.length)


def _document(row: dict[str, Any]) -> Document:
    if "problem" in row:
        return Conversation(
            [{"role": "user", "content": row["problem"]}, {"role": "assistant", "content": row["solution"]}]
        )
    return Conversation(row["messages"]) if "messages" in row else row["text"]
