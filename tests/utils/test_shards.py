import json

import psutil
import pytest
import torch

from hf_mixq import MixqError
from hf_mixq.utils.shards import read_headers


def write_sparse(path, gap):
    """Writes a small tensor, and then one of `gap` bytes that takes no room on the disk."""
    header = {
        "small": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
        "large": {"dtype": "U8", "shape": [gap], "data_offsets": [8, 8 + gap]},
    }
    text = json.dumps(header).encode().ljust(256)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + torch.tensor([1.0, 2.0]).numpy().tobytes())
        file.truncate(file.tell() + gap)
    return path


def test_a_file_that_is_larger_than_memory_is_read(tmp_path):
    gap = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    tensors = read_headers([write_sparse(tmp_path / "model.safetensors", gap)])
    assert tensors["large"].nbytes == gap and tensors["small"].read().tolist() == [1, 2]


def test_a_truncated_file_is_named(tmp_path):
    path = write_sparse(tmp_path / "model.safetensors", 64)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(MixqError, match="safetensors is missing or damaged"):
        read_headers([path])
