"""The base class of formats. A subclass stands for a format, and an instance for one checkpoint's config in it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from transformers import PreTrainedModel

from hf_mixq.formats.common.layout import ModelLayout
from hf_mixq.formats.common.runtimes import MARLIN, OWN_MODULES, SGLANG, TRANSFORMERS, VLLM, VLLM_CPU, with_float_head
from hf_mixq.formats.common.serving import Beside, Use, in_server, in_transformers
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.caches import ServedShape
from hf_mixq.hf.model.key_mapping import KeyMapping
from hf_mixq.hf.model.miniature import Cutting
from hf_mixq.hf.model.structure import ModelStructure
from hf_mixq.hf.sources.origin import text_section
from hf_mixq.hf.sources.side_files import CONFIG
from hf_mixq.hf.trial import Loader
from hf_mixq.quant import FLOAT, BitMap, Layer, QuantizedLayer, QuantizedModel, Runtime, Scheme
from hf_mixq.quant.scheme import Packing
from hf_mixq.spec import MixqError, Target
from hf_mixq.utils import LazyTensor, to_json
from hf_mixq.utils.shards import SHARD_BYTES, header_bytes, write_shards


def most_common(schemes: Iterable[Scheme]) -> Scheme:
    return Counter(scheme for scheme in schemes if not scheme.is_float).most_common(1)[0][0]


def _in_bfloat16(config: Mapping[str, Any]) -> dict[str, Any]:
    changed = {**config, "dtype": "bfloat16"}
    if "torch_dtype" in config:
        changed["torch_dtype"] = "bfloat16"
    if isinstance(config.get("text_config"), dict):
        changed["text_config"] = _in_bfloat16(config["text_config"])
    return changed


@dataclass(frozen=True)
class Prepared:
    """Holds what a format knows about a model before it is quantized: its layers, sizes and config builder."""

    structure: ModelStructure  # its layers are marked where the format can't pack them
    names: KeyMapping  # its `unloaded` lists only the tensors that this format saves
    other_bytes: int  # an upper bound on the weight files' bytes besides the layers
    build: Callable[[ModelLayout], "Format"]
    # Returns a preset's file size. It is set only for a format whose presets stand for sizes.
    preset_bytes: Callable[[str], int] | None = None
    # Given a file's bytes and its preset, if any, returns the decoding time per weight that users expect of it.
    usual_time: Callable[[int, str | None], float] | None = None
    tried_in: tuple[str, ...] = ()  # the loaders that ran the float model in this format
    side_bytes: int = 0  # memory for a multimodal projector, which the runtime loads but no size target counts
    # Layers that are saved packed although Transformers doesn't load them, such as those for multi-token prediction.
    unloaded_layers: Mapping[str, QuantizedLayer] = field(default_factory=dict)
    # The same model with neurons of zero weights added to its experts, if the new width lets them take more types.
    padded: "Prepared | None" = None

    def sized(self, target: Target) -> Target:
        if target.preset and self.preset_bytes and not target.bpw:  # a preset of one type has a bit rate already
            return replace(target, size=self.preset_bytes(target.preset))
        return target


@dataclass(frozen=True)
class Format:
    """Writes, reads and checks a format. The base class itself stands for a `quant_method` that hf-mixq lacks."""

    fields: Mapping[str, Any]  # the `quantization_config`

    name: ClassVar[str] = ""
    # The runtimes that load this format.
    runtimes: ClassVar[tuple[Runtime, ...]] = (VLLM, MARLIN, VLLM_CPU, SGLANG, TRANSFORMERS, OWN_MODULES)
    export_runtime: ClassVar[str | None] = None  # the runtime that an export must suit; by default any will do
    # These runtimes accept different checkpoints, so `check` reports on each of them.
    compared_runtimes: ClassVar[tuple[str, ...]] = ()
    stem: ClassVar[str] = "model"  # the start of the weight files' names
    shard_bytes: ClassVar[int] = SHARD_BYTES
    required: ClassVar[tuple[str, ...]] = ()  # the keys that `quantization_config` must have
    keeps_tied_copies: ClassVar[bool] = True  # a tied weight is saved twice if the source has both copies
    is_single_file: ClassVar[bool] = False  # one file holds the weights, the config and the tokenizer
    is_translated: ClassVar[bool] = False  # the files have other tensor names or layouts than our modules
    has_own_models: ClassVar[bool] = False  # the runtime may lay an architecture out differently from Transformers
    tags: ClassVar[tuple[str, ...]] = ()  # for the card
    library: ClassVar[str] = ""  # the library that the Hub shows, if Transformers doesn't load the format
    usage: ClassVar[str] = "common/usage.md.jinja"  # the card's section on running it

    # Before quantizing

    @classmethod
    def runtime(cls, name: str) -> Runtime | None:
        return next((runtime for runtime in cls.runtimes if runtime.name == name), None)

    @classmethod
    def target(cls, name: str) -> Runtime:
        """Returns the named runtime, narrowed to the schemes that we write for it in this format."""
        return next(runtime for runtime in cls.runtimes if runtime.name == name)

    @classmethod
    def limited(cls, structure: ModelStructure, model: PreTrainedModel) -> ModelStructure:
        """Returns `structure` with marks on the layers that this format's loaders can't take packed."""
        return with_float_head(structure, model)

    @classmethod
    def outline(
        cls, model: PreTrainedModel, structure: ModelStructure, names: KeyMapping, stored: Mapping[str, Any]
    ) -> Prepared:
        """Builds a `Prepared` from the model's architecture alone, without reading its weights.

        `stored` is the source's config.json. This raises an error if the format can't hold the model.
        """
        layer_weights = {layer.parameter for layer in structure.layers}
        tied = model.all_tied_weights_keys
        total = sum(tensor.nbytes + header_bytes(tensor.key, len(tensor.shape)) for tensor in names.unloaded)
        state = model.state_dict()
        for key, tensor in state.items():
            if key not in layer_weights and (key not in tied or (cls.keeps_tied_copies and key in names.direct)):
                source = next(iter(names.direct.get(key, ())), None)
                total += (source or tensor).nbytes + header_bytes(source.key if source else key, tensor.ndim)
        for layer in structure.layers:
            name = names.stored_name(layer)
            total += cls.header_bytes(name)
            if f"{layer.fused_in}_bias" in state:  # a fused bias is stored as one tensor for each expert
                total += header_bytes(f"{name}.bias")
        return Prepared(cls.limited(structure, model), names, total, cls.build)

    @classmethod
    def prepare(
        cls,
        model: FloatModel,
        base: Path | None,
        rounded: Collection[str] = (),
        target: Target | None = None,
        has_projector: bool = True,
    ) -> Prepared:
        """Builds a `Prepared` for a model whose weights can be read.

        `base` is a float file of the model in this format, or a converter's folder. `rounded` names the layers that are
        quantized already, whose values may therefore differ from that file's.
        """
        return cls.outline(model.runner.model, model.structure, model.names, model.source.origin.config)

    @classmethod
    def packing_more(
        cls,
        model: PreTrainedModel,
        structure: ModelStructure,
        prepared: Prepared,
        runtime: Runtime,
        ways: int | None,
        unties: bool,
    ) -> Prepared:
        """Extends `prepared` to everything else that `runtime` loads packed, for a budget in bytes.

        `unties` says whether to untie the head from the embedding, so that both can be packed.
        """
        return prepared

    @classmethod
    def beside_weights(cls, runtime: Runtime, shape: ServedShape, use: Use) -> Beside:
        return in_server(shape, use, runtime.name != VLLM_CPU.name) if runtime.server else in_transformers(shape, use)

    @classmethod
    def header_bytes(cls, layer: str) -> int:
        """Returns an upper bound on the bytes that a packed layer's tensors add to a file's header."""
        return 3 * header_bytes(f"{layer}.negative_scales")

    @classmethod
    def tokenizer_bytes(cls, find_file: Callable[[str], str | None]) -> int:
        """Returns the bytes that the tokenizer takes inside the weight files."""
        return 0

    @classmethod
    def exact_scheme(cls, scheme: Scheme) -> Scheme | None:
        """Returns the format's narrowest scheme that holds every value of `scheme` exactly, if it has one."""
        return None

    # Writing

    @classmethod
    def build(cls, layout: ModelLayout) -> Self:
        raise NotImplementedError

    def packing(self, scheme: Scheme) -> Packing:
        return scheme.packing

    def stored(self, model: QuantizedModel) -> dict[str, LazyTensor]:
        """Returns the tensors as the files hold them."""
        layers = {name: layer.repacked(self.packing(layer.scheme)) for name, layer in model.layers.items()}
        return replace(model, layers=layers).tensors

    def size(self, model: QuantizedModel) -> tuple[int, int | None]:
        """Returns the bytes that `write` stores, without headers, and the number of weights that they hold.

        The number is None if they hold all of the model's weights.
        """
        return sum(tensor.nbytes for tensor in self.stored(model).values()), None

    def config(self, settings: Mapping[str, Any], first_file: str) -> dict[str, Any]:
        """Returns the contents of config.json."""
        return {**settings, "quantization_config": dict(self.fields)}

    def write(self, folder: Path, model: QuantizedModel, shard_bytes: int) -> None:
        first = write_shards(folder, self.stored(model), self.stem, shard_bytes)
        settings = {
            key: value for key, value in model.config.items() if key not in ("quantization", "transformers_weights")
        }
        if self.needs_bfloat16:  # if the config said float32, loaders would run the model in fp16
            settings = _in_bfloat16(settings)
        (folder / CONFIG).write_text(to_json(self.config(settings, first)), "utf-8")

    def transformers_config(self) -> Any:
        """Returns the `quantization_config` object for a loaded model, if Transformers has a class for it."""

    # Reading

    @classmethod
    def recognized(cls, config: Mapping[str, Any], where: object) -> Self | None:
        fields = config.get("quantization_config") or text_section(config, where).get("quantization_config")
        return cls(fields) if isinstance(fields, dict) and cls.name in ("", fields.get("quant_method")) else None

    @classmethod
    def bit_map(cls, document: Mapping[str, Any], where: object) -> BitMap | None:
        """Reads each layer's scheme from `document`, a config in this format. Returns None if it can't."""
        return None

    def require_valid(self, where: object) -> None:
        if not isinstance(self.provenance, dict):
            raise MixqError(f'{where}: "hf_mixq" in quantization_config is not an object.')

    @property
    def method(self) -> str:
        return str(self.fields.get("quant_method"))

    @property
    def provenance(self) -> Mapping[str, Any]:
        return self.fields.get("hf_mixq") or {}

    @property
    def needs_bfloat16(self) -> bool:
        return bool(self.provenance.get("needs_bfloat16"))

    @property
    def unreadable(self) -> str | None:
        """Says why hf-mixq can't unpack this checkpoint, if it can't."""
        return f"its quant_method is {self.method!r}, which hf-mixq doesn't know"

    @property
    def rounds_cache(self) -> bool:
        """Says whether attention modules have scales for an FP8 KV cache."""
        return False

    def scheme(self, name: str) -> Scheme:
        """Returns the layer's scheme, reading the config as loaders do."""
        return FLOAT

    def read(self, config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> QuantizedModel:
        """Turns the files' tensors back into a model. Damaged tensors are kept as they are, for `check` to judge."""
        return QuantizedModel(config, {}, tensors)

    # Checking

    @classmethod
    def loader(cls) -> Loader | None:
        """Returns the format's real loader, if it is installed."""
        return None

    @classmethod
    def cutting(cls, text_config: Any) -> Cutting:
        """Says how to cut the rehearsal's small copy of the model so that it suits this format's loader."""
        return Cutting()

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        yield from filter(None, [self.unreadable])
        yield from (f"the {self.method} format needs `{key}`" for key in self.required if key not in self.fields)

    def file_faults(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        """Yields the faults in the stored tensors that `read` would hide, each as "layer: why"."""
        yield from ()

    def layer_faults(self, layer: Layer, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        yield from ()

    def split_faults(self, model: QuantizedModel, ways: int) -> Iterator[str]:
        """Yields the faults that show in a server with `ways` tensor-parallel ranks, each as "layer: why"."""
        yield from ()

    def notes(self, model: QuantizedModel, runtime: Runtime) -> Iterator[str]:
        yield from ()

    def keeps_float(self, name: str, runtime: Runtime) -> bool:
        """Says whether loaders know that this layer is float."""
        return self.scheme(name).is_float

    def has_entry(self, fused: str) -> bool:
        """Says whether a server finds a fused layer by its own name, and so doesn't look its parts up."""
        return False

    # The card

    def gpus(self) -> list[str]:
        """Returns a line on which GPUs run each of the checkpoint's types that has hardware needs of its own."""
        return []

    @property
    def loads_plainly(self) -> bool:
        """Says whether `from_pretrained` gives the right model without further arguments."""
        return True

    @classmethod
    def exact_context(cls, text_config: Any) -> int | None:
        """Returns the longest context that the runtime computes correctly, or None if there is no such limit."""
        return None
