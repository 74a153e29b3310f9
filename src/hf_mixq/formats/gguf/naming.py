"""Files' names. The Hub, Ollama and LM Studio label a file by the type in its name and by `general.file_type`."""

import re
from collections.abc import Mapping

from hf_mixq.formats.gguf.files import whole_name
from hf_mixq.formats.gguf.presets import Shapes
from hf_mixq.quant import Layer, Scheme
from hf_mixq.quant.types.codebook import GGML_TYPES
from hf_mixq.spec.names import GGUF_PRESETS

PROJECTOR = "mmproj-"
_MOSTLY_Q2_0 = 41  # gguf 0.19 lacks it
_LABEL = re.compile(r"[\w.-]+-mixq-((?:\d+\.\d\dbpw-)?I?Q\d\w+|\d+\.\d\dbpw)\.gguf")


def label_of(name: str) -> str | None:
    """Returns the label, such as "Q4_K_M", in a file's name. Returns None if hf-mixq never gives such a name."""
    match = _LABEL.fullmatch(whole_name(name))
    return match[1] if match else None


def _stem(model: str) -> str:
    name = re.sub(r"([.-](b?f|fp)(16|32))?(-\d{5}-of-\d{5})?\.gguf$", "", model.rpartition("/")[2], flags=re.IGNORECASE)
    return re.sub(r"[^A-Za-z0-9._]+", "-", name).strip("-.")[:100] or "model"  # safe in a shell


def file_name(model: str, schemes: Mapping[Layer, Scheme], preset: str | None) -> str:
    """Labels the file by its preset, or else by its bits per weight and, if all blocks have one type, that type."""
    packed = {layer: scheme for layer, scheme in schemes.items() if not scheme.is_float}
    nbytes = sum(
        scheme.packed_bytes(layer.rows + layer.dead_rows, layer.columns + layer.dead_columns)
        for layer, scheme in packed.items()
    )
    types = {str(scheme) for layer, scheme in packed.items() if layer.block is not None}
    only = f"-{min(types)}" if len(types) == 1 and types <= GGML_TYPES.keys() else ""
    label = f"{8 * nbytes / sum(layer.weights for layer in packed):.2f}bpw{only}"
    return f"{_stem(model)}-mixq-{preset or label}.gguf"


def projector_name(model: str, kind: str) -> str:
    return f"{PROJECTOR}{_stem(model)}-{kind}.gguf"


def file_type(name: str, shapes: Shapes, nbytes: int) -> int:
    """Returns `general.file_type`: that of the type in the name, or else of the preset that is nearest in size."""
    import gguf

    mixes = gguf.LlamaFileType.__members__
    word = str(label_of(name)).rpartition("-")[2]
    if word == "Q2_0":
        return _MOSTLY_Q2_0
    if word.endswith("bpw"):
        # Where several presets have the same size, as in a narrow model, the widest describes the file best.
        word = min(reversed(GGUF_PRESETS), key=lambda preset: abs(shapes.file_bytes(preset) - nbytes))
    return int(mixes.get(f"MOSTLY_{word}") or mixes[f"MOSTLY_{word}_M"])
