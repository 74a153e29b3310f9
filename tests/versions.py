"""Marks for tests of what only the newer of the supported versions have."""

import pytest

from hf_mixq.hf.versions import is_before


def needs(package, release):
    return pytest.mark.skipif(is_before(package, release), reason=f"needs {package} {release}")


def skip_before(package, release, applies=True):
    if applies and is_before(package, release):
        pytest.skip(f"needs {package} {release}")
