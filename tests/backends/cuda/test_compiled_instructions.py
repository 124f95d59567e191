"""The machine instructions that NVRTC emits for the PTX wrappers. No GPU is required."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.emulator import require_tool

KERNEL_DIRECTORY = Path(__file__).parents[3] / "kernels"
KERNEL = """
KERNEL use_instructions(unsigned* words, float* floats, double* doubles, int valid_count) {
  char* target = get_shared_memory() + 16 * threadIdx.x;
  cp_async(target, words + 4 * threadIdx.x, threadIdx.x < valid_count);
  cp_async_commit_group();
  cp_async_wait_group<0>();
  __syncthreads();
  atomic_max(words, get_vector_ref<unsigned>(get_shared_memory()));
#if __CUDA_ARCH__ >= 800
  mma_m8n8k4(doubles + 2 * threadIdx.x, doubles[0], doubles[1]);
  const unsigned a[4] = {pack_bfloat2(floats[0], floats[1]), pack_bfloat2<true>(floats[2], 0)};
  float d[64] = {};
  mma_m16n8k16<true>(d, a, words);
#if WGMMA
  wgmma_fence();
  wgmma_m64k16<128, true, true, true>(d, a, valid_count);
  wgmma_m64k16<128, false, true>(d, a, valid_count);
  wgmma_commit();
  wgmma_wait();
#endif
  for (int n = 0; n < 64; ++n) floats[64 * threadIdx.x + n] = d[n];
#endif
}
"""
SM80_OPCODES = ["LDGSTS.E.BYPASS.128", "DMMA", "SATFINITE.BF16", "HMMA.16816.F32.BF16"]
EXPECTED_OPCODES = {
    75: ["LDG.E.128", "STS.128"],
    80: SM80_OPCODES,
    90: [*SM80_OPCODES, "HGMMA.64x128x16.F32.BF16", "HGMMA.64x128x16.F32 "],
    120: SM80_OPCODES,
}


@pytest.mark.parametrize("architecture", EXPECTED_OPCODES)
def test_ptx_wrappers_compile_to_expected_opcodes(architecture):
    require_tool(find_spec("cuda") and find_spec("cuda.bindings"), "NVRTC, from the dev extra")
    from bench import kernel_report

    text = f"#define WGMMA {int(architecture == 90)}\n"
    headers = (
        ["intrinsics.cuh"] if architecture < 80 else ["intrinsics.cuh", "tensor_instructions.cuh"]
    )
    for header in headers:
        text += (KERNEL_DIRECTORY / header).read_text().replace('#include "intrinsics.cuh"', "")
    sass = kernel_report.disassemble_cubin(
        kernel_report.compile_source(text + KERNEL, architecture).cubin
    )
    assert [opcode for opcode in EXPECTED_OPCODES[architecture] if opcode not in sass] == []
