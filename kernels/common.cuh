// Types and helper functions for all kernels. Upper-case names that no file here defines are
// constants that the host prepends to the source: see bpgpu/backends/cuda/source.py.
#pragma once
#include "intrinsics.cuh"

using Real = REAL;
using Index = long long;
using Key = unsigned long long;

constexpr unsigned WARP_SIZE = 32;

template <class T>
DEVICE constexpr T constexpr_min(T a, T b) {
  return a < b ? a : b;
}

DEVICE double compute_exp(double y) { return exp(y); }
DEVICE double compute_reciprocal(double y) { return 1 / y; }

// N contiguous elements, aligned so that one instruction loads or stores each 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) AlignedVector {
  T data[N];
};

template <int N>
using RealVector = AlignedVector<Real, N>;

template <int N>
DEVICE RealVector<N> load_vector(const Real* source) {
  return get_vector_ref<RealVector<N>>(source);
}

template <int N>
DEVICE void store_vector(Real* destination, const RealVector<N>& values) {
  get_vector_ref<RealVector<N>>(destination) = values;
}

// Sums `value` over each aligned group of LANE_COUNT lanes, and returns the sum to every lane of
// the group. All lanes of the warp must call.
template <int LANE_COUNT, class T>
DEVICE T warp_reduce_sum(T value) {
#pragma unroll
  for (int mask = LANE_COUNT / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

template <int LANE_COUNT>
DEVICE Real warp_reduce_max(Real value) {
#pragma unroll
  for (int mask = LANE_COUNT / 2; mask > 0; mask /= 2) {
    value = fmax(value, shuffle_xor(value, mask));
  }
  return value;
}

// One member's column of the (rows, members) table of hyperparameters and flags.
struct StepParameters {
  const double* table;
  Index members, member;

  DEVICE double operator[](int row) const { return table[row * members + member]; }
};

// Returns fp / w, the factor that converts a weighted delta to the FAST-Prop increment of the
// unit's activation.
DEVICE Real compute_fast_prop_factor(Real fast_prop, Real weight) {
  return weight > Real(1e-36) ? fast_prop * compute_reciprocal(weight) : 0;
}
