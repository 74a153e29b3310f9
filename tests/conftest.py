import functools
import gc
import os
import shutil

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from hf_mixq import MixedQuantConfig
from hf_mixq.api import rehearsal as rehearse
from hf_mixq.api import result
from hf_mixq.cli import main
from hf_mixq.formats import FORMATS
from hf_mixq.formats.gguf import programs
from hf_mixq.hf.data import public
from hf_mixq.hf.internals import original_conversions
from hf_mixq.stages.evaluation import data
from tests import loopback, tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def settled_heap():
    """auto-round and accelerate collect garbage at every load, and would visit every imported object each time."""
    gc.freeze()


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """source(family): the folder of a tiny float model, shared between tests, so not to be changed."""
    return functools.cache(lambda family: tiny.build(family, tmp_path_factory.mktemp("sources") / family))


@pytest.fixture(scope="session")
def quantize(source, tmp_path_factory):
    """quantize(family or folder, load={from_pretrained options}, **config options): a packed model."""
    cache = tmp_path_factory.mktemp("cache")

    def run(model, load=None, **options):
        is_family = isinstance(model, str)
        small = {"dataset": tiny.texts(), "num_samples": 8, "seq_len": 64, "evaluate": False, "cache_dir": cache}
        config = MixedQuantConfig(**small | options)
        loader = tiny.auto_class(model if is_family else model.name)
        return loader.from_pretrained(source(model) if is_family else model, quantization_config=config, **load or {})

    return run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """cli(*arguments): the exit status, stdout and stderr of `hf-mixq`, run in this process with its own cache."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session", autouse=True)
def rehearsal():
    """The real rehearsal, for `rehearsing`. Elsewhere it is left out: it takes longer than a tiny model's whole run."""
    real = rehearse.rehearse
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rehearse, "rehearse", lambda *_: rehearse.RehearsalResult())
        yield real


@pytest.fixture(scope="session", autouse=True)
def picture():
    """What draws a card's picture, for `rehearsing`. Elsewhere it is left out: it takes a sixth of a tiny run."""
    real = result.bits_picture
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(result, "bits_picture", lambda *_: b"\x89PNG")
        yield real


@pytest.fixture
def rehearsing(rehearsal, picture, monkeypatch):
    monkeypatch.setattr(result, "bits_picture", picture)
    FORMATS["auto-round"].loader()  # once, and not in each fork
    monkeypatch.setattr(rehearse, "rehearse", rehearsal)


@pytest.fixture(scope="session", autouse=True)
def short_text():
    """Evaluation is cut short, except with `whole_text`: with a token for each byte, it takes longer than all else."""
    real = data.packaged
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "packaged", lambda *given, **options: [ids[:48] for ids in real(*given, **options)])
        patch.setattr(data, "ANSWER_TOKENS", 0)
        yield real


@pytest.fixture
def whole_text(short_text, monkeypatch):
    monkeypatch.setattr(data, "packaged", short_text)
    monkeypatch.setattr(data, "ANSWER_TOKENS", 72)


@pytest.fixture(autouse=True)
def conversions():
    """A load through auto-round damages Transformers' table of conversions, which must not reach the next test."""
    with original_conversions():
        yield


@pytest.fixture(autouse=True)
def llama_cpp(request, monkeypatch):
    """Only the tests that are marked for it find it, so that the others do the same on every machine."""
    if not request.node.get_closest_marker("llama_cpp"):
        monkeypatch.setattr(programs, "_PROGRAMS", ("no such program",))


@pytest.fixture(scope="session", autouse=True)
def public_text():
    """No test reaches for the Hub's data sets. This is the real check, for a test that points it at its own server."""
    real = public.is_reachable
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(public, "is_reachable", lambda: False)
        yield real


@pytest.fixture
def hub(tmp_path):
    with loopback.running(tmp_path / "hf-home") as server:
        yield server


@pytest.fixture
def own_source(source, tmp_path):
    """own_source(family): a copy of `source(family)` that the test may change."""
    return lambda family: shutil.copytree(source(family), tmp_path / family)
