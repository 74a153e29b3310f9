"""Finds NaN and infinity in a model before the work. Calibration alone would miss a row or an expert that it skips."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.offload import read_tensor
from hf_mixq.hf.model.tracing import require_all_finite
from hf_mixq.utils.shards import StoredTensor, TensorInfo


def require_finite_weights(model: nn.Module, unloaded: Sequence[TensorInfo]) -> None:
    """`unloaded` are the source's tensors that the model doesn't hold, and that will be saved with it."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        parameters = dict(model.named_parameters())
        for key in (*parameters, *dict(model.named_buffers())):
            owner, _, name = key.rpartition(".")
            yield key, _extremes(read_tensor(model.get_submodule(owner), name), key in parameters)
        for one in (one for one in unloaded if isinstance(one, StoredTensor) and one.dtype.is_floating_point):
            yield one.key, _extremes(one.read(), one.key.endswith("weight"))

    require_all_finite((key.removesuffix(".weight"), "weights", found) for key, found in tensors())


def _extremes(tensor: Tensor, is_weight: bool) -> Tensor:
    """Masks and clipping bounds may be infinite."""
    if not (tensor.is_floating_point() and tensor.numel()) or tensor.is_meta or tensor.itemsize == 1:
        return torch.zeros(())
    found = torch.stack([tensor.amin(), tensor.amax()]).float()
    return found if is_weight else found.clamp(-1, 1)
