"""`MixedQuantConfig`, and the hook through which `from_pretrained` quantizes. `hf_mixq.spec` has the options."""

import copy
import functools
import json
import os
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_mixq.api.problem import rules_for
from hf_mixq.api.quantize import quantize
from hf_mixq.api.source import MaxMemory, preflight
from hf_mixq.hf.sources.loading import SourceLoader
from hf_mixq.registration import QUANT_METHOD
from hf_mixq.spec import OPTIONS, MixqError, Options, resolve, suggest
from hf_mixq.spec.datasets import describe
from hf_mixq.spec.resolving import plain


class MixedQuantConfig(Options, QuantizationConfigMixin):
    """The budget, the runtime and the calibration of a run, for `from_pretrained` or `hf_mixq.quantize`.

    Args:
        target_bpw: The most stored bits per weight, over the quantized layers. It is 4.5 unless `target_size`,
            `max_kl` or `plan` is given instead.
        effort: "fast", "default" or "best". An option that is given wins over it.
        runtime: Where the checkpoint must load.
        dataset: Calibration text. By default the model generates its own.
        **others: docs/reference.md describes every option.

    Raises:
        MixqError: An option is unknown, has a wrong value, or conflicts with another.

    Example:
        >>> config = MixedQuantConfig(target_size="4GB", overrides={"down_proj": 6})
        >>> model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-8B", quantization_config=config)
    """

    # This `__init__` is hidden from editors and type checkers, so that they see the fields of `Options` instead.
    if not TYPE_CHECKING:

        @functools.wraps(Options.__init__)
        def __init__(self, *args: Any, quant_method: str = QUANT_METHOD, **options: Any) -> None:
            if quant_method != QUANT_METHOD:
                options["quant_method"] = quant_method  # `quant_method` is no option, so the check below refuses it
            stray = [name for name in options if name not in OPTIONS]
            if stray:
                raise MixqError(f"MixedQuantConfig has no option {stray[0]!r}.{suggest(stray[0], OPTIONS)}")
            Options.__init__(self, *args, **options)
            self.quant_method = QUANT_METHOD
            vars(self).update(vars(plain(self)))
            # This refuses bad options early. Each run checks them again, since the user may change them afterwards.
            rules_for(resolve(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "MixedQuantConfig":
        # from_pretrained deep-copies its config. A shallow copy is made instead, since a dataset may be a generator,
        # which can't be deep-copied, or large, which makes that slow.
        return copy.copy(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MixedQuantConfig) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        def as_text(value: object) -> str:
            return os.fspath(value) if isinstance(value, os.PathLike) else describe(value)

        values = {name: getattr(self, name) for name in ("quant_method", *OPTIONS)}
        return json.loads(json.dumps(values, default=as_text, skipkeys=True))

    def __repr__(self) -> str:
        """Shows the options without a dataset's text, since Transformers writes the config's repr to its log."""
        values = self.to_dict()
        given = (name for name, option in OPTIONS.items() if values[name] != option.default)
        shown = {name: describe(getattr(self, name)) if "dataset" in name else values[name] for name in given}
        return f"MixedQuantConfig({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


class MixedQuantizer(SourceLoader):
    def examine(self, empty: PreTrainedModel) -> None:
        self._leave_room = preflight(empty, resolve(self.quantization_config), self.source.origin.config)

    def adjust_max_memory(self, max_memory: MaxMemory) -> MaxMemory:
        return self._leave_room(max_memory)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        super()._process_model_after_weight_loading(model)
        return quantize(model, self.quantization_config, source=self.source)
