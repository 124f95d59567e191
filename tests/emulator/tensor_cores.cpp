// The tensor cores' truncating arithmetic, and the synchronous ldmatrix, stmatrix and mma.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime.h"

#ifdef __x86_64__
#define VECTORIZED [[gnu::target_clones("avx2", "default")]]
#else
#define VECTORIZED
#endif

namespace emulator {
namespace {

using Floats [[gnu::vector_size(32)]] = float;
using Integers [[gnu::vector_size(32)]] = int;

constexpr int EXPONENT_MASK = 0x7F800000;

bool is_nonzero(unsigned half) { return half & 0x7FFF; }

template <bool BFLOAT>
bool is_nonfinite(unsigned half) {
  constexpr unsigned INFINITY_BITS = BFLOAT ? 0x7F80 : 0x7C00;
  return (half & INFINITY_BITS) == INFINITY_BITS;
}

template <bool BFLOAT>
float convert_element(unsigned half) {
  return BFLOAT ? __builtin_bit_cast(float, half << 16) : half_to_float[half];
}

// Adds a[n] b[n] for all n < term_count to `accumulators` as an H100 does: the exact terms are
// aligned to the largest, truncated at 25 fraction bits, and added; then the sum is truncated to a
// float. A product of two float16 values is exact in a float, and 17 aligned terms fit in an int.
VECTORIZED void add_products(Column& accumulators, const Column* const* a, const float* b,
                             int term_count) {
  for (int row_group = 0; row_group < 2; ++row_group) {
    Floats& sum = reinterpret_cast<Floats*>(accumulators.rows)[row_group];
    Floats products[16], rounded_sum = sum;
    Integers max_exponent = {};
    for (int n = 0; n < term_count; ++n) {
      products[n] = reinterpret_cast<const Floats*>(a[n]->rows)[row_group] * b[n];
      rounded_sum += products[n];
      const Integers exponent = Integers(products[n]) & EXPONENT_MASK;
      max_exponent = exponent > max_exponent ? exponent : max_exponent;
    }
    const Integers has_product = max_exponent != 0, sum_exponent = Integers(sum) & EXPONENT_MASK;
    max_exponent = sum_exponent > max_exponent ? sum_exponent : max_exponent;
    // A nonzero product is at least 2^-48, so `quantum` is normal wherever it is used.
    const Integers quantum = has_product ? max_exponent - (25 << 23) : 127 << 23;
    const Floats scale = Floats((254 << 23) - quantum);
    Integers integer_sum = __builtin_convertvector(sum * scale, Integers);
    for (int n = 0; n < term_count; ++n) {
      integer_sum += __builtin_convertvector(products[n] * scale, Integers);
    }
    const Floats nearest = __builtin_convertvector(integer_sum, Floats);
    const Integers integral = __builtin_convertvector(nearest, Integers);
    const Integers rounded_away =
        integer_sum < 0 ? integral < integer_sum : integral > integer_sum;  // -1 or 0
    const Floats truncated = Floats(Integers(nearest) + rounded_away) * Floats(quantum);
    const Floats result =
        has_product & (max_exponent != EXPONENT_MASK) ? truncated : rounded_sum + 0.0f;
    sum = Floats(result == result ? Integers(result) : int(CANONICAL_NAN));
  }
}

// Rounds toward zero, except that a magnitude of 2^128 or more becomes infinite.
float truncate_to_float(double value) {
  if (std::isnan(value)) return __builtin_bit_cast(float, CANONICAL_NAN);
  const float nearest = value;
  const bool rounded_away = std::fabs(nearest) > std::fabs(value) && std::fabs(value) < 0x1p128;
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, nearest) - rounded_away);
}

// As add_products, but in float64: a product of two bfloat16 values can be outside a float's range.
VECTORIZED void add_bfloat_products(Column& accumulators, const Column* const* a, const float* b,
                                    int term_count) {
  using Doubles [[gnu::vector_size(32)]] = double;
  using Longs [[gnu::vector_size(32)]] = long long;
  using FourFloats [[gnu::vector_size(16)]] = float;
  using FourIntegers [[gnu::vector_size(16)]] = int;
  constexpr long long DOUBLE_EXPONENT_MASK = 0x7FFll << 52;
  for (int row_group = 0; row_group < 4; ++row_group) {
    Doubles terms[17], rounded_sum = {}, max_power = {};
    for (int n = 0; n <= term_count; ++n) {
      const float* rows = (n < term_count ? a[n] : &accumulators)->rows;
      terms[n] =
          __builtin_convertvector(reinterpret_cast<const FourFloats*>(rows)[row_group], Doubles);
      if (n < term_count) terms[n] *= double(b[n]);
      rounded_sum += terms[n];
      const Doubles power = Doubles(Longs(terms[n]) & DOUBLE_EXPONENT_MASK);
      max_power = power > max_power ? power : max_power;
    }
    const Doubles quantum = max_power * 0x1p-25, scale = 1 / quantum;
    FourIntegers integer_sum = {};
    for (int n = 0; n <= term_count; ++n) {
      integer_sum += __builtin_convertvector(terms[n] * scale, FourIntegers);
    }
    const Doubles truncated = __builtin_convertvector(integer_sum, Doubles) * quantum;
    const Doubles result = (max_power > 0) & (max_power < INFINITY) ? truncated : rounded_sum;
    for (int row = 0; row < 4; ++row) {
      accumulators.rows[4 * row_group + row] = truncate_to_float(result[row]);
    }
  }
}

struct MatrixTransfer {
  unsigned short* row;
  unsigned fragment[4];
};

template <bool TRANSPOSED>
void load_matrices(void* const* operands) {
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    for (int block = 0; block < 4; ++block) {
      const auto get_element = [&](int row, int column) -> unsigned {
        if (TRANSPOSED) std::swap(row, column);
        return get_operands<MatrixTransfer>(operands, 8 * block + row).row[column];
      };
      get_operands<MatrixTransfer>(operands, lane).fragment[block] =
          get_element(lane / 4, lane % 4 * 2) | get_element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

void store_matrices(void* const* operands) {
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    for (int block = 0; block < 4; ++block) {
      unsigned short* row = get_operands<MatrixTransfer>(operands, 8 * block + lane / 4).row;
      memcpy(row + lane % 4 * 2, get_operands<MatrixTransfer>(operands, lane).fragment + block, 4);
    }
  }
}

// The access is attributed to the lane that supplies `row`.
unsigned short* check_matrix_row(unsigned address, bool is_write) {
  const unsigned offset = address - SHARED_BASE;
  check_alignment(get_shared_memory() + offset, 16);
  check_shared_access(offset, 16, is_write);
  return reinterpret_cast<unsigned short*>(get_shared_memory() + offset);
}

struct MmaOperands {
  float* c;
  const unsigned *a, *b;
};

template <bool BFLOAT>
void multiply_fragments(void* const* operands) {
  MatrixA a;
  unsigned short b[8][16];
  Column c[8];
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    const auto& lane_operands = get_operands<MmaOperands>(operands, lane);
    a.set_fragment<BFLOAT>(lane, lane_operands.a);
    for (int n = 0; n < 2; ++n) memcpy(&b[lane / 4][8 * n + lane % 4 * 2], lane_operands.b + n, 4);
    for (int n = 0; n < 4; ++n) get_accumulator_element(c, lane, n) = lane_operands.c[n];
  }
  for (int column = 0; column < 8; ++column) {
    accumulate_column<BFLOAT>(c[column], a, b[column], 1, 8);
  }
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    const auto& lane_operands = get_operands<MmaOperands>(operands, lane);
    for (int n = 0; n < 4; ++n) lane_operands.c[n] = get_accumulator_element(c, lane, n);
  }
}

struct DoubleMmaOperands {
  double *c, a, b;
};

// Each element of c takes four fused multiply-adds, in the order of k.
void multiply_double_fragments(void* const* operands) {
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    double* c = get_operands<DoubleMmaOperands>(operands, lane).c;
    for (int n = 0; n < 2; ++n) {
      const int row = lane / 4, column = lane % 4 * 2 + n;
      for (int k = 0; k < 4; ++k) {
        c[n] = std::fma(get_operands<DoubleMmaOperands>(operands, 4 * row + k).a,
                        get_operands<DoubleMmaOperands>(operands, 4 * column + k).b, c[n]);
      }
    }
  }
}

}  // namespace

template <bool BFLOAT>
void MatrixA::set_element(int row, int k, unsigned short half) {
  columns[k].rows[row] = convert_element<BFLOAT>(half);
  nonzero_mask |= is_nonzero(half) << k;
  nonfinite_mask |= is_nonfinite<BFLOAT>(half) << k;
}

template <bool BFLOAT>
void MatrixA::set_fragment(int lane, const unsigned* fragment) {
#pragma GCC unroll 4
  for (int n = 0; n < 4; ++n) {
    const int row = lane / 4 + n % 2 * 8, k = lane % 4 * 2 + n / 2 * 8;
    set_element<BFLOAT>(row, k, fragment[n]);
    set_element<BFLOAT>(row, k + 1, fragment[n] >> 16);
  }
}

template <bool BFLOAT>
void accumulate_column(Column& accumulators, const MatrixA& a, const unsigned short* b,
                       size_t stride, size_t block_stride) {
  const Column* a_factors[16];
  float b_factors[16];
  int term_count = 0;
#pragma GCC unroll 16
  for (int k = 0; k < 16; ++k) {
    const unsigned half = b[k / 8 * block_stride + k % 8 * stride];
    a_factors[term_count] = a.columns + k;
    b_factors[term_count] = convert_element<BFLOAT>(half);
    // Zero products are skipped, but zero times infinity or NaN is NaN.
    const unsigned mask = a.nonfinite_mask | (is_nonzero(half) ? a.nonzero_mask : 0);
    term_count += (mask >> k & 1) | is_nonfinite<BFLOAT>(half);
  }
  if constexpr (BFLOAT) {
    add_bfloat_products(accumulators, a_factors, b_factors, term_count);
  } else {
    add_products(accumulators, a_factors, b_factors, term_count);
  }
}

void ldmatrix_x4(unsigned* destination, unsigned row_address, bool transposed) {
  check_access(destination, 16, true);
  MatrixTransfer transfer = {check_matrix_row(row_address, false)};
  run_warp_operation(transposed ? load_matrices<true> : load_matrices<false>, &transfer);
  std::copy_n(transfer.fragment, 4, destination);
}

void stmatrix_x4(unsigned row_address, const unsigned* source) {
  check_access(source, 16, false);
  MatrixTransfer transfer = {check_matrix_row(row_address, true),
                             {source[0], source[1], source[2], source[3]}};
  run_warp_operation(store_matrices, &transfer);
}

void mma_m16n8k16(float* c, const unsigned* a, const unsigned* b, bool is_bfloat) {
  check_access(a, 16, false);
  check_access(b, 8, false);
  check_access(c, 16, true);
  MmaOperands operands = {c, a, b};
  run_warp_operation(is_bfloat ? multiply_fragments<true> : multiply_fragments<false>, &operands);
}

void mma_m8n8k4(double* c, double a, double b) {
  check_access(c, 16, true);
  DoubleMmaOperands operands = {c, a, b};
  run_warp_operation(multiply_double_fragments, &operands);
}

}  // namespace emulator
