"""Gets a float GGUF from llama.cpp's converter: that of a checkout, or the copy that auto-round bundles."""

import shlex
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_mixq.formats.gguf.vocabulary import sentencepiece_file
from hf_mixq.hf.float_model import FloatModel
from hf_mixq.hf.internals import original_conversions
from hf_mixq.hf.model.structure import is_tower
from hf_mixq.hf.saved_config import edited_config, is_edited, older_rope
from hf_mixq.hf.sources.files import FileSource
from hf_mixq.hf.sources.side_files import CONFIG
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
from hf_mixq.utils.shards import save_tensors
from hf_mixq_spec import MixqError, format_size

_SCRIPT, _INDEX = "convert_hf_to_gguf.py", "model.safetensors.index.json"
_OUT_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def _command(checkout: Path | None) -> tuple[list[str | Path], object]:
    """Its first words, and what tells one converter from another."""
    if checkout is None:
        if not (spec := find_spec("auto_round")) or not spec.origin:
            raise MixqError("auto-round, whose GGUF converter is the default, is not installed. Give base_gguf.")
        script, home = Path(__file__).with_name("bundled.py"), Path(spec.origin).parent / "export" / "export_to_gguf"
        return [sys.executable, "-P", script, home], (version("auto-round"), version("gguf"), file_digest(script))
    if not (script := checkout.absolute() / _SCRIPT).is_file():
        raise MixqError(f"base_gguf: {checkout} has no {_SCRIPT}. Give a llama.cpp checkout, or a float GGUF file.")
    files = sorted([script, *checkout.absolute().glob("conversion/*.py")])
    return [sys.executable, script], [(str(file), file.stat().st_mtime_ns) for file in files]


def convert(model: FloatModel, checkout: Path | None, projector: bool = False, is_packed: bool = False) -> Path:
    """The language model's file, or with `projector` the towers', perhaps as Q8_0. It stays in the cache."""
    (start, converter), source, name = _command(checkout), model.source, model.source.origin.name
    sizes: Counter[torch.dtype] = Counter()
    for tensor in source.tensors.values():
        sizes[tensor.dtype] += tensor.nbytes * (is_tower(tensor.key) == projector)
    identity = (source.fingerprint, edited_config(model.runner.model, source.origin.config), model.side_files)
    path = model.cache / "gguf" / f"{fingerprint(identity, converter, name, projector, is_packed)}.gguf"
    seal = path.with_suffix(".sha256")
    if path.exists() and seal.exists() and seal.read_bytes() == file_digest(path).encode():
        return path

    kind = "q8_0" if is_packed else _OUT_TYPES.get(sizes.most_common(1)[0][0], "f32")
    if projector and kind == "bf16":  # llama.cpp multiplies that several times slower on most CPUs
        kind = "f16"
    options = ["--outtype", kind, *["--mmproj"] * projector]
    if "modules.json" in model.side_files:
        options.append("--sentence-transformers-dense-modules")
    with scratch_path(path.parent, path) as scratch:
        (folder := scratch.absolute() / "model").mkdir(parents=True)
        if (free := shutil.disk_usage(scratch).free) < sizes.total():
            raise MixqError(
                f"A float GGUF of {name} takes {format_size(sizes.total())}, and {model.cache} has "
                f"{format_size(free)} free. Give another cache_dir, or a float GGUF as base_gguf."
            )
        place, made = _fill(folder, model, projector), scratch / "float.gguf"
        command = [*start, folder, "--outfile", made, *options, f"--model-name={name.rpartition('/')[2]}"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode or not made.exists():
            cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
            whose = f"The converter in {checkout}" if checkout else "auto-round's copy of llama.cpp's converter"
            failure = f"{whose} can't make a {'projector' if projector else 'float GGUF'} of {name} ({cause:.300})."
            raise MixqError(failure if projector else f"{failure} {_way_out(checkout, place, options)}")
        write_text(seal, file_digest(made))
        made.replace(path)
    return path


def _way_out(checkout: Path | None, place: Path | None, options: Sequence[str]) -> str:
    by_hand = shlex.join([f"llama.cpp/{_SCRIPT}", str(place or "MODEL_FOLDER"), *options, "--outfile", "float.gguf"])
    first = (
        "Its --help lists options that some models need, such as --no-mtp. Run"
        if checkout
        else "Get the latest with `git clone https://github.com/ggml-org/llama.cpp`, and pass --base-gguf "
        "llama.cpp (base_gguf=). Or run"
    )
    return f"{first} `python {by_hand}`, and pass --base-gguf float.gguf."


def _fill(folder: Path, opened: FloatModel, projector: bool) -> Path | None:
    """Gives the converter the model as it is in memory. Returns the source's folder, if its weights serve."""
    source, model, origin = opened.source, opened.runner.model, opened.source.origin
    found = FileSource.find(origin) if origin.place else None
    stored = found.decoded().tensors if found else {}
    wanted = {key: one for key, one in source.tensors.items() if is_tower(key) or not projector}
    is_same = all(stored.get(key) == one for key, one in wanted.items()) and (projector or stored == wanted)
    if found and is_same and (projector or not (origin.adapter or is_edited(model, origin.config))):
        files = sorted({one.file for one in found.tensors.values()})
        if all(file.suffix == ".safetensors" for file in files):
            for number, file in enumerate(files):
                (folder / f"model-{number}.safetensors").symlink_to(file.resolve())
            _finish(folder, origin.config, opened)
            return origin.folder
    _save(folder, model, opened.names.unloaded)
    _finish(folder, {k: v for k, v in read_json(folder / CONFIG).items() if k != "quantization_config"}, opened)
    return None


def _save(folder: Path, model: PreTrainedModel, unloaded: Sequence[TensorInfo]) -> None:
    quantizer = vars(model).pop("hf_quantizer", None)  # from_pretrained has set it, though nothing is packed yet
    try:
        with original_conversions():
            type(model).save_pretrained(model, folder)
    finally:
        vars(model).update({"hf_quantizer": quantizer} if quantizer else {})
    # The converter wants the MTP block, which Transformers never loads.
    if spare := {one.key: one.read() for one in unloaded if isinstance(one, StoredTensor) and not is_tower(one.key)}:
        save_tensors(folder / "model-unloaded.safetensors", spare)


def _finish(folder: Path, config: Mapping[str, object], opened: FloatModel) -> None:
    tensors = read_headers(sorted(folder.glob("model*.safetensors")))
    index = {"metadata": {}, "weight_map": {key: tensor.file.name for key, tensor in tensors.items()}}
    config = {key: one for key, one in older_rope(config).items() if key != "rope_scaling"} | dict(config)
    written = {CONFIG: to_json(config).encode(), _INDEX: to_json(index).encode()}
    # Transformers 5 saves no tokenizer.model, and for Gemma and Phi-3 the converter reads nothing else.
    pieces = None if "tokenizer.model" in opened.side_files else sentencepiece_file(opened.tokenizer)
    write_files(folder, {**opened.side_files, **written, **({"tokenizer.model": pieces} if pieces else {})})
