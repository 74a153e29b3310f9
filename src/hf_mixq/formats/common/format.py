"""The base class of formats. A subclass stands for a format, and an instance for one checkpoint's config in it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from hf_mixq.formats.common.layout import Blueprint, ModelLayout
from hf_mixq.formats.common.serving import Beside, Use
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.model.miniature import Cutting
from hf_mixq.hf.model.served_shape import ServedShape
from hf_mixq.hf.trial import Loader
from hf_mixq.quant import QuantizedLayer, QuantizedModel, Runtime, Scheme
from hf_mixq.quant.scheme import Packing
from hf_mixq.quant.spill import Overheads
from hf_mixq.spec import Target
from hf_mixq.spec.reports import Requirements
from hf_mixq.utils.shards import SHARD_BYTES


def most_common(schemes: Iterable[Scheme]) -> Scheme:
    return Counter(scheme for scheme in schemes if not scheme.is_float).most_common(1)[0][0]


@dataclass(frozen=True)
class Prepared(Blueprint):
    """Adds what a format knows about a model before it is quantized: its sizes and the builder of its config.

    The layers of `structure` are marked where the format can't pack them, and `names.unloaded` lists only the tensors
    that the format saves.
    """

    other_bytes: int  # an upper bound on the weight files' bytes besides the layers
    build: Callable[[ModelLayout], "Format"]
    # Returns a preset's file size. It is set only for a format whose presets stand for sizes.
    preset_bytes: Callable[[str], int] | None = None
    # Given a file's bytes and its preset, if any, returns the decoding time per weight that users expect of it.
    usual_time: Callable[[int, str | None], float] | None = None
    tried_in: tuple[str, ...] = ()  # the loaders that ran the float model in this format
    side_bytes: int = 0  # memory for a multimodal projector, which the runtime loads but no size target counts
    tokenizer_bytes: int = 0  # the part of `other_bytes` that a dry run estimates for a tokenizer in the weight files
    # Layers that are saved packed although Transformers doesn't load them, such as those for multi-token prediction.
    unloaded_layers: Mapping[str, QuantizedLayer] = field(default_factory=dict)
    # For a runtime that can serve from a card and RAM at once: what it needs on each side. The third argument says
    # whether it loads the projector.
    overheads: Callable[[ServedShape, Use, bool], Overheads] | None = None
    # For the tables in blocks that saving rounds, by module: what that makes of their rows.
    rounded_tables: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    # The same model with neurons of zero weights added to its experts, if the new width lets them take more types.
    padded: "Prepared | None" = None

    def sized(self, target: Target) -> Target:
        if target.preset and self.preset_bytes and not target.bpw:  # a preset of one type has a bit rate already
            return replace(target, size=self.preset_bytes(target.preset))
        return target


@dataclass(frozen=True)
class Format:
    """A format must give its name, runtimes and usage, and the five methods that raise NotImplementedError here."""

    fields: Mapping[str, Any]  # the `quantization_config`

    name: ClassVar[str] = ""
    runtimes: ClassVar[tuple[Runtime, ...]]  # those that load it
    usage: ClassVar[str]  # the template of the card's section on running it
    tags: ClassVar[tuple[str, ...]] = ()  # for the card
    library: ClassVar[str] = ""  # the library that the Hub shows, if Transformers doesn't load the format
    tried: ClassVar[str] = "A small copy of this checkpoint"  # what the card says that the real loaders ran
    export_runtime: ClassVar[str | None] = None  # the runtime that an export must suit; by default any will do
    shard_bytes: ClassVar[int] = SHARD_BYTES
    keeps_tied_copies: ClassVar[bool] = True  # a tied weight is saved twice if the source has both copies
    holds_towers: ClassVar[bool] = True  # the weight files have the vision and audio towers too
    has_template: ClassVar[bool] = False  # it copies norms and biases from a float file, which it matches by value
    is_translated: ClassVar[bool] = False  # the files have other tensor names or layouts than our modules
    has_own_models: ClassVar[bool] = False  # the runtime may lay an architecture out differently from Transformers

    @classmethod
    def outline(cls, blueprint: Blueprint) -> Prepared:
        """Builds a `Prepared` without reading any weights. This raises an error if the format can't hold the model."""
        raise NotImplementedError

    @classmethod
    def beside_weights(cls, runtime: Runtime, shape: ServedShape, use: Use) -> Beside:
        """Estimates the memory that the runtime needs for its cache and its buffers."""
        raise NotImplementedError

    @classmethod
    def build(cls, layout: ModelLayout) -> Self:
        raise NotImplementedError

    def size(self, model: QuantizedModel) -> tuple[int, int | None]:
        """Returns the bytes that `write` stores, without headers, and the number of weights that they hold.

        The number is None if they hold all of the model's weights.
        """
        raise NotImplementedError

    def write(self, folder: Path, model: QuantizedModel, shard_bytes: int) -> None:
        raise NotImplementedError

    @classmethod
    def side_files(cls, files: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """Returns those of a model's tokenizer and config files that the runtime reads beside the weights."""
        return files

    def requirements(self, layout: ModelLayout, model: QuantizedModel, loaders: Sequence[str]) -> Requirements:
        """Says what it takes to run a checkpoint. `loaders` names those that really ran in the rehearsal."""
        return {
            "runtimes": [layout.runtime.name],
            "vllm_kernels": [],
            "gpus": [],
            "vllm_version": None,
            "tensor_parallel_sizes": [],
            "rehearsed_in": list(loaders),
            "exact_context": self.exact_context(layout.text_config),
        }

    @classmethod
    def runtime(cls, name: str) -> Runtime | None:
        return next((runtime for runtime in cls.runtimes if runtime.name == name), None)

    @classmethod
    def target(cls, name: str) -> Runtime:
        """Returns the named runtime, narrowed to the schemes that we write for it in this format."""
        return next(runtime for runtime in cls.runtimes if runtime.name == name)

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
        return cls.outline(Blueprint.of(model))

    @classmethod
    def packing_more(cls, blueprint: Blueprint, runtime: Runtime, ways: int | None, unties: bool) -> Prepared | None:
        """Works like `outline`, but adds everything else that `runtime` loads packed. Returns None if there is nothing.

        `unties` says whether to untie the head from the embedding, so that both can be packed.
        """
        return None

    @classmethod
    def exact_scheme(cls, scheme: Scheme) -> Scheme | None:
        """Returns the format's narrowest scheme that holds every value of `scheme` exactly, if it has one."""
        return None

    def packing(self, scheme: Scheme) -> Packing:
        return scheme.packing

    def transformers_config(self) -> Any:
        """Returns the `quantization_config` object for a loaded model, if Transformers has a class for it."""

    @property
    def provenance(self) -> Mapping[str, Any]:
        return self.fields.get("hf_mixq") or {}

    @classmethod
    def loader(cls) -> Loader | None:
        """Returns the format's real loader, if it is installed."""
        return None

    @classmethod
    def cutting(cls, text_config: Any) -> Cutting:
        """Says how to cut the rehearsal's small copy of the model so that it suits this format's loader."""
        return Cutting()

    @property
    def loads_plainly(self) -> bool:
        """Says whether `from_pretrained` gives the right model without further arguments."""
        return True

    @classmethod
    def require_installed(cls, schemes: Collection[Scheme]) -> None:
        """Refuses schemes that the installed runtime, which will try the saved file, is too old for."""
        return

    @classmethod
    def exact_context(cls, text_config: Any) -> int | None:
        """Returns the longest context that the runtime computes correctly, or None if there is no such limit."""
        return None
