"""A run writes its checkpoint from files, and leaves the model float for the next run."""

import pytest
import torch

from hf_mixq import MixedQuantConfig
from hf_mixq.api import family
from hf_mixq.api.pipeline import Request, run
from hf_mixq.api.source import open_float
from hf_mixq.spec import resolve
from hf_mixq.stages.rounding.results import ResumeState
from tests import tiny

CASES = [
    *(
        (family, {"runtime": "hf-mixq", "rounding": "rtn", "bits": 4, "target_bpw": 6})
        for family in (*tiny.CONFIGS, *tiny.NATIVE_ONLY)
    ),
    ("llama_tied", {"format": "compressed-tensors", "target_size": "75kB"}),
    ("llama", {"preset": "NVFP4", "kv_cache": "fp8"}),
    ("llama", {"effort": "best", "target_bpw": 3.5, "written_samples": 0}),
    ("mixtral", {"format": "gptq", "modules_to_not_convert": ["layers.0.*.experts"]}),
]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "hf-mixq-files.json"}


@pytest.mark.parametrize(("family", "options"), CASES)
def test_saving_a_run_gives_the_bytes_that_saving_its_packed_model_does(source, tmp_path, family, options):
    small = {
        "dataset": tiny.texts(),
        "num_samples": 2,
        "seq_len": 32,
        "evaluate": False,
        "cache_dir": tmp_path / "cache",
    }
    settings = resolve(MixedQuantConfig(**small | options))
    model, weights = open_float(str(source(family)), settings)
    config = model.config.to_dict()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with ResumeState() as resume:
        result = run(model, weights, Request(settings, resume))
        assert model.config.to_dict() == config
        assert all(torch.equal(tensor, before[key]) for key, tensor in model.state_dict().items())
        result.install()
    result.save(tmp_path / "from files", overwrite=False)
    model.save_pretrained(tmp_path / "from modules")
    assert files_in(tmp_path / "from files") == files_in(tmp_path / "from modules")


def test_a_family_loads_its_model_once(cli, source, tmp_path, monkeypatch):
    loads = []
    monkeypatch.setattr(family, "open_float", lambda *args, **options: loads.append(1) or open_float(*args, **options))
    words = ["--bpw", "4.5,6", "--effort", "fast", "--num-samples", 2, "--seq-len", 32, "--no-eval"]
    assert cli("quantize", source("llama"), *words, "-o", tmp_path / "out")[0] == 0
    assert len(loads) == 1
