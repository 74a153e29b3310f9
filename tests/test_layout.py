"""What import-linter can't see of the layout."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hf_mixq.formats import FORMATS
from hf_mixq.quant.types import BY_WIDTH
from hf_mixq.spec import names
from hf_mixq.stages.rounding.rounders import ROUNDERS

SOURCE = Path(__file__).parents[1] / "src"
MARKS = {
    "gguf": r"gguf|llama[._-](cpp|cli|server|bench|quantize)|ollama",
    "mlx": r"mlx",
    "compressed_tensors": r"compressed.?tensors",
    "auto_round": r"auto[_-]round|AutoRound(Format|Config)|GptqFormat",
    "native": r"NativeFormat",
}
MAY_NAME_ALL = ("hf_mixq/spec/", "hf_mixq/cli/arguments.py", "hf_mixq/formats/__init__.py", "hf_mixq/hf/versions.py")
# auto-round is a library too, and version 1 of the native config has its word for a layout.
MAY_NAME_AUTO_ROUND = (
    "rounders/autoround.py",
    "sources/live.py",
    "gguf/converter.py",
    "gguf/bundled.py",
    "native/__init__.py",
)


def words_of(path):
    """Its names and strings, but not its docstrings and comments, which give reasons."""
    tree = ast.parse(path.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    fields = ("id", "attr", "name", "module", "arg", "value")
    values = (getattr(node, field, None) for node in ast.walk(tree) if node not in docstrings for field in fields)
    return {value for value in values if isinstance(value, str)}


@pytest.mark.parametrize("folder", MARKS)
def test_no_format_is_named_outside_its_folder_the_registry_and_the_options(folder):
    free = (f"formats/{folder}/", *MAY_NAME_ALL, *(MAY_NAME_AUTO_ROUND if folder == "auto_round" else ()))
    # The codebooks' grids are in the gguf package, and one of the cache's folders has the format's name.
    free += ("types/codebook.py", "utils/cache_index.py") * (folder == "gguf")
    paths = (path for path in SOURCE.rglob("*.py") if not any(part in path.as_posix() for part in free))
    found = [(path.name, word) for path in paths for word in words_of(path) if re.search(MARKS[folder], word, re.I)]
    # A message may point to the runtime of another format as the way out.
    assert [pair for pair in found if 'runtime="' not in pair[1]] == []


def test_the_options_list_what_the_library_has():
    assert {format for formats in names.RUNTIMES.values() for format in formats} == FORMATS.keys()
    assert all(FORMATS[format].runtime(name) for name, formats in names.RUNTIMES.items() for format in formats)
    assert {names.parse_width(width, "") for width in BY_WIDTH} == set(names._WIDTHS.values())
    assert tuple(ROUNDERS) == names.ROUNDINGS


def test_a_mistyped_value_is_refused_without_importing_torch():
    mistakes = (
        "--runtime=vlm --bits=9 --size=4gigs --effort=fats --rounding=rtm --floors=x=4 --override=a=4:48 --bpw=-1"
    )
    program = f"""
import sys, hf_mixq.cli
statuses = {{hf_mixq.cli.main(["quantize", "model", "-o", "out", word]) for word in {mistakes.split()}}}
print(statuses, "torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "{1} False\n"


@pytest.mark.parametrize("imports", ["hf_mixq, transformers", "transformers.modeling_utils, hf_mixq"])
def test_importing_the_package_lets_transformers_open_a_native_checkpoint(quantize, tmp_path, imports):
    quantize("llama", runtime="hf-mixq", rounding="rtn", bits=4).save_pretrained(tmp_path / "out")
    program = f"""
import {imports}
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path / "out")!r})
print(type(model.model.layers[0].mlp.up_proj).__name__)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "PackedLinear\n"


def test_opening_a_checkpoint_loads_no_library_that_only_other_jobs_need():
    unneeded = {"auto_round", "compressed_tensors", "datasets", "gguf", "lm_eval", "matplotlib", "numba"}
    program = f"import sys, hf_mixq.api.load, hf_mixq.cli.commands; print(sorted({unneeded} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
