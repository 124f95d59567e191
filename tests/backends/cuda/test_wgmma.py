"""The emulator's `wgmma`: its layouts, its rounding, and its synchronization checks."""

import numpy as np
import pytest

from bpgpu.backends.cuda import driver
from tests.backends.cuda.tensor_reference import multiply_truncating, read_cutlass_layout
from tests.emulator.gpu import KernelFault

HEADER = "mma_traits_sm90_gmma.hpp"
COLUMNS, DEPTH, SHARED_BYTES = 24, 32, 8192
A_LAYOUT, B_LAYOUT = (2560, 144, 640), (16, 512, 128)
"""An operand's start, its stride between blocks along K, and that along M or N, in bytes."""
A_DESCRIPTOR, B_DESCRIPTOR = (
    start >> 4 | k_stride >> 4 << 16 | mn_stride >> 4 << 32
    for start, k_stride, mn_stride in (A_LAYOUT, B_LAYOUT)
)
FORMS = ["REGISTER_A", "TRANSPOSED_B", "SHARED_A"]
MUTATIONS = {
    "NO_PROXY_FENCE": "race .* no fence_proxy_async between a store and wgmma's read",
    "EARLY_PROXY_FENCE": "race .* no fence_proxy_async between a store and wgmma's read",
    "ONE_THREAD_PROXY_FENCE": "race .* no fence_proxy_async between a store and wgmma's read",
    "UNFENCED_STMATRIX": "race .* no fence_proxy_async between a store and wgmma's read",
    "LATE_PROXY_FENCE": "race .* (no __syncthreads between |no )fence_proxy_async",
    "NO_FIRST_BARRIER": "race .* no __syncthreads between a store and wgmma's read",
    "NO_FIRST_FENCE": "no wgmma_fence",
    "NO_SECOND_FENCE": "no wgmma_fence",
    "NO_COMMIT": "no wgmma_commit",
    "NO_WAIT": "accumulator before wgmma_wait",
    "ACCUMULATOR_STORE": "accumulator before wgmma_wait",
    "EARLY_EXIT": "exits with wgmmas in flight",
    "NO_LAST_BARRIER": "race .* a store to a wgmma operand",
    "OPERAND_STORE": "race .* a store to a wgmma operand",
    "IDLE_WARP": "different numbers of wgmmas",
    "IDLE_LANE": "different numbers of wgmmas",
    "DIVERGENT_DESCRIPTOR": "different descriptors",
    "PARTIAL_OVERLAP": "accumulators overlap partially",
}

KERNELS = (
    f"""
enum Form {{ {", ".join(FORMS)} }};
enum Mutation {{ NONE, {", ".join(MUTATIONS)} }};
constexpr int N = {COLUMNS}, SHARED_WORDS = {SHARED_BYTES // 4};
"""
    + """
template <bool ACCUMULATE>
void issue_step(int form, int step, float* d, const unsigned* fragments, long long a, long long b) {
  const unsigned* words = fragments + 4 * (128 * step + threadIdx.x % 128);
  const unsigned fragment[4] = {words[0], words[1], words[2], words[3]};
  const unsigned base = get_shared_address(get_shared_memory()) >> 4;
  a += base + 2 * step * (a >> 16 & 0x3FFF);
  b += base + 2 * step * (b >> 16 & 0x3FFF);
  if (form == REGISTER_A) wgmma_m64k16<N, false, ACCUMULATE>(d, fragment, b);
  if (form == TRANSPOSED_B) wgmma_m64k16<N, true, ACCUMULATE>(d, fragment, b);
  if (form == SHARED_A) wgmma_m64k16_transposed<N, ACCUMULATE>(d, a, b);
}

// Sets c += a b and product = a b, with two interleaved wgmma sequences.
KERNEL multiply_interleaved(const unsigned* image, const unsigned* fragments, long long form,
                            long long a, long long b, float* c, float* product) {
  unsigned* shared = reinterpret_cast<unsigned*>(get_shared_memory());
  for (int n = threadIdx.x; n < SHARED_WORDS; n += blockDim.x) shared[n] = image[n];
  fence_proxy_async();
  __syncthreads();
  float first[N / 2], second[N / 2];
  const int start = threadIdx.x * N / 2;
  for (int n = 0; n < N / 2; ++n) first[n] = second[n] = c[start + n];
  wgmma_fence();
  issue_step<true>(form, 0, first, fragments, a, b);
  issue_step<false>(form, 0, second, fragments, a, b);
  issue_step<true>(form, 1, first, fragments, a, b);
  issue_step<true>(form, 1, second, fragments, a, b);
  wgmma_commit();
  wgmma_wait();
  for (int n = 0; n < N / 2; ++n) c[start + n] = first[n], product[start + n] = second[n];
}

// Sets product = a b for N = 128, with operands in bfloat16 or float16.
KERNEL multiply_wide(const unsigned* image, const unsigned* fragments, long long transpose_b,
                     long long is_bfloat, long long b, float* product) {
  unsigned* shared = reinterpret_cast<unsigned*>(get_shared_memory());
  for (int n = threadIdx.x; n < SHARED_WORDS; n += blockDim.x) shared[n] = image[n];
  fence_proxy_async();
  __syncthreads();
  const unsigned* a = fragments + 4 * threadIdx.x;
  b += get_shared_address(shared) >> 4;
  float d[64];
  wgmma_fence();
  if (is_bfloat && transpose_b) wgmma_m64k16<128, true, false, true>(d, a, b);
  if (is_bfloat && !transpose_b) wgmma_m64k16<128, false, false, true>(d, a, b);
  if (!is_bfloat && transpose_b) wgmma_m64k16<128, true, false>(d, a, b);
  if (!is_bfloat && !transpose_b) wgmma_m64k16<128, false, false>(d, a, b);
  wgmma_commit();
  wgmma_wait();
  for (int n = 0; n < 64; ++n) product[64 * threadIdx.x + n] = d[n];
}

// Multiplies ones by a 16 x 16 matrix whose last 8 columns are never written.
KERNEL run_protocol(float* results, long long mutation) {
  const unsigned ONES = 0x3C003C00, thread = threadIdx.x, a[4] = {ONES, ONES, ONES, ONES};
  unsigned* shared = reinterpret_cast<unsigned*>(get_shared_memory());
  unsigned long long b = get_shared_address(shared) >> 4 | 8 << 16 | 16ull << 32;
  if (mutation == DIVERGENT_DESCRIPTOR) b += thread / 32;
  for (int pass = 0; pass < 2; ++pass) {
    if (mutation == EARLY_PROXY_FENCE) fence_proxy_async();
    if (thread % 2 && thread < 128) shared[thread / 2] = ONES;
    if (mutation == LATE_PROXY_FENCE) __syncthreads();
    const bool skip_proxy_fence = mutation == NO_PROXY_FENCE || mutation == EARLY_PROXY_FENCE ||
                                  (mutation == ONE_THREAD_PROXY_FENCE && thread != 1);
    if (!skip_proxy_fence) fence_proxy_async();
    const unsigned row_address = get_shared_address(shared + 64 + 4 * thread);
    if (mutation == UNFENCED_STMATRIX && thread < 32) stmatrix_x4(row_address, a);
    redux_max(0);  // Every lane's store and fence precede its warp's wgmma.
    if (mutation != NO_FIRST_BARRIER && mutation != LATE_PROXY_FENCE) __syncthreads();
    float d[8];
    if (mutation != (pass ? NO_SECOND_FENCE : NO_FIRST_FENCE)) wgmma_fence();
    wgmma_m64k16<16, false, false>(d, a, b);
    const bool is_idle =
        (mutation == IDLE_WARP && thread / 32 == 2) || (mutation == IDLE_LANE && thread == 5);
    if (!is_idle) wgmma_m64k16<16, false, true>(d, a, b);
    if (mutation == PARTIAL_OVERLAP) wgmma_m64k16<8, false, true>(d + 4, a, b);
    if (mutation != NO_COMMIT) wgmma_commit();
    if (mutation == EARLY_EXIT) return;
    if (mutation == ACCUMULATOR_STORE) d[7] = 0;
    for (float& value : d) fence_register(value);
    __syncthreads();
    if (mutation == OPERAND_STORE && thread == 0) shared[0] = 0;
    if (mutation != NO_WAIT) wgmma_wait();
    results[2 * thread] = d[0], results[2 * thread + 1] = d[4];
    if (mutation != NO_LAST_BARRIER) __syncthreads();
  }
}
"""
)


def run_kernel(machine, name, *arguments, threads=128):
    arguments = [
        machine.create_array(arg) if isinstance(arg, np.ndarray) else arg for arg in arguments
    ]
    driver.Gpu().compile_kernel(KERNELS, name, 0)((1, 1), threads, SHARED_BYTES, tuple(arguments))
    return [arg.get() for arg in arguments if not isinstance(arg, int)]


def write_operand(image, matrix, layout, transposed):
    """Store the (M or N, K) `matrix` in `image`, with CUTLASS's layout inside each block."""
    atom = f"using Layout_{'MN' if transposed else 'K'}_INTER_Atom_Bits"
    bit_offsets = read_cutlass_layout(HEADER, atom, threads=128 if transposed else 8)
    block = (bit_offsets[::16] if transposed else bit_offsets[:, ::16]) // 16
    (start, k_stride, mn_stride), (mn, k) = layout, np.indices(matrix.shape)
    image[(start + k // 8 * k_stride + mn // 8 * mn_stride) // 2 + block[mn % 8, k % 8]] = matrix


def multiply_matrices(machine, form, a, b, c):
    """Return c + a bᵀ and a bᵀ from the second of two warpgroups. Offsets are column-major."""
    a_offsets = read_cutlass_layout(HEADER, "using ALayout_64x16", threads=128)
    c_offsets = read_cutlass_layout(HEADER, "using CLayout_64xN", threads=128, column_count=COLUMNS)
    image = np.full(SHARED_BYTES // 2, np.nan, np.float16)
    write_operand(image, a, A_LAYOUT, transposed=True)
    write_operand(image, b, B_LAYOUT, transposed=form != "REGISTER_A")
    fragments = np.array([part.ravel("F")[a_offsets] for part in np.hsplit(a, 2)], np.float16)
    sums = np.array([c.ravel("F")[c_offsets]] * 2, np.float32)
    arguments = image, fragments, FORMS.index(form), A_DESCRIPTOR, B_DESCRIPTOR, sums, sums
    results = np.empty((2, c.size), np.float32)
    outputs = run_kernel(machine, "multiply_interleaved", *arguments, threads=256)[-2:]
    results[:, c_offsets] = [output[1] for output in outputs]
    return results.reshape(2, COLUMNS, 64).swapaxes(1, 2)


SHAPES = (64, DEPTH), (COLUMNS, DEPTH), (64, COLUMNS)


@pytest.mark.parametrize("form", FORMS)
def test_wgmma_matches_cutlass_layouts(machine, form):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 10, shape) for shape in SHAPES)
    assert np.array_equal(multiply_matrices(machine, form, a, b, c), [c + a @ b.T, a @ b.T])


@pytest.mark.parametrize("form", FORMS)
def test_wgmma_truncates_at_each_step(machine, form):
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=shape).astype(np.float16) for shape in SHAPES)
    a[5, 3] = b[9, 20] = -np.nan
    for result, expected in zip(multiply_matrices(machine, form, a, b, c), (c, 0 * c), strict=True):
        first_step = multiply_truncating(a[:, :16], b[:, :16], expected)
        second_step = multiply_truncating(a[:, 16:], b[:, 16:], first_step)
        assert np.array_equal(result.view(np.uint32), second_step.view(np.uint32))


@pytest.mark.parametrize("is_bfloat", [0, 1])
@pytest.mark.parametrize("transpose_b", [0, 1])
def test_wgmma_multiplies_128_columns_in_float16_and_bfloat16(machine, transpose_b, is_bfloat):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(row_count, 16)) for row_count in (64, 128))
    if is_bfloat:
        a, b = ((m.astype(np.float32).view(np.uint32) >> 16 << 16) for m in (a * 1e-30, b * 1e30))
        a_bits, b_bits = (np.uint16(matrix >> 16) for matrix in (a, b))
        a, b = a.view(np.float32), b.view(np.float32)
    else:
        a, b = np.float16(a), np.float16(b)
        a_bits, b_bits = a.view(np.uint16), b.view(np.uint16)
    a_offsets = read_cutlass_layout(HEADER, "using ALayout_64x16", threads=128)
    c_offsets = read_cutlass_layout(HEADER, "using CLayout_64xN", threads=128, column_count=128)
    image, descriptor = np.full(SHARED_BYTES // 2, 0xFFFF, np.uint16), 8 << 16 | 16 << 32
    write_operand(image, b_bits, (0, 128, 256), transpose_b)
    arguments = image, a_bits.ravel("F")[a_offsets], transpose_b, is_bfloat, descriptor
    product = run_kernel(machine, "multiply_wide", *arguments, np.zeros((128, 64), np.float32))[-1]
    expected = multiply_truncating(a, b, np.zeros((64, 128)))
    assert np.array_equal(product, expected.ravel("F")[c_offsets])


@pytest.mark.parametrize("operand", [0, 1], ids=["a", "b"])
@pytest.mark.parametrize(
    ("increment", "message"),
    [
        *((1 << bit, "descriptor has bits set") for bit in (14, 30, 49, 62)),
        (SHARED_BYTES >> 4, "out of bounds for a wgmma operand"),
        (SHARED_BYTES >> 4 << 32, "out of bounds for a wgmma operand"),
        (-1, "out of bounds for a wgmma operand"),
    ],
)
def test_invalid_descriptor_raises_kernel_fault(machine, operand, increment, message):
    descriptors = [8 << 16 | 16 << 32] * 2
    descriptors[operand] += increment
    zeros = np.zeros(SHARED_BYTES, np.uint32)
    with pytest.raises(KernelFault, match=message):
        run_kernel(machine, "multiply_interleaved", zeros, zeros, 2, *descriptors, zeros, zeros)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_protocol_violation_raises_kernel_fault(machine, mutation, reverse):
    machine.reverse, results = reverse, np.zeros((128, 2), np.uint32)
    with pytest.raises(KernelFault, match=MUTATIONS[mutation]):
        run_kernel(machine, "run_protocol", results, 1 + list(MUTATIONS).index(mutation))
    results = run_kernel(machine, "run_protocol", results, 0)[0]
    assert (results == [np.float32(32).view(np.uint32), 0x7FFFFFFF]).all()


def test_proxy_fence_takes_effect_only_at_next_barrier(machine):
    mutation = 1 + list(MUTATIONS).index("LATE_PROXY_FENCE")
    with pytest.raises(KernelFault, match="no __syncthreads between fence_proxy_async and wgmma"):
        run_kernel(machine, "run_protocol", np.zeros((128, 2), np.float32), mutation)


def test_incomplete_warpgroup_raises_kernel_fault(machine):
    with pytest.raises(KernelFault, match="fewer than 4 warps"):
        run_kernel(machine, "run_protocol", np.zeros((192, 2), np.float32), 0, threads=192)
