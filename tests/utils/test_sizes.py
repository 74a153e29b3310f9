import contextlib

import pytest
from accelerate.utils import convert_file_size_to_int

from hf_mixq.spec.sizes import parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [("4gb", 4e9), ("8.2GB", 82e8), ("500M", 5e8), ("4Gi", 2**32), ("1TB", 1e12), ("4e9", 4e9), ("1_000 B", 1000)],
)
def test_sizes_that_accelerate_refuses_or_reads_otherwise(size, expected):
    assert parse_size(size, "size") == expected
    with contextlib.suppress(ValueError):
        assert convert_file_size_to_int(size) != expected
