"""mlx-lm's format.

It holds our packed codes transposed, with a scale and a bias for each group. Each projection of a block's experts is
one tensor.
"""

import importlib.util
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hf_mixq.formats.common.format import Prepared, most_common
from hf_mixq.formats.common.layout import Blueprint, ModelLayout
from hf_mixq.formats.common.runtimes import OWN_MODULES, USUAL_BITS
from hf_mixq.formats.common.safetensors_format import SafetensorsFormat, take_parts
from hf_mixq.formats.common.serving import HALF, Beside, Use, plain_cache_bytes
from hf_mixq.formats.mlx.families import Naming, ignored_window, naming_of, require_faithful, with_older_keys
from hf_mixq.hf.model.auto import read_config
from hf_mixq.hf.model.miniature import Cutting
from hf_mixq.hf.model.served_shape import ServedShape
from hf_mixq.hf.model.structure import is_tower
from hf_mixq.hf.model.tasks import Task
from hf_mixq.hf.trial import TRIAL_TOKENS, Behaviour, Loader, trial_ids
from hf_mixq.quant import (
    FLOAT,
    Integer,
    QuantizedLayer,
    QuantizedModel,
    Runtime,
    Scheme,
    SpecialCase,
    expert_part,
    parse_scheme,
)
from hf_mixq.quant.types.affine import Affine, AffinePacking
from hf_mixq.spec import GROUP_SIZES, MixqError
from hf_mixq.utils import LazyTensor
from hf_mixq.utils.shards import header_bytes

_PROMPT_STEP = 2048  # tokens

_TOLERANCE = 0.01  # the relative error allowed in the logits; in a trained model, that is a KL of under 0.001
_PARTS = {"qweight": "weight", "scales": "scales", "biases": "biases"}  # each part's name in the files
_DEFAULTS = ("group_size", "bits", "mode")


def _entry(scheme: Scheme) -> dict[str, Any]:
    return {"group_size": scheme.group_size, "bits": scheme.width, "mode": "affine"}


_MLX = Runtime(
    "mlx", tuple(map(Affine, USUAL_BITS)), group_sizes=GROUP_SIZES, stacks_experts=True, row_multiple=1,
    kept_float={r"\.kv_b_proj$": "mlx-lm would split it and round it again"}, packs_embedding=True,
    packs_subclasses=True, special_cases=(SpecialCase.FLOAT_HEAD,), to_go_smaller="",
)  # fmt: skip


class MlxFormat(SafetensorsFormat):
    """mlx-lm reads the `quantization` section of config.json. `fields` holds that section and the model's type."""

    name = library = "mlx"
    runtimes = (_MLX, OWN_MODULES)
    is_translated = has_own_models = True
    keeps_tied_copies = False
    tags = (name,)
    usage = "mlx/usage.md.jinja"

    @classmethod
    def outline(cls, blueprint: Blueprint) -> Prepared:
        task = blueprint.structure.task
        if task != Task.TEXT:
            raise MixqError(f"mlx-lm loads models that predict tokens, and this one gives {task}s. Change the runtime.")
        require_faithful(blueprint.model_type, blueprint.text_config)
        # mlx-lm runs no MTP block, and refuses a tensor that it has no place for.
        towers = [tensor for tensor in blueprint.names.unloaded if is_tower(tensor.key)]
        return super().outline(replace(blueprint, names=replace(blueprint.names, unloaded=towers)))

    @classmethod
    def beside_weights(cls, runtime: Runtime, shape: ServedShape, use: Use) -> Beside:
        """mlx-lm runs a prompt in steps, and computes logits for every token of a step."""
        working = HALF * min(use.context, _PROMPT_STEP) * (3 * shape.inner // 2 + 4 * shape.hidden + shape.vocabulary)
        return Beside(plain_cache_bytes(shape, use.context), working)

    @classmethod
    def exact_scheme(cls, scheme: Scheme) -> Scheme | None:
        """Only symmetric integer schemes fit.

        MLX's bias is minus the zero point times the scale. That product is exact in fp16 only if the zero point is a
        power of two, as a symmetric scheme's is.
        """
        group = max((size for size in GROUP_SIZES if scheme.group_size % size == 0), default=0)
        fits = isinstance(scheme, Integer) and scheme.sym and group
        return Affine(8 if scheme.bits == 7 else int(scheme.bits), group) if fits else None

    @classmethod
    def build(cls, layout: ModelLayout) -> Self:
        packed = layout.packed_as_stored
        entries = {naming_of(layout.model_type).theirs(name): _entry(scheme) for name, scheme in packed.items()}
        facts = {"quantization": _entry(most_common(packed.values())) | entries, "model_type": layout.model_type}
        provenance = layout.provenance | {"scale_dtype": "bfloat16" if layout.dtype == torch.bfloat16 else "float16"}
        return cls({"quant_method": cls.name, **facts, "hf_mixq": provenance})

    @classmethod
    def recognized(cls, config: Mapping[str, Any], where: object) -> Self | None:
        entries = config.get("quantization")
        if not isinstance(entries, dict) or "bits" not in entries:
            return None
        fields = {"quant_method": cls.name, "quantization": entries, "model_type": config.get("model_type")}
        stored = config.get("quantization_config")
        if isinstance(stored, dict) and stored.get("hf_mixq"):
            fields["hf_mixq"] = stored["hf_mixq"]
        return cls(fields)

    def config(self, settings: Mapping[str, Any], first_file: str) -> dict[str, Any]:
        summary = {"quant_method": self.name, **{key: self._entries.get(key) for key in _DEFAULTS}}
        if self.provenance:
            summary["hf_mixq"] = self.provenance
        return {**with_older_keys(settings), "quantization": dict(self._entries), "quantization_config": summary}

    @classmethod
    def header_bytes(cls, layer: str) -> int:
        return 3 * header_bytes(f"language_model.{layer}.switch_mlp.biases", 3)

    @property
    def _entries(self) -> Mapping[str, Any]:
        return self.fields.get("quantization") or {}

    @cached_property
    def _naming(self) -> Naming:
        return naming_of(str(self.fields.get("model_type")))

    @property
    def unreadable(self) -> str | None:
        entries = (self._entries, *(entry for entry in self._entries.values() if isinstance(entry, dict)))
        modes = (entry.get("mode", "affine") for entry in entries)
        mode = next((mode for mode in modes if mode != "affine"), None)
        return mode and f"its mode is {mode!r:.40}, not affine integers"

    @cached_property
    def default(self) -> Scheme:
        return self._read(self._entries, "quantization")

    def scheme(self, name: str) -> Scheme:
        entry = self._entries.get(self._naming.theirs(name), True)
        if isinstance(entry, dict):
            return self._read(entry, f"the config's entry for {name}")
        return self.default if entry else FLOAT

    @staticmethod
    def _read(entry: Mapping[str, Any], where: str) -> Scheme:
        given = {key: value for key, value in entry.items() if value is not None}  # mlx-lm writes null for its default
        scheme = parse_scheme({"bits": 4, "group_size": 64, **given}, where)
        if scheme.is_float or scheme.group_size < 1:
            raise MixqError(f"{where} needs bits from 2 to 8 and a group_size.")
        return Affine(int(scheme.bits), scheme.group_size)

    def stored(self, model: QuantizedModel) -> dict[str, LazyTensor]:
        dtype = getattr(torch, self.provenance.get("scale_dtype", "float16"))
        tensors = dict(model.floats)
        if dtype == torch.float16:
            tensors = {key: self._beside_fp16_scales(tensor) for key, tensor in tensors.items()}
        for name, layer in model.layers.items():
            for part, theirs in _PARTS.items():
                tensors[f"{name}.{theirs}"] = layer.parts[part].transposed(torch.uint32 if part == "qweight" else dtype)
        stacks: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
        stored = {}
        for key, tensor in tensors.items():
            owner, _, part = key.rpartition(".")
            name = f"{self._naming.theirs(owner)}.{part}"
            if expert := expert_part(owner):
                stacks[name][expert.index] = tensor
            else:
                stored[name] = tensor
        for name, experts in stacks.items():
            ordered = [experts[index] for index in sorted(experts)]
            stored[name] = LazyTensor((len(ordered), *ordered[0].shape), ordered[0].dtype, partial(_stacked, ordered))
        return stored

    def _beside_fp16_scales(self, tensor: LazyTensor) -> LazyTensor:
        """MLX computes in fp32, which is costly, when bf16 tensors meet fp16 scales.

        So the float tensors are saved in fp16 too, unless the activations overflow fp16, as Gemma's do on most text.
        """
        if self.needs_bfloat16:
            return tensor.then(Tensor.float, dtype=torch.float32) if tensor.dtype == torch.float16 else tensor
        if tensor.dtype == torch.bfloat16 and "gemma" not in self.fields["model_type"]:
            return tensor.then(_half_if_it_fits)
        return tensor

    def read(self, config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> QuantizedModel:
        floats = {}
        layers = {}
        for key, tensor in tensors.items():
            owner, _, part = key.rpartition(".")
            if self._naming.is_stack(owner) and tensor.shape:
                for index in range(tensor.shape[0]):
                    expert = tensor.then(itemgetter(index), shape=tensor.shape[1:])
                    floats[f"{self._naming.ours(owner, index)}.{part}"] = expert
            else:
                floats[f"{self._naming.ours(owner, None)}.{part}"] = tensor
        for name in [key.removesuffix(".scales") for key in floats if key.endswith(".scales") and not self.unreadable]:
            parts = {
                part: tensor.transposed(torch.float16 if tensor.dtype.is_floating_point else torch.int32)
                for part, tensor in take_parts(floats, name, _PARTS).items()
            }
            layers[name] = QuantizedLayer(self.scheme(name), AffinePacking(), parts)
        return QuantizedModel(config, layers, floats)

    @classmethod
    def loader(cls) -> Loader | None:
        return Loader("mlx-lm", cls.name, _run) if importlib.util.find_spec("mlx_lm") else None

    @classmethod
    def cutting(cls, text_config: Any) -> Cutting:
        window = None if ignored_window(text_config) else TRIAL_TOKENS // 4
        return Cutting(window, rope_switch=TRIAL_TOKENS // 4)

    def file_faults(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        for name in (key.removesuffix(".scales") for key in tensors if key.endswith(".scales")):
            if expert_part(name):
                yield f"{name}: mlx-lm needs a block's packed experts stacked"
        for name, entry in self._entries.items():
            if isinstance(entry, dict) and f"{name}.weight" in tensors and f"{name}.scales" not in tensors:
                yield f"{name}: the config packs it, but it has no scales"

    def keeps_float(self, name: str, runtime: Runtime) -> bool:
        return True  # a layer without scales is float

    @classmethod
    def exact_context(cls, text_config: Any) -> int | None:
        return ignored_window(text_config)


def _run(folder: Path, *_: object, **__: object) -> Behaviour:
    text = read_config(folder).get_text_config()
    with tempfile.TemporaryDirectory() as scratch:
        ids = Path(scratch, "ids.npy")
        logits = Path(scratch, "logits.npy")
        np.save(ids, trial_ids(text)[:, : ignored_window(text)].numpy())
        command = [sys.executable, "-P", str(Path(__file__).with_name("logits.py")), str(folder), str(ids), str(logits)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise ValueError((done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1])
        return Behaviour(torch.tensor(np.load(logits)), {}, True, _TOLERANCE)


def _half_if_it_fits(tensor: Tensor) -> Tensor:
    """Converts bf16 to fp16 unless a value overflows. Values under 6e-5 may move by 3e-8; all others stay exact."""
    half = tensor.half()
    return half if half.isfinite().all() else tensor


def _stacked(tensors: Sequence[LazyTensor]) -> Tensor:
    return torch.stack([tensor.read() for tensor in tensors])
