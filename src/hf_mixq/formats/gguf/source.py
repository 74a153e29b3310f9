"""A float GGUF as the source of a run: Transformers reads it, and the cache keeps it as a model's folder."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_mixq.formats.gguf.files import FLOAT_TYPES
from hf_mixq.formats.gguf.template import open_float_gguf
from hf_mixq.utils import fingerprint, new_entry, open_entry
from hf_mixq_spec import MixqError, first_line


def source_folder(path: Path, cache: Path) -> Path:
    """It has the file's name, by which a run knows that the file's metadata is the truth."""
    status = path.stat() if path.is_file() else None
    identity = fingerprint(str(path.resolve()), status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if open_entry(folder := cache / "gguf" / identity / path.name):
        return folder
    if len((gguf := open_float_gguf(path)).files) > 1:
        raise MixqError(f"Transformers reads no split GGUF. Join {path.name} with `llama-gguf-split --merge` first.")
    dtype = FLOAT_TYPES.get(gguf.tensors["token_embd.weight"].type)
    try:
        tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        model, info = AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, dtype=dtype, output_loading_info=True
        )
        if info["missing_keys"]:
            raise ValueError(f"it finds no {min(info['missing_keys'])}")
    except MemoryError:
        raise
    except Exception as error:  # its reader fails in any way on an architecture that it half knows
        raise MixqError(
            f"Transformers can't open {path.name}, a {gguf.get('general.architecture')} model "
            f"({first_line(error):.200}). Quantize the model that it was made from, with --base-gguf {path.name}."
        ) from error
    with new_entry(folder) as entry:
        model.save_pretrained(entry.folder)
        tokenizer.save_pretrained(entry.folder)
    return folder
