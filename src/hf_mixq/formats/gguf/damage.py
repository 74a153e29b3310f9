"""Finds signs that a GGUF is not whole: in its metadata, in its list of tensors, or in their values."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel

_LEAST_RUN = 64  # bytes


def layout_faults(gguf: GgufModel) -> Iterator[str]:
    for key in ("general.architecture", "{}.block_count", "tokenizer.ggml.model"):
        if gguf.get(key) is None:
            yield f"metadata: it has no {key.format(gguf.architecture)}, so it holds no language model"
            return
    parts = gguf.get("split.count") or 1
    if parts != len(gguf.files) or gguf.get("split.tensors.count") not in (None, len(gguf.tensors)):
        yield f"split: the model has {parts} parts, which must all be here, named as in NAME-00001-of-0000N.gguf"
        return
    tokens = gguf.get("tokenizer.ggml.tokens")
    if "token_embd.weight" not in gguf.tensors:
        yield "token_embd.weight: it is missing"
    elif tokens and len(tokens) != gguf.tensors["token_embd.weight"].shape[0]:
        yield f"token_embd.weight: it lacks a row for each of the {len(tokens)} tokens, or has more"
    blocks = {tensor.block for tensor in gguf.tensors.values()} - {None}
    count = gguf.get("{}.block_count")
    if not isinstance(count, int) or len(blocks) < count:
        yield f"metadata: it names {count!r:.20} blocks, but only {len(blocks)} have tensors"
    heads = gguf.get("{}.attention.head_count_kv")
    for block, block_heads in enumerate(heads if isinstance(heads, list) else ()):
        if not block_heads and f"blk.{block}.attn_k.weight" in gguf.tensors:
            yield f"metadata: it takes block {block} for one without attention"


def unknown_tensor(gguf: GgufModel) -> str | None:
    """Names a tensor that llama.cpp would refuse the file for. It skips architectures that the gguf package lacks."""
    from gguf import MODEL_ARCH_NAMES, TENSOR_NAMES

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
