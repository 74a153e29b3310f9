"""A float GGUF as the source of a run: Transformers reads it, and the cache keeps it as a model's folder."""

from pathlib import Path
from typing import Any, cast

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from hf_mixq.formats.gguf.damage import zeroed_tensor
from hf_mixq.formats.gguf.files import FLOAT_TYPES, GgufModel
from hf_mixq.formats.gguf.metadata import PLAIN_SETTINGS, llama3_factors, with_settings
from hf_mixq.formats.gguf.settings import gemma_query_scalar
from hf_mixq.formats.gguf.template import open_float_gguf
from hf_mixq.hf.model.settings import rope_of
from hf_mixq.hf.sources.loading import as_float
from hf_mixq.spec import MixqError, first_line
from hf_mixq.utils import fingerprint, new_entry, open_entry, require_file
from hf_mixq.utils.cache_index import ModelCache

_LLAMA3_CONTEXTS = [2**power for power in range(4, 21)]


def source_folder(path: Path, cache: Path) -> Path:
    """Returns a cached model folder that is made from the GGUF.

    The folder has the file's name. From that, `find_template` sees that the file is the run's source, and so leaves the
    file's metadata uncorrected.
    """
    require_file(path)
    status = path.stat()
    identity = fingerprint(path.resolve(), (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    own_cache = ModelCache(cache, identity)
    own_cache.register(path.name, [path])
    folder = own_cache.path("gguf", "source") / path.name
    if open_entry(folder):
        return folder
    gguf = open_float_gguf(path)
    if len(gguf.files) > 1:
        raise MixqError(f"Transformers reads no split GGUF. Join {path.name} with `llama-gguf-split --merge` first.")
    if zeroed := zeroed_tensor(gguf):
        raise MixqError(f"{path} has a run of zeros in {zeroed}, as an unfinished download leaves. Download it again.")
    dtype = FLOAT_TYPES.get(gguf.tensors["token_embd.weight"].type)
    try:
        tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        config = _config(path, gguf)
        _require_same_settings(gguf, config)
        model, info = AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, config=config, dtype=dtype, output_loading_info=True
        )
        if info["missing_keys"]:
            raise ValueError(f"it finds no {min(info['missing_keys'])}")
        _require_all_weights(gguf, model)
    except MemoryError:
        raise
    except Exception as error:  # its reader fails in any way on an architecture that it half knows
        raise MixqError(
            f"Transformers can't open {path.name}, a {gguf.architecture} model "
            f"({first_line(error):.200}). Quantize the model that it was made from, with --base-gguf {path}."
        ) from error
    with new_entry(folder) as entry:
        as_float(model).save_pretrained(entry.folder, save_original_format=False)
        tokenizer.save_pretrained(entry.folder)
    return folder


def _config(path: Path, gguf: GgufModel) -> PreTrainedConfig:
    """Returns the config that Transformers reads from the GGUF, corrected by the file's metadata.

    Transformers leaves many settings at its defaults, and takes a Llama for a Mistral if the model's name says so.
    """
    fields = AutoConfig.from_pretrained(path.parent, gguf_file=path.name).to_dict()
    keys = PLAIN_SETTINGS | {"head_dim": "attention.key_length", "moe_intermediate_size": "expert_feed_forward_length"}
    for name, key in keys.items():
        value = gguf.get(f"{{}}.{key}")
        if name in fields and isinstance(value, int | float):
            fields[name] = value
    if fields["model_type"] == "qwen3_moe":
        head_size = fields["hidden_size"] // fields["num_attention_heads"]
        fields |= {"head_dim": gguf.get("{}.attention.key_length") or head_size, "norm_topk_prob": True}
    if fields["model_type"] in ("gemma2", "gemma3_text"):
        fields["query_pre_attn_scalar"] = gemma_query_scalar(fields)
    if fields["model_type"] == "mistral":
        fields |= {"model_type": "llama", "sliding_window": None}
    config = AutoConfig.for_model(**fields)
    _follow_rope_scaling(config, gguf)
    return config


def _follow_rope_scaling(config: PreTrainedConfig, gguf: GgufModel) -> None:
    """Changes the config's rope in place."""
    rope = cast(dict[str, Any], rope_of(config))
    kind = gguf.get("{}.rope.scaling.type")
    original = gguf.get("{}.rope.scaling.original_context_length")
    if kind in ("linear", "yarn") and rope:
        rope |= {"rope_type": kind, "factor": gguf.get("{}.rope.scaling.factor")}
        if kind == "yarn":
            rope["original_max_position_embeddings"] = original or config.max_position_embeddings
    elif "rope_factors_long.weight" in gguf.tensors:
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        for length in ("long", "short"):
            rope[f"{length}_factor"] = gguf.tensors[f"rope_factors_{length}.weight"].values().tolist()
        config.original_max_position_embeddings = original
    elif "rope_freqs.weight" in gguf.tensors and rope.get("rope_type") == "default":
        # The file holds only the result of Llama 3's scaling, not its settings. Released models differ only in the
        # factor and the original context, so this looks for the pair that gives the stored result.
        stored = gguf.tensors["rope_freqs.weight"].values()
        rope |= {"rope_type": "llama3", "factor": float(stored.max()), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        for context in _LLAMA3_CONTEXTS:
            rope["original_max_position_embeddings"] = context
            if llama3_factors(config).allclose(stored, 1e-4):
                return
        raise ValueError("it has no kind of rope scaling that gives rope_freqs.weight")


def _require_same_settings(gguf: GgufModel, config: PreTrainedConfig) -> None:
    """Refuses a config that implies other metadata than the file's: we would calibrate and score another model."""
    expected = with_settings(gguf, config).metadata
    for key in gguf.metadata | expected:
        if gguf.metadata.get(key) != expected.get(key):
            raise ValueError(f"it doesn't follow {key}")


def _require_all_weights(gguf: GgufModel, model: PreTrainedModel) -> None:
    depth = model.config.get_text_config().num_hidden_layers
    used = sum(
        tensor.weights
        for name, tensor in gguf.tensors.items()
        if not (tensor.is_mtp(depth) or name.startswith("rope_f"))
    )
    lost = used - model.num_parameters()
    if lost > 0:
        raise ValueError(f"it has no place for {lost:,} of the file's values")
