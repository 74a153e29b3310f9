"""Gets a thin float GGUF from llama.cpp's converter: that of a checkout, or the copy that auto-round bundles."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_mixq.formats.gguf import bundled, decoding, thinning
from hf_mixq.formats.gguf.matching import SPLIT_MLA
from hf_mixq.formats.gguf.vocabulary import sentencepiece_file
from hf_mixq.hf import isolation
from hf_mixq.hf.float_model import FloatModel, is_causal_mask
from hf_mixq.hf.internals import original_conversions
from hf_mixq.hf.isolation import Unfinished, isolated
from hf_mixq.hf.model.structure import is_tower
from hf_mixq.hf.saved_config import edited_config, is_edited, older_rope
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.origin import Origin, text_section
from hf_mixq.hf.sources.side_files import CARD, CONFIG, without_host_facts
from hf_mixq.spec import MixqError, format_size
from hf_mixq.utils import (
    StoredTensor,
    TensorInfo,
    file_digest,
    fingerprint,
    read_json,
    scratch_path,
    to_json,
    write_files,
)
from hf_mixq.utils.cache_index import mark_used
from hf_mixq.utils.shards import save_tensors

_SCRIPT = "convert_hf_to_gguf.py"
_OUT_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_MOST_MTP_BLOCKS = 16
# The converter would copy these types whole, or doesn't read them, so it is given their float values.
_DECODED = ("MXFP4", "NVFP4", "INT4")
_SECONDS = 2 * 86_400
_MACHINES_FAULT = re.compile(r"OSError|MemoryError|killed by SIG(KILL|XFSZ|BUS)")


class ConverterFailed(MixqError):
    """The converter doesn't take this model. The message is the last line of its error."""


@dataclass(frozen=True)
class Converter:
    checkout: Path | None  # None for the bundled copy

    def __str__(self) -> str:
        return f"The converter in {self.checkout}" if self.checkout else "auto-round's copy of llama.cpp's converter"

    @property
    def version(self) -> object:
        """Returns a JSON value that tells one converter from another, for the cache's key."""
        thinner = file_digest(Path(thinning.__file__)), file_digest(Path(decoding.__file__)), thinning.LEAST_WEIGHTS
        if self.checkout is None:
            return version("auto-round"), version("gguf"), file_digest(Path(bundled.__file__)), thinner
        script = self.checkout.absolute() / _SCRIPT
        if not script.is_file():
            raise MixqError(
                f"base_gguf: {self.checkout} has no {_SCRIPT}. Give a llama.cpp checkout, or a float GGUF file."
            )
        files = sorted([script, *script.parent.glob("conversion/*.py")])
        return [(str(file), file.stat().st_mtime_ns) for file in files], thinner

    def run(self, folder: Path, output: Path, name: str, outtype: str, *flags: str, keep: str | None = None) -> None:
        """With `keep`, the file is thin, but has the tensors whose names match that pattern."""
        model_name = name.rpartition("/")[2]
        arguments = (str(folder), str(output), model_name, outtype, *flags)
        wrapper = ("-P", thinning.__file__, keep or "") if keep or (folder / decoding.HEADER).exists() else ()

        def run_here() -> None:
            thinning.install(folder, keep or "")
            bundled.main(*arguments)

        try:
            if self.checkout:
                options = ("--outfile", str(output), "--outtype", outtype, *flags, f"--model-name={model_name}")
                script = ("-P", thinning.__file__, keep or "", self.checkout.absolute() / _SCRIPT, folder, *options)
                _with_or_without_mtp(script, folder)
            elif isolation.CAN_FORK:  # a forked process saves the seconds that a new one would spend on imports
                isolated(run_here, _SECONDS)
            else:
                _python(*(wrapper or ("-P",)), bundled.__file__, *arguments)
        except Unfinished as error:
            failure = f"{error!s:.300}"
            if _MACHINES_FAULT.search(str(error)):
                raise MixqError(
                    f"The float GGUF of {name} could not be written ({failure}). The disk or the memory may be full: "
                    "make room, or give another cache_dir."
                ) from error
            raise ConverterFailed(failure) from error
        if not output.exists():
            raise ConverterFailed("it wrote no file")


def _with_or_without_mtp(script: Sequence[Any], folder: Path) -> None:
    """For some architectures the converter insists on an MTP block unless it gets --no-mtp, and others refuse that."""
    try:
        _python(*script)
    except Unfinished as error:
        depth = text_section(read_json(folder / CONFIG), CONFIG).get("num_hidden_layers")
        if bundled.has_mtp(folder, depth):
            raise
        try:
            _python(*script, "--no-mtp")
        except Unfinished as again:
            raise error if "--no-mtp" in str(again) else again from None


def _python(*arguments: str | Path) -> None:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode < 0:
        raise Unfinished(f"it was killed by {signal.Signals(-done.returncode).name}")
    if done.returncode:
        raise Unfinished(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")


def convert(
    model: FloatModel,
    converter: Converter,
    projector: bool = False,
    is_packed: bool = False,
    needed: Collection[str] = (),
) -> Path:
    """Returns the cached GGUF of the language model, or of the towers if `projector`. `is_packed` makes it Q8_0.

    The language model's is thin. If some tensors that it left out are `needed`, it is made again with those.
    """
    origin = model.source.origin
    config = edited_config(model.runner.model, origin.config)
    entry = model.cache.path("gguf", config, _side_files(model), converter.version, origin.name, is_packed)
    slot = fingerprint(origin.folders, origin.name, projector)[:8]

    def place_for(file: Path) -> Path:
        """The name holds a digest of the contents, so a damaged file no longer fits its name."""
        return Path(f"{entry}-{file_digest(file)[:16]}-{slot}.gguf")

    for file in entry.parent.glob(f"*-{slot}.*"):
        if not needed and file.name.startswith(entry.name) and file == place_for(file):
            mark_used(file)
            return file
        # A GGUF may take gigabytes, so the cache keeps only the newest one for a source.
        with suppress(OSError):
            file.unlink()
    with scratch_path(entry.parent, entry) as scratch:
        file = scratch.absolute() / "float.gguf"
        _convert_to(file, model, converter, projector, is_packed, None if projector else _kept(model, needed))
        return file.replace(place_for(file))


def _kept(model: FloatModel, needed: Collection[str]) -> str:
    """Returns a pattern for the tensors to store: those `needed`, and those that are made from no layer of ours."""
    depth = model.structure.depth
    mtp_blocks = (rf"^blk\.{index}\." for index in range(depth, depth + _MOST_MTP_BLOCKS))
    return "|".join([SPLIT_MLA.pattern, *mtp_blocks, *(f"^{re.escape(name)}$" for name in needed)])


def _convert_to(
    file: Path, model: FloatModel, converter: Converter, projector: bool, is_packed: bool, keep: str | None
) -> None:
    origin = model.source.origin
    sizes: Counter[torch.dtype] = Counter()
    for tensor in model.source.tensors.values():
        sizes[tensor.dtype] += tensor.nbytes if is_tower(tensor.key) == projector else 0
    outtype = "q8_0" if is_packed else _OUT_TYPES.get(sizes.most_common(1)[0][0], "f32")
    if projector and outtype == "bf16":  # llama.cpp multiplies bf16 several times slower than f16 on most CPUs
        outtype = "f16"
    flags = ["--mmproj"] if projector else []
    if "modules.json" in model.side_files:
        flags.append("--sentence-transformers-dense-modules")

    folder = file.with_name("model")
    folder.mkdir(parents=True)
    free = shutil.disk_usage(folder).free
    weight_files = _unchanged_files(model, projector)
    least = sizes.total() // (model.structure.depth if keep and weight_files else 1)
    if free < least:
        raise MixqError(
            f"A float GGUF of {origin.name} takes at least {format_size(least)}, and {model.cache.root} has "
            f"{format_size(free)} free. Give another cache_dir, or a float GGUF as base_gguf."
        )
    if weight_files and origin.folder and model.source.coding in _DECODED:
        decoding.write_header(folder, origin.folder, _decoded_tensors(origin))
        config: Mapping[str, object] = _without_quantization(origin.config)
    else:
        for number, weight_file in enumerate(weight_files):
            (folder / f"model-{number}.safetensors").symlink_to(weight_file.resolve())
        config = origin.config if weight_files else _save(folder, model.runner.model, model.names.unloaded)
    _add_side_files(folder, config, model)
    try:
        converter.run(folder, file, origin.name, outtype, *flags, keep=keep)
    except ConverterFailed as error:
        if projector:
            raise MixqError(
                f"{converter} can't make a projector of {origin.name} ({error}). Give a current llama.cpp checkout as "
                "--base-gguf (base_gguf=). For the language model alone, pass --no-projector (projector=False)."
            ) from error
        advice = (
            "Its --help lists options that some models need, such as --no-mtp. Run"
            if converter.checkout
            else "Get the latest with `git clone https://github.com/ggml-org/llama.cpp`, and pass --base-gguf "
            "llama.cpp (base_gguf=). Or run"
        )
        arguments = shlex.join([str(origin.folder) if weight_files else "MODEL_FOLDER", "--outtype", outtype, *flags])
        raise MixqError(
            f"{converter} can't make a float GGUF of {origin.name} ({error}). {advice} "
            f"`python llama.cpp/{_SCRIPT} {arguments} --outfile float.gguf`, and pass --base-gguf float.gguf."
        ) from error


def _decoded_tensors(origin: Origin) -> Mapping[str, TensorInfo]:
    on_disk = FileSource.find(origin)
    assert on_disk is not None
    return on_disk.decoded().tensors


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in config.items() if key != "quantization_config"}
    if fields.get("text_config"):
        fields["text_config"] = _without_quantization(fields["text_config"])
    return fields


def convert_small_copy(small: PreTrainedModel, model: FloatModel, converter: Converter, file: Path) -> None:
    """Writes an F32 GGUF of `small`, with the tokenizer of `model`."""
    folder = file.with_name("model")
    _add_side_files(folder, _save(folder, small, []), model)
    converter.run(folder, file, model.source.origin.name, "f32")


def _side_files(model: FloatModel) -> dict[str, bytes]:
    """Returns the side files for the converter, with a local model's card cut down to its licence.

    The converter copies a card's base models and data sets into the metadata, and in a local card those may be paths.
    """
    files = dict(model.side_files)
    card = files.pop(CARD, b"").decode(errors="replace")
    if model.source.origin.repo_id:
        return files | {CARD: card.encode()}
    licence = re.findall(
        r"^license(?:_name)?: *[\w.-]+ *$|^license_link: *https://\S+ *$", card.replace("\r", ""), re.MULTILINE
    )
    if licence:
        files[CARD] = "\n".join(["---", *licence, "---", ""]).encode()
    return files


def _unchanged_files(model: FloatModel, projector: bool) -> list[Path]:
    """Returns the source's weight files, if the converter can read them in place of the model that is in memory."""
    origin = model.source.origin
    on_disk = FileSource.find(origin) if origin.place else None
    if on_disk is None:
        return []
    stored = on_disk.decoded().tensors
    tensors = model.source.tensors
    if projector:
        is_same = all(stored.get(key) == tensors[key] for key in filter(is_tower, tensors))
    else:
        is_same = stored == tensors and not (origin.adapter or is_edited(model.runner.model, origin.config))
    files = sorted({tensor.file for tensor in on_disk.tensors.values()})
    # The converter has no GGUF name for a stored causal mask.
    is_readable = all(file.suffix == ".safetensors" for file in files) and not any(map(is_causal_mask, stored.values()))
    return files if is_same and is_readable else []


def _save(folder: Path, model: PreTrainedModel, unloaded: Sequence[TensorInfo]) -> dict[str, object]:
    """Saves a float model's weights, and returns its config.json."""
    # from_pretrained has set this attribute, though nothing is packed yet.
    quantizer = vars(model).pop("hf_quantizer", None)
    try:
        with original_conversions():
            type(model).save_pretrained(model, folder)
    finally:
        if quantizer:
            model.hf_quantizer = quantizer
    # The converter wants the MTP block, which Transformers never loads.
    spare = {
        tensor.key: tensor.read()
        for tensor in unloaded
        if isinstance(tensor, StoredTensor) and not is_tower(tensor.key)
    }
    if spare:
        save_tensors(folder / "model-unloaded.safetensors", spare)
    config = read_json(folder / CONFIG)
    config.pop("quantization_config", None)
    return config


def _add_side_files(folder: Path, config: Mapping[str, object], model: FloatModel) -> None:
    """Writes all that the converter reads besides the weights, which must be in `folder` already."""
    import gguf

    files = _side_files(model)
    older = older_rope(config)
    older.pop("rope_scaling", None)
    files[CONFIG] = to_json(without_host_facts({**older, **config})).encode()
    weight_files = sorted(folder.glob("model*.safetensors"))
    weight_map = {key: file.name for file in weight_files for key in gguf.utility.SafetensorsLocal(file).tensors}
    files["model.safetensors.index.json"] = to_json({"metadata": {}, "weight_map": weight_map}).encode()
    # Transformers 5 saves no tokenizer.model, and for Gemma and Phi-3 the converter reads nothing else.
    pieces = files.get("tokenizer.model") or sentencepiece_file(model.tokenizer)
    if pieces:
        files["tokenizer.model"] = pieces
    write_files(folder, files)
