"""A float GGUF as the source of a run: Transformers reads it, and the cache keeps it as a model's folder."""

from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel
from hf_mixq.formats.gguf.template import open_float_gguf
from hf_mixq.hf.sources.loading import as_float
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
            path.parent, gguf_file=path.name, config=_config(path, gguf), dtype=dtype, output_loading_info=True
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
        as_float(model).save_pretrained(entry.folder, save_original_format=False)
        tokenizer.save_pretrained(entry.folder)
    return folder


def _config(path: Path, gguf: GgufModel) -> PreTrainedConfig:
    """Transformers leaves these at its defaults, and takes a Llama for another type if its name says Mistral."""
    fields = AutoConfig.from_pretrained(path.parent, gguf_file=path.name).to_dict()
    sizes = {"head_dim": "attention.key_length", "moe_intermediate_size": "expert_feed_forward_length"}
    fields |= {name: size for name, key in sizes.items() if fields.get(name) and (size := gguf.get(f"{{}}.{key}"))}
    if fields["model_type"] == "qwen3_moe":
        fields |= {
            "head_dim": gguf.get("{}.attention.key_length") or fields["hidden_size"] // fields["num_attention_heads"],
            "norm_topk_prob": True,
        }
    return AutoConfig.for_model(**fields | ({"model_type": "llama"} if fields["model_type"] == "mistral" else {}))
