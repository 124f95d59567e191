"""The emulator's synchronous tensor instructions: layouts against CUTLASS's, and rounding."""

import numpy as np
import pytest

from bpgpu.backends.cuda import driver
from tests.backends.cuda.tensor_reference import multiply_truncating, read_cutlass_layout
from tests.emulator.gpu import KernelFault

KERNELS = """
KERNEL multiply_half(const unsigned* a, const unsigned* b, float* c) {
  const unsigned lane = threadIdx.x;
  mma_m16n8k16(c + 4 * lane, a + 4 * lane, b + 2 * lane);
}

KERNEL multiply_bfloat(const unsigned* a, const unsigned* b, float* c) {
  const unsigned lane = threadIdx.x;
  mma_m16n8k16<true>(c + 4 * lane, a + 4 * lane, b + 2 * lane);
}

KERNEL multiply_double(const double* a, const double* b, double* c) {
  mma_m8n8k4(c + 2 * threadIdx.x, a[threadIdx.x], b[threadIdx.x]);
}

KERNEL pack_bfloats(const float* values, unsigned* pairs, long long saturate) {
  const float low = values[2 * threadIdx.x], high = values[2 * threadIdx.x + 1];
  pairs[threadIdx.x] = saturate ? pack_bfloat2<true>(low, high) : pack_bfloat2(low, high);
}

KERNEL load_matrices(const unsigned* rows, unsigned* loaded, long long transposed) {
  unsigned fragment[4];
  unsigned* lane_row = reinterpret_cast<unsigned*>(get_shared_memory()) + 4 * threadIdx.x;
  for (int n = 0; n < 4; ++n) lane_row[n] = rows[4 * threadIdx.x + n];
  __syncthreads();
  const unsigned address = get_shared_address(lane_row);
  transposed ? ldmatrix_x4<true>(fragment, address) : ldmatrix_x4<false>(fragment, address);
  for (int n = 0; n < 4; ++n) loaded[4 * threadIdx.x + n] = fragment[n];
}

KERNEL round_trip_half2(float* values, unsigned* halves) {
  halves[threadIdx.x] = pack_half2(values[2 * threadIdx.x], values[2 * threadIdx.x + 1]);
  unpack_half2(halves[threadIdx.x], values[2 * threadIdx.x], values[2 * threadIdx.x + 1]);
}

KERNEL store_matrices(const unsigned* fragments, unsigned* rows, long long read_lane_mask) {
  unsigned* shared = reinterpret_cast<unsigned*>(get_shared_memory());
  stmatrix_x4(get_shared_address(shared + 4 * threadIdx.x), fragments + 4 * threadIdx.x);
  const int start = 4 * (threadIdx.x ^ read_lane_mask);
  for (int n = start; n < start + 4; ++n) rows[n] = shared[n];
}

KERNEL compute_half2(const unsigned* a, const unsigned* b, const unsigned* c, unsigned* results) {
  const unsigned n = threadIdx.x;
  results[n] = multiply_half2(a[n], b[n]);
  results[n + blockDim.x] = subtract_product_half2(c[n], a[n], b[n]);
  results[n + 2 * blockDim.x] = compare_greater_half2(a[n], b[n]);
}

KERNEL compute_tanh(float* values) { values[threadIdx.x] = tanh_approx(values[threadIdx.x]); }

KERNEL shuffle_integers(int* ints, unsigned* unsigneds, long long* longs) {
  ints[threadIdx.x] = shuffle_xor(ints[threadIdx.x], 1);
  unsigneds[threadIdx.x] = shuffle_xor(unsigneds[threadIdx.x], 1);
  longs[threadIdx.x] = shuffle_xor(longs[threadIdx.x], 1);
}
"""


def run_kernel(machine, name, *arguments, threads=32):
    args = [machine.create_array(arg) if isinstance(arg, np.ndarray) else arg for arg in arguments]
    driver.Gpu().compile_kernel(KERNELS, name, 0)((1, 1), threads, 512, tuple(args))
    return [arg.get() for arg in args if not isinstance(arg, int)]


def encode_bfloat16(values):
    """Return the bits of `values`, truncated to bfloat16."""
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def decode_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def multiply_matrices(machine, a, b, c, is_bfloat=False):
    """Compute c + a bᵀ with `mma`, using CUTLASS's fragment layouts (column-major offsets)."""
    header, atom = "mma_traits_sm80.hpp", "struct MMA_Traits<SM80_16x8x16_F16F16F16F16_TN>"
    a_offsets, b_offsets = (
        read_cutlass_layout(header, atom, f"using {name}Layout") for name in "AB"
    )
    c_offsets, result = (
        read_cutlass_layout(header, "using SM80_16x8_Row"),
        np.empty(128, np.float32),
    )
    name, encode = (
        ("multiply_bfloat", encode_bfloat16) if is_bfloat else ("multiply_half", np.float16)
    )
    halves = [encode(m.ravel("F")[offsets]) for m, offsets in ((a, a_offsets), (b, b_offsets))]
    result[c_offsets] = run_kernel(
        machine, name, *halves, c.ravel("F")[c_offsets].astype(np.float32)
    )[-1]
    return result.reshape(8, 16).T


@pytest.mark.parametrize("is_bfloat", [False, True])
def test_mma_matches_cutlass_layouts(machine, is_bfloat):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 10, shape) for shape in ((16, 16), (8, 16), (16, 8)))
    assert np.array_equal(multiply_matrices(machine, a, b, c, is_bfloat), c + a @ b.T)


def test_float64_mma_matches_cutlass_layouts(machine):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-(2**24), 2**24, (8, count)) for count in (4, 4, 8))
    operand_offsets, c_offsets = (
        read_cutlass_layout("mma_traits_sm80.hpp", f"using SM80_{name}")
        for name in ("8x4", "8x8_Row")
    )
    fragments = [
        matrix.ravel("F")[offsets].astype(float)
        for matrix, offsets in ((a, operand_offsets), (b, operand_offsets), (c, c_offsets))
    ]
    result = run_kernel(machine, "multiply_double", *fragments)[-1]
    assert np.array_equal(result, (c + a @ b.T).ravel("F")[c_offsets])


@pytest.mark.parametrize(("transposed", "atom"), [(0, "U32x4_LDSM_N"), (1, "U16x8_LDSM_T")])
def test_ldmatrix_matches_cutlass_layouts(machine, transposed, atom):
    bits = read_cutlass_layout(
        "copy_traits_sm75.hpp", f"Copy_Traits<SM75_{atom}>", "using DstLayout"
    )
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    loaded = run_kernel(machine, "load_matrices", rows, np.zeros_like(rows), transposed)[-1]
    assert np.array_equal(loaded, bits[:, ::16] // 16)


def test_stmatrix_matches_cutlass_layouts(machine):
    # CUTLASS defines the source layout of STSM as the destination layout of LDSM.
    atom = "Copy_Traits<SM75_U32x4_LDSM_N>"
    bits = read_cutlass_layout("copy_traits_sm75.hpp", atom, "using DstLayout")
    fragments = (bits[:, ::16] // 16).astype(np.uint16, order="C")
    rows = run_kernel(machine, "store_matrices", fragments, np.zeros(256, np.uint16), 0)[-1]
    assert np.array_equal(rows, np.arange(256))


def test_stmatrix_attributes_row_to_the_addressing_lane(machine):
    with pytest.raises(KernelFault, match="a race in shared memory"):
        run_kernel(machine, "store_matrices", np.zeros(128, np.uint32), np.zeros(128, np.uint32), 1)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("products", "increment"),
    [([7 / 8], 0), ([1 / 4] * 8, 2), ([1 / 8] * 16, 0), ([3 / 8] * 16, 4)],
    ids=["sum truncated", "two guard bits", "no third guard bit", "each term truncated"],
)
def test_mma_truncates_terms_and_sum(machine, sign, products, increment):
    """`products` and `increment` are in ulps of the accumulator, whose initial value is 1."""
    a, b = np.zeros((16, 16)), np.full((8, 16), 2.0**-13)
    a[:, : len(products)] = sign * np.array(products) * 2.0**-10
    assert (
        multiply_matrices(machine, a, b, np.full((16, 8), sign))
        == sign * (1 + increment * 2.0**-23)
    ).all()


def test_float16_rounding_matches_numpy(machine):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=2048) * 2.0 ** rng.integers(-28, 18, 2048)).astype(np.float32)
    values[:7] = 0, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, 2**-25, 2**-14 - 2**-26
    unpacked, halves = run_kernel(
        machine, "round_trip_half2", values, np.zeros(2048, np.float16), threads=1024
    )
    with np.errstate(over="ignore"):
        assert np.array_equal(halves, values.astype(np.float16))
    assert np.array_equal(unpacked, halves)


@pytest.mark.parametrize("density", [1, 0.2])
def test_mma_is_bit_identical_to_float64_reference(machine, density):
    rng = np.random.default_rng(0)

    def sample_matrix(shape, dtype, exponents):
        values = rng.normal(size=shape) * 2.0 ** rng.integers(*exponents, shape)
        return (values * (rng.random(shape) < density)).astype(dtype)

    for a_exponents, c_exponents in [
        ((-2, 2), (-2, 2)),
        ((-26, 13), (-40, 30)),
        ((-26, -20), (-150, -40)),
        ((0, 13), (30, 125)),
    ]:
        a, b = (sample_matrix((rows, 16), np.float16, a_exponents) for rows in (16, 8))
        c = sample_matrix((16, 8), np.float32, c_exponents)
        a[0, 0], a[1, 1], b[0, 2], c[2, 3], c[3, 3] = np.inf, -np.nan, -np.inf, -np.nan, np.inf
        expected = multiply_truncating(a, b, c)
        assert np.array_equal(
            multiply_matrices(machine, a, b, c).view(np.uint32), expected.view(np.uint32)
        )


@pytest.mark.parametrize("density", [1, 0.2])
@pytest.mark.parametrize(
    "exponent_ranges",
    [
        ((-2, 2), (-2, 2), (-2, 2)),
        ((-102, -98), (98, 102), (-2, 2)),
        ((-135, -125), (20, 30), (-110, -100)),
        ((-100, -98), (-100, -98), (-100, -90)),
        ((60, 65), (60, 65), (120, 125)),
        ((-135, 125), (-10, 10), (-100, 100)),
    ],
    ids=["unit", "1e-30 by 1e30", "subnormal", "underflow", "overflow", "whole range"],
)
def test_bfloat16_mma_is_bit_identical_to_reference(machine, exponent_ranges, density):
    rng = np.random.default_rng(0)
    a, b, c = (
        rng.normal(size=shape) * 2.0 ** rng.integers(*exponents, shape)
        for shape, exponents in zip(((16, 16), (8, 16), (16, 8)), exponent_ranges, strict=True)
    )
    a[0, 0], a[1, 1], b[0, 2], c[2, 3], c[3, 3] = np.inf, -np.nan, -np.inf, -np.nan, np.inf
    a, b = (
        decode_bfloat16(encode_bfloat16(matrix) * (rng.random(matrix.shape) < density))
        for matrix in (a, b)
    )
    c = c.astype(np.float32)
    result, expected = (
        multiply_matrices(machine, a, b, c, is_bfloat=True),
        multiply_truncating(a, b, c),
    )
    assert np.array_equal(result.view(np.uint32), expected.view(np.uint32))


def test_bfloat16_mma_truncates_subnormal_sum(machine):
    a, b = np.full((16, 16), 7 * 2.0**-80), np.full((8, 16), 2.0**-75)
    assert (multiply_matrices(machine, a, b, np.zeros((16, 8)), is_bfloat=True) == 2.0**-149).all()


@pytest.mark.parametrize("saturate", [0, 1])
def test_pack_bfloat2_rounds_to_nearest_even(machine, saturate):
    bits = np.random.default_rng(0).integers(0, 2**32, 2048, np.uint32)
    bits[:512] = bits[:512] >> 16 << 16 | 0x8000  # Ties.
    bits[:7] = 0x80000000, 0x18000, 0x7F7F7FFF, 0x7F7F8000, 0xFF800000, 0x7F800001, 0xFFFFFFFF
    values, largest = bits.view(np.float32), (2 - 2**-7) * 2.0**127
    with np.errstate(all="ignore"):
        unit = 2.0 ** np.maximum(np.frexp(values.astype(float))[1] - 8, -133)
        rounded = np.rint(values / unit) * unit
        expected = encode_bfloat16(rounded.clip(-largest, largest) if saturate else rounded)
    pairs = run_kernel(
        machine, "pack_bfloats", values, np.zeros(2048, np.uint16), saturate, threads=1024
    )
    assert np.array_equal(pairs[-1], np.where(np.isnan(values), 0x7FFF, expected))


def test_half2_arithmetic_matches_numpy(machine):
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(0, 2**16, (3, 2048), np.uint16).view(np.float16)
    a[:4], b[:4], c[:4] = (
        (np.inf, 0, 3, 1 + 2**-10),
        (0, -0.0, 683, 1 + 2**-10),
        (0, 0, -(2**-24), 1),
    )
    with np.errstate(all="ignore"):
        c[1024:] = a[1024:] * b[1024:]  # The difference is the product's rounding error.
        product = a.astype(float) * b
        expected = np.array([product, c - product, a > b]).astype(np.float16)
    results = run_kernel(
        machine, "compute_half2", a, b, c, np.zeros((3, 2048), np.uint16), threads=1024
    )
    assert np.array_equal(results[-1], np.where(np.isnan(expected), 0x7FFF, expected.view("u2")))


def test_tanh_approx_is_inexact_odd_and_bounded(machine):
    inputs = np.geomspace(1e-6, 20, 512, dtype=np.float32)
    positive, negative = run_kernel(
        machine, "compute_tanh", np.array([inputs, -inputs]), threads=1024
    )[0]
    assert 2**-17 < np.abs(positive / np.tanh(inputs.astype(float)) - 1).max() < 1.02 * 2**-16
    assert positive.max() == positive[-1] == 1
    assert np.array_equal(negative, -positive)


def test_shuffle_xor_exchanges_integers_exactly(machine):
    rng = np.random.default_rng(0)
    inputs = [
        rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 32, dtype)
        for dtype in (np.int32, np.uint32, np.int64)
    ]
    for values, result in zip(
        inputs, run_kernel(machine, "shuffle_integers", *inputs), strict=True
    ):
        assert np.array_equal(result, values[np.arange(32) ^ 1])
