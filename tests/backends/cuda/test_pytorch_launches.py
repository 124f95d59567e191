"""`pytorch.kernels._call_on_gpu`, with CPU tensors and a mock of CuPy."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from bpgpu.backends.cuda import driver
from tests.backends.cuda.test_driver import mock_cupy


@pytest.fixture
def call_on_gpu(torch, monkeypatch):
    from bpgpu.pytorch import kernels

    mock_cupy(monkeypatch)
    gpu = driver.Gpu()
    gpu.get_stream, gpu.use_stream = lambda handle: None, nullcontext
    return lambda call, *tensors: kernels._call_on_gpu(call, SimpleNamespace(gpu=gpu), tensors)


def test_sliced_results_allow_in_place_operations(torch, call_on_gpu):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs):
            return call_on_gpu(lambda _, x: [(2 * x[None])[0]], inputs)[0]

        @staticmethod
        def backward(ctx, cotangent):
            return 2 * cotangent

    inputs = torch.ones(4, requires_grad=True)
    Double.apply(inputs).mul_(3).sum().backward()
    assert inputs.grad.tolist() == [6] * 4


def test_out_of_memory_error_keeps_its_type(torch, call_on_gpu):
    def fail_allocation(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(torch.cuda.OutOfMemoryError):
        call_on_gpu(fail_allocation, torch.ones(4))
