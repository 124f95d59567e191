// Range checks and loss scaling that keep operands within the range of float16.
#pragma once
#include "tensor_fragment.cuh"

// Split operands have a fixed scale, so they have float32 accuracy only between MIN_AMAX and 65,504
// / OPERAND_SCALE. A block that finds values outside that range sets its fallback flag, and the FMA
// kernel recomputes its tiles.
//
// Overflow makes every output NaN and is detected there. For underflow, each input column and each
// layer's weights have a bit: their amax (maximum absolute value) over the block must be 0 or at
// least MIN_AMAX. Each hidden layer's activations must reach MIN_AMAX; 0 is not accepted. Mixed
// precision has no range check.
struct RangeCheck {
  static constexpr float MIN_AMAX = 1.0f / 256;
  // The first bit of each group. An input bit refers to one of this thread's columns.
  enum Bit { FAILURE, ACTIVATIONS = 0, WEIGHTS = LAST_LAYER, INPUT_COLUMNS = 2 * LAST_LAYER + 1 };
  static constexpr int BIT_COUNT = INPUT_COLUMNS + 2 * LayerShape<0>::BLOCKS;
  static constexpr int WORDS = (BIT_COUNT + 31) / 32;

  unsigned nonzero[WORDS] = {}, sufficient[WORDS] = {};

  // Returns the mask of the bits of `word` whose overall index is below `end`.
  static DEVICE constexpr unsigned get_mask_below(int end, int word) {
    return end >= 32 * (word + 1) ? ~0u : end > 32 * word ? (1u << end % 32) - 1 : 0;
  }

  // Whether bits [`begin`, `end`) need no further observations from this thread.
  DEVICE bool is_satisfied(int begin, int end) const {
    unsigned missing = 0;
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      missing |= get_mask_below(end, word) & ~get_mask_below(begin, word) & ~sufficient[word];
    }
    return PARTS == 1 || !missing;
  }

  DEVICE void observe_amax(int bit, float amax) {
    if (amax > 0) nonzero[bit / 32] |= 1u << bit % 32;
    if (amax >= MIN_AMAX) sufficient[bit / 32] |= 1u << bit % 32;
  }

  DEVICE void require(bool condition) { nonzero[0] |= !condition << FAILURE; }
  DEVICE void require_finite(float value) { require(fabs(value) <= 3.4028235e38f); }

  // All threads of the block must call. If `accumulate`, a flag that is already set stays set.
  DEVICE void write_fallback_flag(bool* needs_fallback, bool accumulate) const {
    if constexpr (PARTS == 1) return;
    const unsigned thread = read_thread_index();
    unsigned* masks = get_shared_pointer<unsigned>(RANGE_MASKS_OFFSET);
#pragma unroll
    for (int index = 0; index < 2 * WORDS; ++index) {
      unsigned mask = index % 2 ? sufficient[index / 2] : nonzero[index / 2];
      for (int lane_mask = 1; lane_mask < WARP_SIZE; lane_mask *= 2) {
        // Only lanes that are a multiple of 4 apart have the same input columns.
        const unsigned common = lane_mask < 4 ? get_mask_below(INPUT_COLUMNS, index / 2) : ~0u;
        mask |= shuffle_xor(mask, lane_mask) & common;
      }
      if (thread % WARP_SIZE < 4) {
        masks[(index * WARP_COUNT + thread / WARP_SIZE) * 4 + thread % 4] = mask;
      }
    }
    __syncthreads();
    if (thread >= WARP_SIZE) return;
    unsigned failures = 0;
    for (int word = 0; word < WORDS; ++word) {
      unsigned any_nonzero = 0, any_sufficient = 0;
      for (int warp = 0; warp < WARP_COUNT; ++warp) {
        any_nonzero |= masks[(2 * word * WARP_COUNT + warp) * 4 + thread % 4];
        any_sufficient |= masks[((2 * word + 1) * WARP_COUNT + warp) * 4 + thread % 4];
      }
      failures |= any_nonzero & ~any_sufficient;
    }
    failures = redux_max(failures);
    if (thread == 0) *needs_fallback = failures > 0 || (accumulate && *needs_fallback);
  }
};

// Loss scaling. Deltas can have any magnitude, and shrink from layer to layer. Each layer's deltas
// in a tile are therefore multiplied by the power of two that maps a bound on their amax into
// [2^14, 2^15). Every thread calls store_warp_amax, then a barrier, then compute_scale_factor.
struct DeltaScale {
  // No barrier separates reading the output amax from storing the next one, so they use two slots.
  enum Slot { HIDDEN_AMAX, OUTPUT_AMAX };

  float inverse_scale;  // the unscaled value of a stored 1

  // Hidden deltas are sums of float16 products, so their squares cannot overflow, and a norm needs
  // cheaper instructions than a maximum.
  template <Slot SLOT, int COUNT>
  static DEVICE void store_warp_amax(const float (&deltas)[COUNT]) {
    float amax_values[4] = {};
#pragma unroll
    for (int index = 0; index < COUNT; ++index) {
      float& amax = amax_values[index % 4];
      const float delta = deltas[index];
      amax = SLOT == HIDDEN_AMAX ? fma(delta, delta, amax) : fmax(amax, fabs(delta));
    }
    const float amax =
        fmax(fmax(amax_values[0], amax_values[1]), fmax(amax_values[2], amax_values[3]));
    const unsigned bits = redux_max(__float_as_uint(amax));
    if (get_thread_index() % WARP_SIZE == 0) {
      get_shared_pointer<unsigned>(
          AMAX_OFFSET)[SLOT * WARP_COUNT + get_thread_index() / WARP_SIZE] = bits;
    }
  }

  // Returns the scale factor for the deltas whose amax is in `slot`, and divides `inverse_scale` by
  // it.
  DEVICE float compute_scale_factor(Slot slot, RangeCheck& range_check) {
    const RealVector<WARP_COUNT> amax_values =
        load_vector<WARP_COUNT>(get_shared_pointer<float>(AMAX_OFFSET) + slot * WARP_COUNT);
    float amax = amax_values.data[0];
#pragma unroll
    for (int warp = 1; warp < WARP_COUNT; ++warp) amax = fmax(amax, amax_values.data[warp]);
    const int exponent = int(__float_as_uint(amax) >> 23) - 127;
    const int scale_exponent =
        constexpr_min(14 - (slot == HIDDEN_AMAX ? exponent >> 1 : exponent), 126);
    inverse_scale *= __uint_as_float((127 - scale_exponent) << 23);
    range_check.require(amax == 0 || inverse_scale > 1e-32f);
    return __uint_as_float((127 + scale_exponent) << 23);
  }
};
