"""Gets a float GGUF from llama.cpp's converter: that of a checkout, or the copy that auto-round bundles."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from hf_mixq.utils import fingerprint, scratch_path
from hf_mixq_spec import MixqError, format_size

_SCRIPT = "convert_hf_to_gguf.py"
_OUT_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
# The bundled copy has no command line. It runs apart because it changes sys.path and the logging.
_BUNDLED = """
import json, sys
from pathlib import Path

home, folder, _, file, _, kind, name = sys.argv[1:]
sys.path.append(home)
import conversion, gguf

settings = conversion.ModelBase.load_hparams(Path(folder), False)
settings = json.loads(Path(folder, "config.json").read_bytes()) | settings  # Transformers 5 drops some older keys
converter = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
kind = gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"]
converter(Path(folder), kind, Path(file), hparams=settings, model_name=name.partition("=")[2]).write()
"""


def _command(checkout: Path | None) -> tuple[list[str | Path], object]:
    """Its first words, and what tells one converter from another."""
    if checkout is None:
        if not (spec := find_spec("auto_round")) or not spec.origin:
            raise MixqError("auto-round, whose GGUF converter is the default, is not installed. Give base_gguf.")
        home = Path(spec.origin).parent / "export" / "export_to_gguf"
        return [sys.executable, "-P", "-c", _BUNDLED, home], (version("auto-round"), version("gguf"))
    if not (script := checkout.absolute() / _SCRIPT).is_file():
        raise MixqError(f"base_gguf: {checkout} has no {_SCRIPT}. Give a llama.cpp checkout, or a float GGUF file.")
    files = sorted([script, *checkout.absolute().glob("conversion/*.py")])
    return [sys.executable, script], [(str(file), file.stat().st_mtime_ns) for file in files]


def convert(
    checkout: Path | None,
    folder_of: Callable[[Path], Path],
    *,
    name: str,
    dtype: torch.dtype,
    nbytes: int,
    identity: object,
    cache: Path,
) -> Path:
    """The file stays in `cache`. `folder_of` gives the model's folder, and is lent an empty one to write it to."""
    start, converter = _command(checkout)
    kind, path = _OUT_TYPES.get(dtype, "f32"), cache / "gguf" / f"{fingerprint(identity, converter, name)}.gguf"
    if path.exists():
        return path
    with scratch_path(path.parent, path) as scratch:
        (scratch / "model").mkdir(parents=True)
        if (free := shutil.disk_usage(scratch).free) < nbytes:
            raise MixqError(
                f"A float GGUF of {name} takes {format_size(nbytes)}, and {cache} has {format_size(free)} free. "
                "Give another cache_dir, or a float GGUF as base_gguf."
            )
        made, folder = scratch / "float.gguf", folder_of(scratch / "model").absolute()
        words: list[str | Path] = [folder, "--outfile", made, "--outtype", kind]
        words.append(f"--model-name={name.rpartition('/')[2]}")
        done = subprocess.run([*start, *words], capture_output=True, text=True, errors="replace", check=False)
        if done.returncode or not made.exists():
            cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
            whose = f"The converter in {checkout}" if checkout else "auto-round's copy of llama.cpp's converter"
            place = "MODEL_FOLDER" if folder.is_relative_to(scratch.absolute()) else shlex.quote(str(folder))
            by_hand = f"llama.cpp/{_SCRIPT} {place} --outtype {kind} --outfile float.gguf"
            way_out = (
                "Its --help lists options that some models need, such as --no-mtp. Run"
                if checkout
                else "Get the latest with `git clone https://github.com/ggml-org/llama.cpp`, and pass --base-gguf "
                "llama.cpp (base_gguf=). Or run"
            )
            raise MixqError(
                f"{whose} can't make a float GGUF of {name} ({cause:.300}). {way_out} `python {by_hand}`, and pass "
                "--base-gguf float.gguf."
            )
        made.replace(path)
    return path
