"""Gets a float GGUF from llama.cpp's converter: that of a checkout, or the copy that auto-round bundles."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_mixq.formats.gguf import bundled
from hf_mixq.formats.gguf.vocabulary import sentencepiece_file
from hf_mixq.hf import isolation
from hf_mixq.hf.float_model import FloatModel, is_causal_mask
from hf_mixq.hf.internals import original_conversions
from hf_mixq.hf.isolation import Unfinished, isolated
from hf_mixq.hf.model.structure import is_tower
from hf_mixq.hf.saved_config import edited_config, is_edited, older_rope
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.side_files import CARD, CONFIG, without_host_facts
from hf_mixq.spec import MixqError, format_size
from hf_mixq.utils import (
    StoredTensor,
    TensorInfo,
    file_digest,
    fingerprint,
    read_headers,
    read_json,
    scratch_path,
    to_json,
    write_files,
    write_text,
)
from hf_mixq.utils.cache_index import mark_used
from hf_mixq.utils.shards import save_tensors

_SCRIPT = "convert_hf_to_gguf.py"
_INDEX = "model.safetensors.index.json"
_OUT_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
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
        if self.checkout is None:
            return version("auto-round"), version("gguf"), file_digest(Path(bundled.__file__))
        script = self.checkout.absolute() / _SCRIPT
        if not script.is_file():
            raise MixqError(
                f"base_gguf: {self.checkout} has no {_SCRIPT}. Give a llama.cpp checkout, or a float GGUF file."
            )
        files = sorted([script, *script.parent.glob("conversion/*.py")])
        return [(str(file), file.stat().st_mtime_ns) for file in files]

    def run(self, folder: Path, output: Path, name: str, options: Sequence[str]) -> None:
        arguments = [str(folder), "--outfile", str(output), *options, f"--model-name={name.rpartition('/')[2]}"]
        failure = self._failure(arguments)
        if failure and _MACHINES_FAULT.search(failure):
            raise MixqError(
                f"The float GGUF of {name} could not be written ({failure:.300}). The disk or the memory may be full: "
                "make room, or give another cache_dir."
            )
        if failure or not output.exists():
            raise ConverterFailed(f"{failure or 'it wrote no file':.300}")

    def _failure(self, arguments: Sequence[str]) -> str | None:
        if self.checkout:
            return _failure_of_script([str(self.checkout.absolute() / _SCRIPT), *arguments])
        spec = find_spec("auto_round")
        assert spec and spec.origin
        arguments = [str(Path(spec.origin).parent / "export" / "export_to_gguf"), *arguments]
        if not isolation.CAN_FORK:
            return _failure_of_script(["-P", bundled.__file__, *arguments])
        try:  # a forked process saves the seconds that a new one would spend on imports
            isolated(partial(bundled.main, arguments), _SECONDS)
        except Unfinished as error:
            return str(error)
        return None


def _failure_of_script(arguments: Sequence[str]) -> str | None:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode < 0:
        return f"it was killed by {signal.Signals(-done.returncode).name}"
    if done.returncode:
        return (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    return None


def convert(model: FloatModel, converter: Converter, projector: bool = False, is_packed: bool = False) -> Path:
    """Returns the cached GGUF of the language model, or of the towers if `projector`. `is_packed` makes it Q8_0."""
    origin = model.source.origin
    config = edited_config(model.runner.model, origin.config)
    entry = model.cache.path("gguf", config, _side_files(model), converter.version, origin.name, is_packed)
    slot = fingerprint(origin.folders, origin.name, projector)[:8]
    path = entry.with_name(f"{entry.name}-{slot}.gguf")
    seal = path.with_suffix(".sha256")
    if path.exists() and seal.exists() and seal.read_bytes() == file_digest(path).encode():
        mark_used(path)
        mark_used(seal)
        return path
    # Each GGUF is as large as the model, so the cache keeps only the newest one for a source.
    for outdated in path.parent.glob(f"*-{slot}.*"):
        with suppress(OSError):
            outdated.unlink()
    with scratch_path(path.parent, path) as scratch:
        made = _converted(model, converter, scratch.absolute(), projector, is_packed)
        write_text(seal, file_digest(made))
        made.replace(path)
    return path


def _converted(model: FloatModel, converter: Converter, scratch: Path, projector: bool, is_packed: bool) -> Path:
    name = model.source.origin.name
    sizes: Counter[torch.dtype] = Counter()
    for tensor in model.source.tensors.values():
        sizes[tensor.dtype] += tensor.nbytes if is_tower(tensor.key) == projector else 0
    kind = "q8_0" if is_packed else _OUT_TYPES.get(sizes.most_common(1)[0][0], "f32")
    if projector and kind == "bf16":  # llama.cpp multiplies bf16 several times slower than f16 on most CPUs
        kind = "f16"
    options = ["--outtype", kind]
    if projector:
        options.append("--mmproj")
    if "modules.json" in model.side_files:
        options.append("--sentence-transformers-dense-modules")

    folder = scratch / "model"
    folder.mkdir(parents=True)
    free = shutil.disk_usage(scratch).free
    if free < sizes.total():
        raise MixqError(
            f"A float GGUF of {name} takes {format_size(sizes.total())}, and {model.cache.root} has "
            f"{format_size(free)} free. Give another cache_dir, or a float GGUF as base_gguf."
        )
    place = _fill(folder, model, projector)
    try:
        converter.run(folder, scratch / "float.gguf", name, options)
    except ConverterFailed as error:
        what = "projector" if projector else "float GGUF"
        way_out = _PROJECTOR_WAY_OUT if projector else _way_out(converter, place, options)
        raise MixqError(f"{converter} can't make a {what} of {name} ({error}). {way_out}") from error
    return scratch / "float.gguf"


_PROJECTOR_WAY_OUT = (
    "Give a current llama.cpp checkout as --base-gguf (base_gguf=). For the language model alone, pass "
    "--no-projector (projector=False)."
)


def _way_out(converter: Converter, place: Path | None, options: Sequence[str]) -> str:
    by_hand = shlex.join([f"llama.cpp/{_SCRIPT}", str(place or "MODEL_FOLDER"), *options, "--outfile", "float.gguf"])
    first = (
        "Its --help lists options that some models need, such as --no-mtp. Run"
        if converter.checkout
        else "Get the latest with `git clone https://github.com/ggml-org/llama.cpp`, and pass --base-gguf "
        "llama.cpp (base_gguf=). Or run"
    )
    return f"{first} `python {by_hand}`, and pass --base-gguf float.gguf."


def convert_small_copy(small: PreTrainedModel, model: FloatModel, converter: Converter, scratch: Path) -> Path:
    """Writes an F32 GGUF of `small`, with the tokenizer of `model`."""
    folder = scratch / "model"
    _save(folder, small, [])
    _finish(folder, read_json(folder / CONFIG), model)
    converter.run(folder, scratch / "small.gguf", model.source.origin.name, ["--outtype", "f32"])
    return scratch / "small.gguf"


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
    return files | ({CARD: "\n".join(["---", *licence, "---", ""]).encode()} if licence else {})


def _fill(folder: Path, opened: FloatModel, projector: bool) -> Path | None:
    """Fills `folder` with the model as it is in memory, for the converter.

    Where the source's files hold those very weights, it links to them instead of saving, and returns their folder.
    """
    model = opened.runner.model
    origin = opened.source.origin
    on_disk = FileSource.find(origin) if origin.place else None
    stored = on_disk.decoded().tensors if on_disk else {}
    wanted = {key: tensor for key, tensor in opened.source.tensors.items() if is_tower(key) or not projector}
    is_same = all(stored.get(key) == tensor for key, tensor in wanted.items()) and (projector or stored == wanted)
    # The converter has no GGUF name for a stored causal mask, so files that hold one can't be linked.
    is_same = is_same and not any(map(is_causal_mask, stored.values()))
    if on_disk and is_same and (projector or not (origin.adapter or is_edited(model, origin.config))):
        files = sorted({tensor.file for tensor in on_disk.tensors.values()})
        if all(file.suffix == ".safetensors" for file in files):
            for number, file in enumerate(files):
                (folder / f"model-{number}.safetensors").symlink_to(file.resolve())
            _finish(folder, origin.config, opened)
            return origin.folder
    _save(folder, model, opened.names.unloaded)
    _finish(folder, {k: v for k, v in read_json(folder / CONFIG).items() if k != "quantization_config"}, opened)
    return None


def _save(folder: Path, model: PreTrainedModel, unloaded: Sequence[TensorInfo]) -> None:
    # from_pretrained has set this attribute, though nothing is packed yet.
    quantizer = vars(model).pop("hf_quantizer", None)
    try:
        with original_conversions():
            type(model).save_pretrained(model, folder)
    finally:
        vars(model).update({"hf_quantizer": quantizer} if quantizer else {})
    # The converter wants the MTP block, which Transformers never loads.
    spare = {
        tensor.key: tensor.read()
        for tensor in unloaded
        if isinstance(tensor, StoredTensor) and not is_tower(tensor.key)
    }
    if spare:
        save_tensors(folder / "model-unloaded.safetensors", spare)


def _finish(folder: Path, config: Mapping[str, object], opened: FloatModel) -> None:
    tensors = read_headers(sorted(folder.glob("model*.safetensors")))
    index = {"metadata": {}, "weight_map": {key: tensor.file.name for key, tensor in tensors.items()}}
    config = {key: value for key, value in older_rope(config).items() if key != "rope_scaling"} | dict(config)
    config = without_host_facts(config)
    written = {CONFIG: to_json(config).encode(), _INDEX: to_json(index).encode()}
    # Transformers 5 saves no tokenizer.model, and for Gemma and Phi-3 the converter reads nothing else.
    pieces = None if "tokenizer.model" in opened.side_files else sentencepiece_file(opened.tokenizer)
    write_files(folder, {**_side_files(opened), **written, **({"tokenizer.model": pieces} if pieces else {})})
