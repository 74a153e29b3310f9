"""Lets llama.cpp's converter read a 4-bit source as a float model, without a float copy on the disk.

The converter gets a safetensors file that has only a header. `install` patches the gguf package, so that reading a
tensor of that file decodes the source's.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.origin import Origin
from hf_mixq.utils import TensorInfo
from hf_mixq.utils.shards import DTYPES

HEADER = "model-decoded.safetensors"


def write_header(folder: Path, source: Path, tensors: Mapping[str, TensorInfo]) -> None:
    names = {dtype: name for name, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"source": str(source.absolute())}}
    start = 0
    for key, tensor in tensors.items():
        header[key] = {
            "dtype": names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, start + tensor.nbytes],
        }
        start += tensor.nbytes
    text = json.dumps(header).encode()
    (folder / HEADER).write_bytes(len(text).to_bytes(8, "little") + text)


def install(folder: Path) -> None:
    """Patches the gguf package for good, so it needs a process of its own."""
    import gguf

    file = folder / HEADER
    source = FileSource.find(Origin.of(Path(json.loads(file.read_bytes()[8:])["__metadata__"]["source"])))
    assert source is not None
    tensors = source.decoded().tensors
    keys = {local.data_range.offset: key for key, local in gguf.utility.SafetensorsLocal(file).tensors.items()}

    def decoded_bytes(local: Any) -> Any:
        return tensors[keys[local.data_range.offset]].read().contiguous().view(-1).view(torch.uint8).numpy()

    gguf.utility.LocalTensor.mmap_bytes = decoded_bytes  # type: ignore[method-assign,assignment]
