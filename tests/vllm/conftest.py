import os
from pathlib import Path

import pytest

from tests.vllm.ranks import serving


def installed(config, variable, default):
    path = Path(os.environ.get(variable, config.rootpath / default))
    if not path.exists():
        pytest.fail(f"{path} is not there. Run `make test-vllm`, or set {variable}.", pytrace=False)
    return path


@pytest.fixture(scope="session")
def vllm_python(pytestconfig):
    return installed(pytestconfig, "VLLM_PYTHON", ".venv-vllm/bin/python")


@pytest.fixture(scope="session")
def load(pytestconfig, vllm_python, tmp_path_factory):
    """load(folder, ranks, capability=, mtp=): what each rank of the newest vLLM holds."""
    packages = installed(pytestconfig, "VLLM_NEWEST", ".venv-vllm-newest")
    with serving(vllm_python, packages, tmp_path_factory.mktemp("newest")) as function:
        yield function
