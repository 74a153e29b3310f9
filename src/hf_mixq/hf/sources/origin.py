"""Where a model came from: its public name, its config.json and its side files."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_mixq.hf.sources.folders import HubAccess, LocalFolder, MemoryFolder, Snapshot, open_folder
from hf_mixq.hf.sources.side_files import CARD, CONFIG, PROCESSOR_TEMPLATE, SideFiles, is_template
from hf_mixq.hf.sources.tokenizers import folder_with, has_template, load_tokenizer, with_tokenizer_template
from hf_mixq.quant.activations import NVFP4_GROUP
from hf_mixq.spec import MixqError
from hf_mixq.utils import TensorInfo, read_json, to_json

_FP8 = ("float", 8)


@dataclass(frozen=True)
class Origin:
    name: str  # safe to publish: a Hub id, or a local folder's last part
    place: LocalFolder | None = None
    config: dict[str, Any] = field(default_factory=dict)
    repo_id: str | None = None  # the Hub repository, set only if the weights are unchanged from that repository's
    revision: str | None = None
    adapter: LocalFolder | None = None  # its tokenizer replaces the base's, and its licence is added to the base's
    base: "Origin | None" = None  # the model that the adapter was merged into

    @classmethod
    def of(cls, folder: Path, access: HubAccess | None = None) -> "Origin":
        place = open_folder(folder, access or HubAccess())
        config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
        repo_id, revision = (place.repo_id, place.revision) if isinstance(place, Snapshot) else (None, None)
        return cls(repo_id or folder.resolve().name, place, config, repo_id, revision)

    @property
    def folder(self) -> Path | None:
        """The folder that holds the config and the weights."""
        return self.place.path if self.place else None

    @property
    def folders(self) -> list[Path]:
        return [place.path for place in (self.place, self.adapter) if place]

    @property
    def snapshots(self) -> list[Snapshot]:
        return [place for place in (self.place, self.adapter) if isinstance(place, Snapshot)]

    @property
    def unfetched(self) -> list[list[str]]:
        """The repositories, each with its revision, whose licence may be missing since the Hub is out of reach."""
        return [[place.repo_id, place.revision] for place in self.snapshots if place.may_lack_licence]

    @cached_property
    def side_files(self) -> dict[str, bytes]:
        """Tokenizer, processor, licence and code files and the card, by their path in the folder."""
        if self.place is None:
            return {}
        base_files = SideFiles(self.place, (self.base or self).name, self.config)
        files = base_files.legal() | base_files.for_loaders()
        if self.adapter:
            added = SideFiles(self.adapter, self.name, self.config)
            licences = {name: data for name, data in added.legal().items() if name != CARD}
            # The base's licence still applies, so a different one of the same name goes under adapter/.
            files |= {
                name if files.get(name, data) == data else f"adapter/{name}": data for name, data in licences.items()
            }
            files = overlaid(files, added.replaceable(), self.config)
        return with_tokenizer_template(files)

    def tokenizer(self, trust_remote_code: bool) -> PreTrainedTokenizerBase:
        if self.place is None:
            raise MixqError(
                "This model has no folder behind it to take a tokenizer from. Give one, as in "
                "MixedQuantConfig(tokenizer=tokenizer)."
            )
        if not SideFiles(MemoryFolder(self.side_files), self.name, self.config).vocabulary():
            raise MixqError(
                f"{self.name} has no tokenizer files. Pass tokenizer= (--tokenizer), or for a private model log in "
                "with `hf auth login`."
            )
        with self.side_folder() as folder:
            return load_tokenizer(folder, trust_remote_code, f"of {self.name}")

    def side_folder(self) -> AbstractContextManager[Path]:
        """Returns a temporary folder with the config and only the side files that will be saved.

        Whatever loads from it therefore finds all of its files in the saved model too.
        """
        return folder_with(self.side_files | {CONFIG: to_json(self.config).encode()})


def overlaid(files: Mapping[str, bytes], newer: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns `files` with the files of a `newer` tokenizer or processor put in.

    An old tokenizer or chat template that is replaced is removed whole, so that the files of two never mix.
    """
    gone: set[str] = set()
    if SideFiles(MemoryFolder(newer), "", config).vocabulary():
        old = SideFiles(MemoryFolder(files), "", config)
        # The old tokenizer's .py files stay, since the model may import them too. So does the processor's template.
        gone = {name for name in old.tokenizer() | old.templates() if not name.endswith((".py", PROCESSOR_TEMPLATE))}
    if has_template(newer):
        gone.update(filter(is_template, files))
    return with_tokenizer_template({name: data for name, data in files.items() if name not in gone} | dict(newer))


def quantization_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def weight_schemes(quantization: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the settings for the weights of each group of layers, in a compressed-tensors config."""
    return [group["weights"] for group in (quantization.get("config_groups") or {}).values() if group.get("weights")]


def coding_of(config: Mapping[str, Any], name: object) -> str | None:
    """Returns "FP8", "MXFP4", "NVFP4" or "INT4" if the weights were released so, or None if float. Refuses others."""
    quantization = quantization_of(config)
    if not quantization:
        return None
    stated = quantization.get("quant_method")
    method = str(getattr(stated, "value", stated)).lower()  # a loaded model has an enum here
    weights = {(scheme.get("type"), scheme.get("num_bits")) for scheme in weight_schemes(quantization)}
    if method == "mxfp4":
        return "MXFP4"
    algorithm = str(quantization.get("quant_algo"))  # ModelOpt's
    if method in ("fp8", "fbgemm_fp8") or weights == {_FP8} or algorithm == "FP8":
        return "FP8"
    group_sizes = {scheme.get("group_size") for scheme in weight_schemes(quantization) if scheme.get("num_bits") == 4}
    if algorithm in ("NVFP4", "W4A16_NVFP4") or (weights - {_FP8} == {("float", 4)} and group_sizes == {NVFP4_GROUP}):
        return "NVFP4"
    is_gemm = str(quantization.get("version", "gemm")).lower().endswith("gemm")  # AWQ's usual layout
    has_one_width = all((entry or {}).get("bits", 4) == 4 for entry in (quantization.get("dynamic") or {}).values())
    if (method == "gptq" or (method == "awq" and is_gemm)) and quantization.get("bits") == 4 and has_one_width:
        return "INT4"
    if weights - {_FP8} == {("int", 4)} and not quantization.get("transform_config"):
        return "INT4"
    raise MixqError(
        f"{name} is already quantized ({method}). Start from its float model, or from a release in FP8, MXFP4, "
        "NVFP4, or 4-bit GPTQ, AWQ or W4A16."
    )


def text_section(config: Mapping[str, Any], where: object) -> Mapping[str, Any]:
    """Returns the part of a config.json that describes the language model."""
    section = config.get("text_config") or config
    if not isinstance(section, Mapping):
        raise MixqError(f'{where}: "text_config" is not an object.')
    return section


@dataclass(frozen=True)
class WeightSource:
    origin: Origin
    # By their names in the checkpoint. A tensor that the model doesn't hold is a `StoredTensor`, read from its file.
    tensors: Mapping[str, TensorInfo]
    coding: str | None = None  # such as FP8, if `tensors` are decoded from that
    # A JSON-serializable value that changes whenever the weights may have changed. It keys cached statistics.
    fingerprint: object = None
