import pytest

from bpgpu.backends.cuda import driver, launch, self_test
from tests import emulator


@pytest.fixture
def gpu(monkeypatch, request):
    """Use a physical GPU if it supports the instructions in the test name, else the emulator."""
    emulator.use_cuda(monkeypatch)
    architecture, name = driver.Gpu().spec.sm_version, request.node.name
    if (architecture < 80 and "tensor" in name) or (architecture != 90 and "wgmma" in name):
        emulator.emulate_gpu(monkeypatch)


@pytest.fixture
def machine(monkeypatch):
    """The emulated machine. A test may set its device, scheduling order and source transform."""
    return emulator.emulate_gpu(monkeypatch)


@pytest.fixture
def fresh_machine(monkeypatch, machine):
    """The emulated machine, with empty caches of compiled and self-tested kernels."""
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(self_test, "_verified", set())
    return machine
