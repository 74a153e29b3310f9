from dataclasses import replace

import pytest

from hf_mixq.hf.data.encoder import Encoder
from hf_mixq.hf.data.tokenize import dataset_samples
from hf_mixq.spec.datasets import require_dataset
from tests import tiny


@pytest.fixture(scope="session")
def encoder():
    return Encoder(tiny.tokenizer(), tiny.VOCABULARY)


@pytest.fixture(scope="session")
def rows(encoder):
    def read(dataset, column=None, length=10_000, most=99, **options):
        require_dataset(dataset, "dataset")
        found = dataset_samples(dataset, replace(encoder, length=length), column=column, most=most, **options)
        return [row.tolist() for row in found]

    return read


@pytest.fixture(scope="session")
def seen(rows, encoder):
    """seen(dataset): what the model is given, as text."""
    return lambda *arguments, **options: "¶".join(map(encoder.tokenizer.decode, rows(*arguments, **options)))
