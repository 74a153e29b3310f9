"""Finds NaN and infinity, and names the layer."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.offload import read_parameters, read_tensor
from hf_mixq.spec import MixqError
from hf_mixq.utils import StoredTensor, TensorInfo


def checked_parameters(model: nn.Module, unloaded: Sequence[TensorInfo]) -> Iterator[tuple[str, Tensor]]:
    """Reads each parameter once, and at the end refuses any weights that are not finite.

    Calibration alone would miss a row or an expert that it never reaches. `unloaded` are the source's tensors that the
    model doesn't hold, and that will be saved with it.
    """
    extremes = {}
    for key, parameter in read_parameters(model):
        extremes[key] = _extremes(parameter, is_weight=True)
        yield key, parameter
    for key, _ in model.named_buffers():
        extremes[key] = _extremes(read_tensor(model, key), is_weight=False)
    for tensor in unloaded:
        if isinstance(tensor, StoredTensor) and tensor.dtype.is_floating_point:
            extremes[tensor.key] = _extremes(tensor.read(), tensor.key.endswith("weight"))
    require_all_finite((key.removesuffix(".weight"), "weights", bounds) for key, bounds in extremes.items())


def _extremes(tensor: Tensor, is_weight: bool) -> Tensor:
    """Returns the tensor's minimum and maximum.

    Unless it is a weight, they are clamped so that only NaN shows: masks and clipping bounds may rightly be infinite.
    """
    if not (tensor.is_floating_point() and tensor.numel()) or tensor.is_meta or tensor.itemsize == 1:
        return torch.zeros(())
    bounds = torch.stack([tensor.amin(), tensor.amax()]).float()
    return bounds if is_weight else bounds.clamp(-1, 1)


def require_finite(tensor: Tensor, name: str, what: str = "activations") -> None:
    if not torch.isfinite(tensor).all():
        raise MixqError(
            f"The {what} of {name} are not finite. Check the model's weights; if it is in float16, load it with "
            'dtype="bfloat16" or "float32".'
        )


def require_all_finite(suspects: Iterable[tuple[str, str, Tensor]]) -> None:
    """Applies `require_finite` to each (name, kind, tensor), but synchronizes with the device only once."""
    sums = [(name, what, tensor.sum(dtype=torch.float32)) for name, what, tensor in suspects]
    if sums and not torch.stack([total.to(sums[0][2].device) for *_, total in sums]).isfinite().all():
        for name, what, total in sums:
            require_finite(total, name, what)
