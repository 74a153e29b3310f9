"""Makes a model's list of tied weights agree with its tensors, which training or merging may have set apart."""

from torch import Tensor
from transformers import PreTrainedModel

from hf_mixq.hf.model.offload import read_tensor


def follow_real_ties(model: PreTrainedModel) -> list[str]:
    """Returns the copies that now stand alone."""

    def values(key: str) -> Tensor:
        owner, _, name = key.rpartition(".")
        return read_tensor(model.get_submodule(owner), name)

    def are_apart(first: Tensor, second: Tensor) -> bool:
        if first.is_meta or second.is_meta or first.data_ptr() == second.data_ptr():
            return False
        return first.shape != second.shape or not first.isclose(second.to(first), 0, 0, equal_nan=True).all()

    keys = model.state_dict().keys()
    ties = {copy: original for copy, original in model.all_tied_weights_keys.items() if {copy, original} <= keys}
    untied = [copy for copy, original in ties.items() if are_apart(values(copy), values(original))]
    for copy in untied:
        del model.all_tied_weights_keys[copy]
    return untied
