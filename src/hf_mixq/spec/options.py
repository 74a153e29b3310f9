"""Every option of `MixedQuantConfig`, declared once. Flags, help, checks and the card's command follow from this."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import KW_ONLY, Field, dataclass, field, fields, replace
from typing import Annotated, Any, Literal

import pydantic

from hf_mixq.spec.errors import MixqError
from hf_mixq.spec.names import FORMAT_NAMES, GGUF_PRESETS, KV_CACHES, ROUNDINGS, RUNTIMES, one_of, parse_preset
from hf_mixq.spec.settings import EFFORTS
from hf_mixq.spec.sizes import parse_size

StrPath = str | os.PathLike[str]
Kind = Literal["number", "size", "count", "switch", "text", "list", "patterns", "pins", "floors", "path", "source"]
DTYPES = ("float32", "bfloat16", "float16")
BUDGET = "other budgets (give at most one, or --vram with --ram)"
CANDIDATES = "candidates"
CALIBRATION = "calibration"
HELD_OUT = "held-out text"
LOADING = "loading"
RUN = "this run"


@dataclass(frozen=True)
class Option:
    section: str
    kind: Kind  # a "source" is a path or a name; in Python it may also be a dataset or tokenizer object
    help: str
    default: Any
    flag: str
    metavar: str | None = None
    least: int = 1  # the least value allowed, for an option of the kind "count"
    most: int | None = None
    choices: Collection[str] = ()


def _option(section: str, kind: Kind, help: str, default: Any = None, **details: Any) -> Any:
    return field(default=default, metadata=dict(section=section, kind=kind, help=help, **details))


@dataclass(eq=False, repr=False)
class Options:
    """Holds the options as given. None stands for a default that depends on other options; `resolve` works it out."""

    target_bpw: float | None = _option(
        BUDGET, "number", "most stored bits per weight, over the quantized layers (default: 4.5)", flag="--bpw"
    )
    _: KW_ONLY
    target_size: int | str | None = _option(BUDGET, "size", "most bytes of the weight files, as in 4GB", flag="--size")
    target_vram: int | str | None = _option(
        BUDGET, "size", "the best file that serves --context in this much memory, as in 24GB", flag="--vram"
    )
    target_ram: int | str | None = _option(
        BUDGET, "size", "for llama.cpp: the RAM that it may use beside --vram, or alone without a GPU", flag="--ram"
    )
    preset: str | None = _option(
        BUDGET, "text", "a budget by its usual name, such as Q4_K_M or NVFP4; it chooses the format too"
    )
    max_kl: float | None = _option(BUDGET, "number", "the smallest checkpoint whose measured KL stays under this")
    plan: StrPath | None = _option(BUDGET, "path", "apply a saved or imported bit map", metavar="FILE[:LABEL]")
    context: int | None = _option(
        CANDIDATES, "count", "tokens to serve, for --vram, --ram and the card (default: 8192)", metavar="TOKENS"
    )
    effort: str = _option(
        CANDIDATES, "text", "fast, default or best: more time for a lower KL", "default", choices=EFFORTS
    )
    runtime: str | None = _option(
        CANDIDATES, "text", f"where it must load: {', '.join(RUNTIMES)} (default: vllm)", choices=RUNTIMES
    )
    format: str | None = _option(
        CANDIDATES, "text", "auto-round (default), gptq, compressed-tensors, gguf or mlx", choices=FORMAT_NAMES
    )
    base_gguf: StrPath | None = _option(
        CANDIDATES, "path", "for llama.cpp: the model as a float GGUF, or a llama.cpp checkout", metavar="PATH"
    )
    projector: bool = _option(
        CANDIDATES,
        "switch",
        "for llama.cpp: the language model alone, without images or sound",
        True,
        flag="--no-projector",
    )
    weigh_speed: bool = _option(
        CANDIDATES, "switch", "for llama.cpp: the lowest KL, however slow on a CPU", True, flag="--no-weigh-speed"
    )
    tensor_parallel: int | None = _option(
        CANDIDATES, "count", "keep to groups that survive an N-way split (default: each of 2, 4 and 8)", metavar="N"
    )
    bits: Iterable[int | str] | int | str | None = _option(
        CANDIDATES, "list", "widths to choose from, as in 3,4,8 or Q4_K,Q6_K or nvfp4,fp8"
    )
    kv_cache: str | None = _option(
        CANDIDATES, "text", "fp8, with calibrated scales for vLLM; or q8_0, for llama.cpp", choices=KV_CACHES
    )
    group_sizes: Iterable[int] | int | None = _option(CANDIDATES, "list", "group sizes to choose from: 32,64,128")
    overrides: Mapping[str, Any] | None = _option(
        CANDIDATES, "pins", "pin layers; repeatable", flag="--override", metavar="PATTERN=BITS[:GROUP]"
    )
    modules_to_not_convert: Iterable[str] | str | None = _option(
        CANDIDATES, "patterns", "keep layers float; repeatable", flag="--skip", metavar="PATTERN"
    )
    floors: Mapping[str, int] | str | None = _option(CANDIDATES, "floors", "least bits: dynquant, or attention=4,mlp=3")
    dataset: Any = _option(
        CALIBRATION, "source", "file, folder, Hub id (owner/name[:config[:split]]) or preset; by default self-generated"
    )
    text_column: str | None = _option(CALIBRATION, "text", "the column that holds the text")
    num_samples: int | None = _option(
        CALIBRATION, "count", "samples of text (default: 128, and more while rounding would overfit)"
    )
    written_samples: int | None = _option(
        CALIBRATION, "count", "self-generated ones to add (default: what the dataset lacks)", least=0
    )
    max_samples: int | None = _option(CALIBRATION, "count", "the most samples, for wide layers and rare experts")
    gradient_samples: int | None = _option(CALIBRATION, "count", "samples for gradients; fewer are faster, less exact")
    seq_len: int = _option(CALIBRATION, "count", "tokens per sample", 512, least=2)
    batch_size: int | None = _option(CALIBRATION, "count", "samples at a time (default: planned from free memory)")
    seed: int = _option(CALIBRATION, "count", "of all randomness", 0, least=0, most=2**32 - 1)  # NumPy's largest seed
    evaluate: bool = _option(RUN, "switch", "don't measure quality", True, flag="--no-eval")
    eval_dataset: Any = _option(HELD_OUT, "source", "as for calibration; by default the package's own text")
    eval_text_column: str | None = _option(HELD_OUT, "text", "the column that holds the text")
    eval_samples: int | None = _option(
        HELD_OUT, "count", "samples of it (default 8, or 32 with --max-kl; of the package's own, 35, or all 69)"
    )
    tokenizer: Any = _option(LOADING, "source", "a tokenizer other than the model's own")
    trust_remote_code: bool = _option(LOADING, "switch", "run the model's own code", False)
    sensitivity: StrPath = _option(CANDIDATES, "path", "fisher, kl, or a file of training statistics", "fisher")
    rounding: str | None = _option(
        CANDIDATES, "text", "gptq (default), imatrix (for --effort fast), rtn or autoround", choices=ROUNDINGS
    )
    scale_channels: bool = _option(
        CANDIDATES,
        "switch",
        "with --effort best or rounded activations: keep each channel's size, for the float model's adapters",
        True,
        flag="--no-scale-channels",
    )
    imatrix: StrPath | None = _option(RUN, "path", "another tool's imatrix, for --rounding imatrix", metavar="FILE")
    cache_dir: StrPath | None = _option(CALIBRATION, "path", "for statistics and resuming (default $HF_HOME/hf-mixq)")

    def from_file(self, path: StrPath) -> "Options":
        """Returns the options for a model that is read from the float GGUF at `path`.

        If the run also writes a GGUF, that file becomes the default for `base_gguf`.
        """
        is_gguf = self.format == "gguf" or self.runtime == "llama.cpp" or checked("preset", self.preset) in GGUF_PRESETS
        is_gguf = is_gguf or bool(self.target_ram)
        return replace(self, base_gguf=self.base_gguf or path) if is_gguf else self


def _declared(entry: Field[Any]) -> Option:
    details: dict[str, Any] = {"flag": f"--{entry.name.replace('_', '-')}", **entry.metadata}
    return Option(default=entry.default, **details)


OPTIONS = {entry.name: _declared(entry) for entry in fields(Options)}


BUDGETS = tuple(name for name, option in OPTIONS.items() if option.section == BUDGET)


def as_list(value: Any) -> list[Any]:
    """Returns the values of an option that takes one or several."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def checked(name: str, value: Any) -> Any:
    """Checks an option's value, and returns it in its plain form."""
    option = OPTIONS[name]
    if value is None and (option.default is None or option.kind == "path"):
        return option.default
    if name == "preset" and isinstance(value, str):
        return parse_preset(value)
    if name in ("effort", "kv_cache") and isinstance(value, str):
        value = value.strip().lower()
    if option.choices:
        return one_of(name, value, option.choices)
    if option.kind == "size":
        return parse_size(value, name)
    if option.kind in ("list", "patterns"):
        return as_list(value)
    if option.kind in ("path", "source") and isinstance(value, str | os.PathLike):
        if value == "":  # an unset shell variable gives an empty string
            raise MixqError(f"{name} is empty. Give a path, or leave it out.")
        # A dataset stays as given, since Path("c4") means a local path, while the string "c4" may mean the preset.
        return value if "dataset" in name else os.path.expanduser(value)
    types: dict[str, Any] = {
        "number": Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)],
        "count": Annotated[int, pydantic.Field(ge=option.least, le=option.most)],
        "switch": bool,
        "text": str,
        "path": str,
    }
    try:
        return pydantic.TypeAdapter(types.get(option.kind, Any)).validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        raise MixqError(f"{name}={value!r:.60} is wrong. {error.errors()[0]['msg']}.") from None
