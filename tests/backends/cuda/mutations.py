"""Mutations of kernel source, to verify that the emulator and the self-tests detect faults."""

import ctypes
import itertools
import re

from tests.emulator import build
from tests.emulator.gpu import KernelFault

BARRIER = "__syncthreads();"
SYNCHRONIZATION = re.compile(
    r"(?<!void )\b(?:__syncthreads|sync_(?:operands|stage)|fence_proxy_async"
    r"|wgmma_(?:fence|commit|wait)|cp_async_commit_group|cp_async_wait_group<.*>)\(\);"
)
SWITCH = """
extern "C" { int disabled_index = -1; }
__attribute__((no_sanitize_thread, noinline))
static bool is_enabled(int index) { return index != disabled_index; }
"""


def inject_fault(machine, old, new):
    machine.transform_source = lambda code: code.replace(old, new)


def instrument_synchronization(code):
    """Instrument `code` so that any one barrier, fence or wait can be disabled at run time."""
    indices = itertools.count()
    return SWITCH + SYNCHRONIZATION.sub(
        lambda match: f"{{ if (is_enabled({next(indices)})) {match[0]} }}", code
    )


def find_required_statements(code, run_pass, message):
    """Return the indices of the synchronization statements whose removal makes `run_pass` fault.

    Each fault must match the regular expression `message`.
    """
    disabled_index = ctypes.c_int.in_dll(
        build.load_kernels(instrument_synchronization(code)), "disabled_index"
    )
    required = set()
    for disabled_index.value in [*range(len(SYNCHRONIZATION.findall(code))), -1]:
        try:
            run_pass()
        except KernelFault as fault:
            assert re.search(message, str(fault))  # noqa: PT017
            required.add(disabled_index.value)
    return required
