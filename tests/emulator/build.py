"""Compilation of kernel source with g++. Builds are cached on disk by a hash of their inputs."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = SOURCE_DIRECTORY.parents[1] / ".emulator_cache"

COMMON_FLAGS = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-w", "-pipe"]
RUNTIME_FLAGS = ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-semantic-interposition"]
KERNEL_FLAGS = [
    *("-Og", "-fvisibility-inlines-hidden", "-fno-math-errno", "-fno-plt"),
    *("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
]


@cache
def load_runtime():
    # One translation unit, so that the memory hooks are inlined across source files.
    includes = "".join(
        f'#include "{source.name}"\n' for source in sorted(SOURCE_DIRECTORY.glob("*.cpp"))
    )
    path = _build_library(includes, RUNTIME_FLAGS)
    # PyDLL does not release the GIL, so launches are serialized.
    library = ctypes.PyDLL(path)
    pointer, uint = ctypes.c_void_p, ctypes.c_uint
    library.emulate_launch.restype = ctypes.c_char_p
    library.emulate_launch.argtypes = [*[pointer] * 3, uint, pointer, *[uint] * 3]
    return library


@cache
def load_kernels(code):
    """Compile and load `code` as a library that exports run_NAME for each kernel NAME."""
    names = re.findall(r"^KERNEL (?:__launch_bounds__\(.*\))?\s*(\w+)\(", code, re.M)
    unit = "\n".join(['#include "shim.h"', code, *(f"EMULATE({name})" for name in names)])
    return ctypes.CDLL(_build_library(unit, KERNEL_FLAGS, load_runtime()._name))


def get_cache_path(build_inputs, suffix):
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    return CACHE_DIRECTORY / (hashlib.sha256(repr(build_inputs).encode()).hexdigest()[:24] + suffix)


def _read_sources():
    return [
        path.read_text()
        for path in sorted([*SOURCE_DIRECTORY.glob("*.h"), *SOURCE_DIRECTORY.glob("*.cpp")])
    ]


def _build_library(code, flags, *libraries):
    path = get_cache_path((code, _read_sources(), COMMON_FLAGS, flags, libraries), ".so")
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
            object_file, library_file = Path(directory, "kernel.o"), Path(directory, "kernel.so")
            _run_compiler(
                [
                    *COMMON_FLAGS,
                    *flags,
                    "-I",
                    SOURCE_DIRECTORY,
                    "-c",
                    "-x",
                    "c++",
                    "-",
                    "-o",
                    object_file,
                ],
                code,
            )
            _run_compiler(["-shared", object_file, *libraries, "-o", library_file])
            os.replace(library_file, path)
    return str(path)


def _run_compiler(arguments, code=None):
    process = subprocess.run(["g++", *arguments], input=code, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[:5000]
