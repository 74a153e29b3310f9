"""Finds signs that a float GGUF which a user gave is not whole."""

import re

import numpy as np
from gguf import MODEL_ARCH_NAMES, TENSOR_NAMES
from numpy.typing import NDArray

from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel

_LEAST_RUN = 64  # bytes


def unknown_tensor(gguf: GgufModel) -> str | None:
    """Names a tensor that llama.cpp would refuse the file for. It skips architectures that the gguf package lacks."""
    if gguf.architecture not in MODEL_ARCH_NAMES.values():
        return None
    known = {name.replace("{bid}", "").replace("{xid}", "") for name in TENSOR_NAMES.values()}
    for name in gguf.tensors:
        stem = re.sub(r"(?<=\.)\d+(?=\.|$)|\.(weight|bias|scale)$", "", name)
        if stem not in known and ".nextn." not in name:
            return name
    return None


def zeroed_tensor(gguf: GgufModel) -> str | None:
    """Names a tensor with a run of zeros that an unfinished download may have left.

    Such a run starts or ends inside a row, whereas padding and dead neurons are whole rows.
    """
    for tensor in gguf.tensors.values():
        if tensor.type not in FLOAT_TYPES or not tensor.name.endswith(".weight"):
            continue
        data = tensor.read()
        if data.ndim == 1:
            is_zeroed = "norm" in tensor.name and not data[-_LEAST_RUN:].any()
        else:
            is_zeroed = _has_torn_rows(data.reshape(-1, data.shape[-1]))
        if is_zeroed:
            return tensor.name
    return None


def _has_torn_rows(rows: NDArray[np.uint8]) -> bool:
    is_alive = rows.any(1)
    if not is_alive.any():
        return True
    changes = np.diff(is_alive.astype(int))
    before = rows[:-1][changes < 0, -_LEAST_RUN:]  # the ends of the live rows that a dead one follows
    after = rows[1:][changes > 0, :_LEAST_RUN]
    # A pruned model has dead columns, which are zero in every row.
    middle = rows[np.flatnonzero(is_alive)[is_alive.sum() // 2]]
    ends_early = middle[-_LEAST_RUN:].any() and not before.any(1).all()
    starts_late = middle[:_LEAST_RUN].any() and not after.any(1).all()
    return bool(ends_early or starts_late)
