"""Runs the copy of llama.cpp's converter that auto-round bundles.

That copy is newer than the gguf package, so this module patches in what the package lacks. The patches are never
undone, so `main` needs a process of its own.
"""

import importlib
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any


class _WithPlaceholders:
    """Wraps an enum so that a missing member gives its name as a string.

    A module of the converter holds several architectures, and the newest ones name members that the gguf package lacks.
    """

    def __init__(self, enum: Any) -> None:
        self._enum = enum

    def __getattr__(self, name: str) -> Any:
        return getattr(self._enum, name, name)


def _fill_gaps(package: Any) -> None:
    for names in package.MODEL_TENSORS.values():  # the package lacks the NEXTN_ tensors for Qwen3.5
        names += [member for member in package.MODEL_TENSOR if member.name.startswith("NEXTN_") and member not in names]
    package.MODEL_ARCH = _WithPlaceholders(package.MODEL_ARCH)
    package.MODEL_TENSOR = _WithPlaceholders(package.MODEL_TENSOR)
    methods = {
        "add_hidden_act": lambda self, name: self.add_string(f"{self.arch}.hidden_activation", name),
        "add_suppress_tokens": lambda self, ids: self.add_array("tokenizer.ggml.suppress_tokens", ids),
    }
    for name in methods.keys() - vars(package.GGUFWriter):
        setattr(package.GGUFWriter, name, methods[name])


def allow_any_pre_tokenizer(text_model: Any) -> None:
    """Keeps the converter from failing on a pre-tokenizer that it doesn't recognize.

    The converter recognizes one by a hash of the tokens that it gives for a test text. For an unknown one, hf-mixq
    later finds llama.cpp's name by comparing how they split text.
    """
    by_hash = text_model.get_vocab_base_pre

    def named(self: Any, tokenizer: Any) -> Any:
        try:
            return by_hash(self, tokenizer)
        except NotImplementedError:
            return "default"

    text_model.get_vocab_base_pre = named


def _restore_tower_names(converter: Any) -> None:
    """Transformers 5 saves a SigLIP or CLIP tower without the `vision_model` in its tensors' names."""
    original = converter.filter_tensors

    def renamed(_: Any, item: tuple[str, Any]) -> Any:
        return original((re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", item[0]), item[1]))

    converter.filter_tensors = classmethod(renamed)


def has_mtp(folder: Path, depth: object) -> bool:
    """Tells whether the weight files hold a block for multi-token prediction (MTP).

    The config can't tell: a fine-tune's often names an MTP block whose tensors were never saved.
    """
    import gguf

    names = (name for file in folder.glob("*.safetensors") for name in gguf.utility.SafetensorsLocal(file).tensors)
    return any(re.search(rf"(^|\.)mtp\.|(?<!visual)(^|model\.)layers\.{depth}\.", name) for name in names)


def main(model_folder: str, output: str, name: str, outtype: str, *flags: str) -> None:
    """Takes strings, so that it can run as a script too. `flags` are those of llama.cpp's own script."""
    import gguf

    folder = Path(model_folder)
    is_projector = "--mmproj" in flags
    _fill_gaps(gguf)
    auto_round = find_spec("auto_round")  # importing it would take seconds
    assert auto_round and auto_round.origin
    sys.path.append(str(Path(auto_round.origin).parent / "export/export_to_gguf"))
    conversion = importlib.import_module("conversion")
    allow_any_pre_tokenizer(conversion.TextModel)

    settings = conversion.ModelBase.load_hparams(folder, False)
    settings = json.loads((folder / "config.json").read_bytes()) | settings  # Transformers 5 drops some older keys
    part = conversion.ModelType.MMPROJ if is_projector else conversion.ModelType.TEXT
    converter = conversion.get_model_class(conversion.get_model_architecture(settings, part), mmproj=is_projector)
    if isinstance(converter.model_arch, str):
        sys.exit(f"{converter.model_arch} is newer than the gguf package")
    if is_projector and re.match("siglip_|clip_", (settings.get("vision_config") or {}).get("model_type") or ""):
        _restore_tower_names(converter)
    text = settings.get("text_config") or settings
    if text.get("model_type") in ("granitemoehybrid", "nemotron_h"):  # Transformers 5 has renamed their kinds of block
        older = {"full_attention": "attention", "linear_attention": "mamba"}
        for key in text.keys() & {"layer_types", "layers_block_type"}:
            text[key] = text[key] and [older.get(kind, kind) for kind in text[key]]
    if not has_mtp(folder, text.get("num_hidden_layers")):
        converter.no_mtp = True
        if "num_nextn_predict_layers" in text:
            text["num_nextn_predict_layers"] = 0
    kind = gguf.LlamaFileType["ALL_F32" if outtype == "f32" else f"MOSTLY_{outtype.upper()}"]
    has_dense = "--sentence-transformers-dense-modules" in flags
    converter(
        folder, kind, Path(output), hparams=settings, model_name=name, sentence_transformers_dense_modules=has_dense
    ).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
