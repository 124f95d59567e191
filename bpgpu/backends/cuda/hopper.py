"""Compilation for sm_90a, which `wgmma` requires and `cupy.RawKernel` cannot target.

The options, cache directory and environment variables match those of CuPy's compiler.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bpgpu.backends.cuda.kernel_cache import get_cache_directory, hash_build
from bpgpu.errors import InputError
from bpgpu.storage.files import write_atomically

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
"""The options that CuPy appends when it compiles a RawKernel."""


def needs_sm_90a(code: str) -> bool:
    return "#define WGMMA 1\n" in code


def compile_for_sm_90a(nvrtc: Any, code: str, options: Sequence[str]) -> bytes:
    """Compile `code` to a cubin, or to PTX if CUPY_COMPILE_WITH_PTX=1. `nvrtc` is CuPy's binding.

    As in CuPy's cache, each file starts with a checksum, so a corrupt entry is recompiled.
    """
    as_ptx = os.environ.get("CUPY_COMPILE_WITH_PTX") == "1"
    options = (*options, *CUPY_OPTIONS, f"-arch={'compute' if as_ptx else 'sm'}_90a")
    if not (directory := get_cache_directory()):
        return _run_nvrtc(nvrtc, code, options, as_ptx)
    path = directory / f"bpgpu-{hash_build(nvrtc.getVersion(), options, code)}.sm_90a"
    cached = path.read_bytes() if path.exists() else b""
    if cached[:32] == hashlib.sha256(cached[32:]).digest():
        return cached[32:]
    image = _run_nvrtc(nvrtc, code, options, as_ptx)
    with suppress(OSError, InputError):  # If the cache is read-only, recompile next time.
        directory.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            file.write(hashlib.sha256(image).digest() + image)
    return image


def _run_nvrtc(nvrtc: Any, code: str, options: Sequence[str], as_ptx: bool) -> bytes:
    program = nvrtc.createProgram(code, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getPTX(program) if as_ptx else nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
