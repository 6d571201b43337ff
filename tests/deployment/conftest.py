import pytest

import bringup
from tests.deployment.common import QEMU, need
from tests.support.command import ROOT


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    """The runtimes are kept in `.cache/` between runs, and out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(ROOT / ".cache" / "deploy"))


@pytest.fixture
def qemu():
    need("qemu-aarch64", "aarch64-linux-gnu-g++")
    bringup.prepare_device(QEMU)
    return QEMU
