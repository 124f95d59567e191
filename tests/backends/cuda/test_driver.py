"""The logic of `driver` and `hopper`, tested against a mock of the CuPy API."""

import ctypes
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from scipy.linalg.lapack import dpotrf, dpotrs

from bpgpu.backends.cuda import driver, open_backend
from bpgpu.backends.cuda.hopper import compile_for_sm_90a
from bpgpu.backends.protocol import Resources
from bpgpu.errors import BackendError


def raise_driver_error(*_):
    raise RuntimeError("cudaErrorInsufficientDriver")


class OutOfMemoryError(MemoryError):
    pass


class CompileException(Exception):
    pass


def mock_cupy(monkeypatch, count=lambda: 1, version=lambda: (13, 0)):
    """Install a mock CuPy. As in CUDA, GPU 0 is current and has no context until `setDevice`."""
    state = SimpleNamespace(current=0, contexts=set())

    def set_device(index):
        state.current = index
        state.contexts.add(index)

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(
            getDeviceCount=count, getDevice=lambda: state.current, setDevice=set_device
        ),
        driver=SimpleNamespace(ctxGetCurrent=lambda: int(state.current in state.contexts)),
        nvrtc=SimpleNamespace(getVersion=version),
        device=SimpleNamespace(get_cusolver_handle=lambda: 7),
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        compiler=SimpleNamespace(CompileException=CompileException),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(driver, "_query_device", lambda index: None)
    return state


def test_make_current_creates_no_context_on_unused_device(monkeypatch):
    state = mock_cupy(monkeypatch, count=lambda: 2)
    for _ in range(2):
        with driver.Gpu(1).make_current(), driver.Gpu(1).make_current():
            assert state.current == 1
    assert state.contexts == {1}


def test_make_current_restores_previous_device_with_context(monkeypatch):
    state = mock_cupy(monkeypatch, count=lambda: 2)
    state.contexts.add(0)
    with pytest.raises(KeyError), driver.Gpu(1).make_current():
        raise KeyError(state.current)
    assert (state.current, state.contexts) == (0, {0, 1})


def test_default_stream_handle_is_wrapped_for_each_device(monkeypatch, request):
    state = mock_cupy(monkeypatch, count=lambda: 2)
    request.addfinalizer(driver._wrap_stream.cache_clear)
    driver._wrap_stream.cache_clear()
    sys.modules["cupy"].cuda.Stream = SimpleNamespace(
        from_external=lambda _: SimpleNamespace(device_id=state.current)
    )
    for gpu in driver.Gpu(0), driver.Gpu(1):
        with gpu.make_current():
            assert gpu.get_stream(0).device_id == gpu.index


@pytest.mark.parametrize(
    "error",
    [RuntimeError("cudaErrorDevicesUnavailable"), OutOfMemoryError("8 GB"), CompileException("h")],
)
def test_cupy_errors_are_wrapped_in_backend_error(monkeypatch, error):
    mock_cupy(monkeypatch)
    with pytest.raises(BackendError, match=f"GPU 0 is unavailable: {error}"):  # noqa: SIM117
        with driver.Gpu().make_current():
            raise error


def test_missing_cupy_raises_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendError, match=r'pip install "\.\[cuda13\]"'):
        open_backend("float32", Resources())


@pytest.mark.parametrize(
    ("faults", "device", "message"),
    [
        ({"count": raise_driver_error}, None, "InsufficientDriver.*nvidia-smi"),
        ({"version": raise_driver_error}, None, "NVRTC.*pip install"),
        ({}, 1, "Invalid GPU index 1"),
    ],
)
def test_missing_driver_compiler_or_device_raises(monkeypatch, faults, device, message):
    mock_cupy(monkeypatch, **faults)
    with pytest.raises(BackendError, match=message):
        open_backend("float32", Resources(device=device))


def test_cholesky_passes_c_order_matrices_as_transposes(monkeypatch):
    """The mocks implement cusolverDnDpotrf and cusolverDnDpotrs, which are column-major."""

    def view_matrix(address, rows, columns, leading):
        first = np.ctypeslib.as_array((ctypes.c_double * 1).from_address(address))
        return as_strided(first, (rows, columns), (8, 8 * leading))

    def factorize_matrix(_, fill_mode, size, address, leading, workspace, workspace_size, status):
        matrix = view_matrix(address, size, size, leading)
        matrix[...], ctypes.c_int.from_address(status).value = dpotrf(matrix, lower=fill_mode == 0)

    def solve_system(_, fill_mode, size, count, factor, leading, address, vectors_leading, status):
        vectors = view_matrix(address, size, count, vectors_leading)
        vectors[...] = dpotrs(
            view_matrix(factor, size, size, leading), vectors, lower=fill_mode == 0
        )[0]

    class Array(np.ndarray):
        data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data))
        get = np.ndarray.copy

    mock_cupy(monkeypatch)
    solver = SimpleNamespace(
        dpotrf_bufferSize=lambda *_: 1, dpotrf=factorize_matrix, dpotrs=solve_system
    )
    monkeypatch.setattr(driver, "_import_cusolver", lambda: solver)
    monkeypatch.setattr(driver.Gpu, "allocate", lambda _, *args: np.empty(*args).view(Array))
    root, vectors = np.split(np.random.default_rng(0).random((7, 5)), [5])
    factor, solutions = np.triu(root @ root.T).view(Array), vectors.copy().view(Array)
    assert driver.Gpu().factorize_cholesky(factor)
    driver.Gpu().solve_cholesky(factor, solutions)
    np.testing.assert_allclose(np.asarray(solutions) @ root @ root.T, vectors)
    assert not driver.Gpu().factorize_cholesky((-np.eye(3)).view(Array))


@pytest.fixture
def nvrtc(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    for variable in "CUPY_COMPILE_WITH_PTX", "CUPY_CACHE_IN_MEMORY":
        monkeypatch.delenv(variable, raising=False)
    results = {
        "getCUBIN": b"cubin",
        "getPTX": b"ptx",
        "getVersion": (13, 0),
        "getProgramLog": "log",
    }
    return mock.Mock(NVRTCError=KeyError, **{f"{k}.return_value": v for k, v in results.items()})


def test_sm_90a_build_is_cached_unless_cache_file_is_corrupt(nvrtc, tmp_path):
    for expected_count in 1, 1:
        assert compile_for_sm_90a(nvrtc, "text", ()) == b"cubin"
        assert nvrtc.compileProgram.call_count == expected_count
    assert "-arch=sm_90a" in nvrtc.compileProgram.call_args.args[1]
    [path] = (tmp_path / "cache").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert compile_for_sm_90a(nvrtc, "text", ()) == b"cubin"
    assert compile_for_sm_90a(nvrtc, "other text", ()) == b"cubin"
    assert nvrtc.compileProgram.call_count == 3


def test_sm_90a_build_respects_cupy_environment_variables(nvrtc, monkeypatch, tmp_path):
    monkeypatch.setenv("CUPY_COMPILE_WITH_PTX", "1")
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    assert compile_for_sm_90a(nvrtc, "text", ()) == b"ptx"
    assert "-arch=compute_90a" in nvrtc.compileProgram.call_args.args[1]
    assert not list(tmp_path.iterdir())


def test_compilation_succeeds_with_unwritable_cache(nvrtc, monkeypatch, tmp_path):
    (tmp_path / "cache").touch()
    assert compile_for_sm_90a(nvrtc, "text", ()) == b"cubin"

    kernel = mock.Mock(**{"compile.side_effect": [PermissionError(), None]})
    monkeypatch.setattr(
        driver, "_import_cupy", lambda: SimpleNamespace(RawKernel=lambda *_: kernel)
    )
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    assert driver._load_raw_kernel("text", "name", 0) is kernel.kernel
    assert driver.kernel_cache.get_cache_directory() is None


def test_sm_90a_compile_error_includes_log(nvrtc):
    nvrtc.compileProgram.side_effect = KeyError("status")
    with pytest.raises(RuntimeError, match=r"status.*log"):
        compile_for_sm_90a(nvrtc, "text", ())
    assert nvrtc.destroyProgram.called


def test_capture_graph_restores_current_stream(monkeypatch):
    class Stream:
        """As in CuPy, `__exit__` restores the last stream entered, ignoring calls to `use`."""

        def __init__(self, non_blocking=False):
            self.launches = None

        def use(self):
            state.current = self
            return self

        __enter__ = use

        def __exit__(self, *_):
            state.current = "the default stream"

        def begin_capture(self):
            self.launches = []

        def end_capture(self):
            return SimpleNamespace(launch=lambda: self.launches)

    mock_cupy(monkeypatch)
    state, cuda = SimpleNamespace(), sys.modules["cupy"].cuda
    cuda.Stream, cuda.get_current_stream = Stream, lambda index: state.current
    caller_stream = Stream().use()
    graph = driver.Gpu().capture_graph(lambda: state.current.launches.append("kernel"))
    assert graph() == ["kernel"]
    assert state.current is caller_stream
    with pytest.raises(RuntimeError):
        driver.Gpu().capture_graph(raise_driver_error)
    assert state.current is caller_stream
