"""A command line for the copy of llama.cpp's converter that auto-round bundles.

That copy is newer than the gguf package, so this module patches in what the package lacks. The patches are never
undone, so `main` needs a process of its own.
"""

import argparse
import gc
import importlib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf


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
    for name in ("MODEL_ARCH", "MODEL_TENSOR"):
        setattr(package, name, _WithPlaceholders(getattr(package, name)))
    methods = {
        "add_hidden_act": lambda self, name: self.add_string(f"{self.arch}.hidden_activation", name),
        "add_suppress_tokens": lambda self, ids: self.add_array("tokenizer.ggml.suppress_tokens", ids),
    }
    for name in methods.keys() - vars(package.GGUFWriter):
        setattr(package.GGUFWriter, name, methods[name])


def _allow_any_pre_tokenizer(text_model: Any) -> None:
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


def _has_mtp(folder: Path, depth: object) -> bool:
    """Tells whether the weight files hold a block for multi-token prediction (MTP).

    The config can't tell: a fine-tune's often names an MTP block whose tensors were never saved.
    """
    names = (name for file in folder.glob("*.safetensors") for name in gguf.utility.SafetensorsLocal(file).tensors)
    return any(re.search(rf"(^|\.)mtp\.|(?<!visual)(^|model\.)layers\.{depth}\.", name) for name in names)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser()
    for name in ("home", "folder", "--outfile"):
        parser.add_argument(name, type=Path)
    for name in ("--outtype", "--model-name"):
        parser.add_argument(name)
    for name in ("--mmproj", "--sentence-transformers-dense-modules"):
        parser.add_argument(name, action="store_true")
    args = parser.parse_args(arguments)
    _fill_gaps(gguf)
    sys.path.append(str(args.home))
    conversion = importlib.import_module("conversion")
    _allow_any_pre_tokenizer(conversion.TextModel)

    settings = conversion.ModelBase.load_hparams(args.folder, False)
    settings = json.loads((args.folder / "config.json").read_bytes()) | settings  # Transformers 5 drops some older keys
    part = conversion.ModelType.MMPROJ if args.mmproj else conversion.ModelType.TEXT
    converter = conversion.get_model_class(conversion.get_model_architecture(settings, part), mmproj=args.mmproj)
    if isinstance(converter.model_arch, str):
        sys.exit(f"{converter.model_arch} is newer than the gguf package")
    if args.mmproj and re.match("siglip_|clip_", (settings.get("vision_config") or {}).get("model_type") or ""):
        _restore_tower_names(converter)
    text = settings.get("text_config") or settings
    if text.get("model_type") in ("granitemoehybrid", "nemotron_h"):  # Transformers 5 has renamed their kinds of block
        older = {"full_attention": "attention", "linear_attention": "mamba"}
        for key in text.keys() & {"layer_types", "layers_block_type"}:
            text[key] = text[key] and [older.get(kind, kind) for kind in text[key]]
    if not _has_mtp(args.folder, text.get("num_hidden_layers")):
        converter.no_mtp = True
        text |= dict.fromkeys(text.keys() & {"num_nextn_predict_layers"}, 0)
    kind = gguf.LlamaFileType["ALL_F32" if args.outtype == "f32" else f"MOSTLY_{args.outtype.upper()}"]
    options = {"sentence_transformers_dense_modules": args.sentence_transformers_dense_modules}
    gc.enable()
    converter(args.folder, kind, args.outfile, hparams=settings, model_name=args.model_name, **options).write()


if __name__ == "__main__":
    gc.disable()  # the imports make millions of long-lived objects, which the collector would scan in vain
    main(sys.argv[1:])
