"""The CPU kernels at the SIMD widths of other processors, each compiled in a subprocess."""

import os
import subprocess
import sys

import pytest

from bpgpu.backends.cpu import vector

SCRIPT = """
import sys
from bpgpu.backends.cpu import vector
vector.VECTOR_BYTES, vector.REGISTERS = map(int, sys.argv[1:])

from bpgpu.network.architecture import Architecture
from bpgpu.network.activations import ACTIVATIONS
from tests.backends.cpu import test_parity as parity

for name in ACTIVATIONS:
    hidden = "sech" if name == "softmax" else name
    arch = Architecture((13, 37, 21, 3), (hidden, hidden, name))
    parity.assert_parity(arch, 301, "float32", fp=0.5, masked_fraction=0.2, weighted=True)
parity.test_sample_counts_at_tile_boundaries_match_reference("softmax", "float32")
parity.test_widths_at_register_block_boundaries_match_reference("float32")
"""

TARGETS = {
    "avx512": (64, 32, {}),
    "neon": (16, 32, {}),
    "no_extensions": (32, 16, {"NUMBA_CPU_NAME": "generic"}),
}


@pytest.mark.parametrize("target", TARGETS)
def test_other_vector_widths_match_reference(target, repository_root):
    width, registers, environment = TARGETS[target]
    if (width, registers, environment) == (vector.VECTOR_BYTES, vector.REGISTERS, {}):
        width, registers = 32, 16  # The other tests cover the native width.
    command = [sys.executable, "-c", SCRIPT, str(width), str(registers)]
    subprocess.run(
        command, cwd=repository_root, env=os.environ | environment, check=True, timeout=240
    )
