"""Finds NaN and infinity, and names the layer."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from hf_mixq.hf.model.offload import read_pieces, read_tensor
from hf_mixq.spec import MixqError
from hf_mixq.utils import StoredTensor, TensorInfo


class WeightCheck:
    """Reads each parameter once, hands it to `observer`, and at the end refuses any weights that are not finite.

    Calibration alone would miss a row or an expert that it never reaches.
    """

    def __init__(self, model: nn.Module, observer: Callable[[str, Tensor], None]) -> None:
        self._model = model
        self._observer = observer
        self._waiting = dict.fromkeys(key for key, _ in model.named_parameters())
        self._extremes: dict[str, Tensor] = {}

    def read(self, prefix: str) -> None:
        """Checks the parameters of the module of this name now, while something else is reading them too."""
        for key in [key for key in self._waiting if key.startswith(f"{prefix}.")]:
            del self._waiting[key]
            self._read(key)

    def _read(self, key: str) -> None:
        bounds = []
        for piece in read_pieces(self._model, key):
            bounds.append(_extremes(piece, is_weight=True))
            self._observer(key, piece)
        self._extremes[key] = torch.stack(bounds)

    def finish(self, unloaded: Sequence[TensorInfo]) -> None:
        """`unloaded` are the source's tensors that the model doesn't hold, and that will be saved with it."""
        for key in self._waiting:
            self._read(key)
        extremes = self._extremes
        for key, _ in self._model.named_buffers():
            extremes[key] = _extremes(read_tensor(self._model, key), is_weight=False)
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
    bounds = torch.stack(tensor.aminmax()).float()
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
