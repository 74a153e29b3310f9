import json
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace

import pytest
import torch

from hf_mixq import MixqError
from hf_mixq.cli import commands
from hf_mixq.cli.arguments import EXAMPLES, build_parser
from hf_mixq.utils.distributed import ProcessGroup
from tests import loopback, tiny

SMALL = "--dataset text.txt --num-samples 2 --seq-len 32"
REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path("code-ran").touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(scope="module")
def workshop(source, quantize, tmp_path_factory):
    """A folder with a model, a checkpoint, text, and models that are broken in one way each."""
    root = tmp_path_factory.mktemp("workshop")

    def variant(name, **changes):
        folder = shutil.copytree(source("llama"), root / name)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
        return folder

    variant("model")
    variant("unknown", model_type="lama")
    variant("mistyped", hidden_size="wide")
    variant("reshaped", intermediate_size=256)
    variant("vision", model_type="vit")
    (variant("garbled") / "config.json").write_text('{\n"a" 1}')
    (variant("cut") / "model.safetensors").write_bytes((root / "model" / "model.safetensors").read_bytes()[:9999])
    (variant("mute") / "tokenizer.json").write_text("{}")
    weights = variant("weightless") / "model.safetensors"
    weights.unlink()
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (variant("remote", model_type="own", auto_map=classes) / "own.py").write_text(REMOTE_CODE)
    quantize("llama", rounding="rtn", bits=4, group_sizes=64).save_pretrained(root / "packed")
    (root / "text.txt").write_text("\n\n".join(tiny.texts()), "utf-8")
    return root


@pytest.fixture
def run(cli, workshop, tmp_path, monkeypatch):
    monkeypatch.chdir(workshop)
    with loopback.running(tmp_path / "hf-home"):
        yield lambda line: cli(*shlex.split(line.replace("OUT", shlex.quote(str(tmp_path / "out")))))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("quantise model", "invalid choice"),
        ("quantize model", "required: -o"),
        ("quantize model -o ''", "it is empty"),
        ("quantize model -o OUT --bwp 4", "unrecognized arguments: --bwp"),
        ("quantize model -o OUT --bpw 4;5", "not a list of numbers"),
        ("quantize model -o OUT --bpw 1", "below the smallest possible"),
        ("quantize model -o OUT --bpw 4 --size 1GB", "both set"),
        ("quantize model -o OUT --size 1kB", "below the smallest possible"),
        ("quantize model -o OUT --override down_proj", "NAME=VALUE"),
        ("quantize model -o OUT --override dwn_proj=8", "down_proj"),
        ("quantize model -o OUT --tensor-parallel 3", "can't be split 3 ways"),
        ("quantize model -o OUT --max-memory gpu=1GB", "neither cpu nor"),
        ("quantize model -o OUT --dataset missing.txt", "is not a file"),
        ("quantize model -o OUT --plan missing.json", "missing.json is not there"),
        ("quantize model -o OUT --sensitivity text.txt", "not valid JSON"),
        ("quantize model -o OUT --rounding imatrix --imatrix text.txt", "text.txt"),
        ("quantize model -o OUT --tokenizer ./missing", "Could not load the tokenizer"),
        ("quantize model -o OUT --cache-dir text.txt", "Could not write"),
        ("quantize model -o text.txt", "is a file"),
        ("quantize model -o text.txt/out", "Could not write"),
        ("quantize model -o model --overwrite", "never overwritten"),
        ("quantize model -o packed", "already holds a model"),
        ("quantize ./missing -o OUT", "is not there"),
        ("quantize acme/missing -o OUT", "not a valid model identifier"),
        ("quantize 'no such name' -o OUT", "no such name"),
        ("quantize text.txt -o OUT", "no config.json"),
        ("quantize garbled -o OUT", "line 2: not valid JSON"),
        ("quantize unknown -o OUT", "lama"),
        ("quantize mistyped -o OUT", "hidden_size"),
        ("quantize reshaped -o OUT", "don't have the shapes"),
        ("quantize vision -o OUT", "no causal language model"),
        ("quantize cut -o OUT", "cut"),
        ("quantize mute -o OUT", "tokenizer"),
        ("quantize weightless -o OUT", "no weights as safetensors or pytorch_model.bin"),
        ("quantize packed -o OUT", "already quantized"),
        ("plan packed --dry-run", "already quantized"),
        ("plan model --bpw 4,x", "not a list of numbers"),
        ("plan model -o text.txt", "exists"),
        ("imatrix model -o model", "is a folder"),
        ("eval ./missing --base model", "is not there"),
        ("eval packed --base acme/missing", "acme/missing"),
        ("check model", "quantiz"),
        ("check packed --runtime vlm", "Did you mean 'vllm'"),
        ("check packed --tensor-parallel 0", "parallel"),
        ("export missing -o OUT", "no config.json"),
        ("inspect missing", "is not there"),
        ("push missing me/tiny", "no config.json"),
        ("push packed 'my model'", "not a repository name"),
    ],
)
def test_a_mistake_is_one_clear_line(run, tmp_path, line, cause):
    status, output, errors = run(line)
    assert (status in (1, 2), output, errors.count("hf-mixq: error: ")) == (True, "", 1)
    assert errors.splitlines()[-1].startswith("hf-mixq: error: ") and cause in errors.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_from_pretrained_refuses_a_quantized_source(quantize, workshop):
    with pytest.raises((MixqError, ValueError), match="quantized"):
        quantize(workshop / "packed")


@pytest.mark.parametrize(
    ("line", "key", "expected"),
    [
        (f"quantize model -o OUT {SMALL} --bits 4 --group-sizes 64 --rounding rtn --no-eval", "bpw", 4.3125),
        (f"plan model --bpw 4,5 --rounding rtn {SMALL}", "schema", "hf_mixq_allocation_v1"),
        ("plan model --dry-run", "quantized_weights", 73_728),
        (f"imatrix model -o OUT {SMALL}", "most_tokens", 64),
        (f"eval packed --base model {SMALL}", "tokens_compared", 64),
        ("check packed", "loads", True),
        ("export packed -o OUT", "widened_layers", 0),
        ("inspect packed", "kind", "hf-mixq bit map"),
    ],
)
def test_stdout_is_pure_json(run, line, key, expected):
    status, output, _ = run(f"{line} --json")
    assert (status, json.loads(output, parse_constant=pytest.fail)[key]) == (0, expected)


def test_a_number_that_json_lacks_is_null(cli, tmp_path):
    (tmp_path / "report.json").write_text('{"summary": {"ratio": [NaN, Infinity]}, "tensors": []}')
    assert json.loads(cli("inspect", tmp_path / "report.json", "--json")[1])["ratio"] == [None, None]


def test_remote_code_runs_only_when_trusted(run, workshop, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    quantize = f"quantize remote -o OUT {SMALL} --rounding rtn --no-eval"
    for line in (quantize, "plan remote --dry-run", "eval packed --base remote"):
        status, _, errors = run(line)
        assert (status, "pass --trust-remote-code" in errors, (workshop / "code-ran").exists()) == (1, True, False)
    status, _, errors = run(f"{quantize} --trust-remote-code")
    assert (status, (workshop / "code-ran").exists()) == (0, True), errors
    assert (tmp_path / "out" / "own.py").read_text() == REMOTE_CODE


def test_help_and_a_mistyped_option_import_nothing_heavy():
    script = """
import contextlib, sys
from hf_mixq.cli import main
for arguments in (["--help"], ["quantize", "--help"], ["--version"], ["quantize", "--bwp"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
print(sorted({"torch", "transformers", "numpy", "hf_mixq.api"} & sys.modules.keys()))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--bpw" in output and output.endswith("\n[]\n")


@pytest.mark.parametrize(("given", "own"), [({"0": "2GB"}, 2e9), ({"0": "2GB", "1": "3GB"}, 3e9)])
def test_each_process_keeps_to_its_own_gpu_under_max_memory(monkeypatch, tmp_path, given, own):
    monkeypatch.setattr(commands, "process_group", lambda: ProcessGroup(1, 2))
    for name, value in {"is_available": True, "device_count": 2, "current_device": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    fixed = {"trust_remote_code": False, "dtype": "auto", "device_map": "auto", "offload_folder": tmp_path}
    with commands._load_options(Namespace(max_memory=given | {"cpu": "1GB"}, **fixed)) as options:
        assert options["max_memory"] == {1: own, "cpu": 1e9}


@pytest.mark.parametrize("error", [ValueError("shapes differ"), OSError("bad descriptor")])
def test_a_fault_of_ours_is_not_put_down_to_the_user(cli, monkeypatch, error):
    def fail(_):
        raise error

    monkeypatch.setitem(commands.COMMANDS, "inspect", fail)
    status, _, err = cli("inspect", "file")
    assert status == 70 and "Traceback" in err and "not in your input" in err


@pytest.mark.parametrize("command", EXAMPLES)
def test_each_help_has_examples_that_parse(cli, command):
    printed = cli(*command.split(), "--help")[1]
    for line in EXAMPLES[command]:
        assert f"hf-mixq {line}" in printed and build_parser().parse_args(line.split()).command.startswith(command)
    assert command in ("", "inspect", "cache") or printed.index("common options") < printed.index("advanced")
