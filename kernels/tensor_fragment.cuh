// A layer's activations or deltas for one tile, in registers, and their copies in memory.
//
// With g = lane / 4 and t = lane % 4, a thread's pair i is row g + 8 (i % 2) of its warp's 16 rows,
// at columns 8 (i / 2) + 2 t and the next. This is both the accumulator layout and the A operand
// layout of the MMA, so one layer's output is the next layer's input with no data movement.
//
// In float32 (PARTS == 2) a value is the sum of two float16 parts, with 22 significant bits.
#pragma once
#include "tensor_plan.cuh"

// Scales weights and activations so that their low parts do not underflow in float16.
constexpr float OPERAND_SCALE = PARTS == 2 ? 128 : 1;

DEVICE unsigned get_pair_row(unsigned thread, int pair) {
  return thread / WARP_SIZE * 16 + thread % WARP_SIZE / 4 + pair % 2 * 8;
}

DEVICE unsigned get_pair_column(unsigned thread, int pair) { return pair / 2 * 8 + thread % 4 * 2; }

// Returns the address in `row` of the first element of this thread's `pair`.
template <class T>
DEVICE T* get_column_pointer(T* row, int pair) {
  return row + make_opaque(get_pair_column(get_thread_index(), 0)) + get_pair_column(0, pair);
}

// Whether `element` (0 or 1) of `pair` is in a column below COUNT. For most pairs the result is a
// compile-time constant.
template <int COUNT>
DEVICE bool has_column(unsigned thread, int pair, int element) {
  const int first_column = pair / 2 * 8 + element;
  return first_column + 6 < COUNT ||
         (first_column < COUNT && first_column + int(thread % 4 * 2) < COUNT);
}

// Pairs from index PAIRS on are zero padding, to a multiple of 16 columns.
template <int BLOCKS>
struct Fragment {
  static constexpr int PAIRS = 2 * BLOCKS, WORDS = (PAIRS + 3) / 4 * 4;

  unsigned part_words[PARTS][WORDS] = {};

  DEVICE void set_pair(int pair, float value0, float value1) {
    part_words[0][pair] = pack_half2(value0, value1);
    if constexpr (PARTS == 2) {
      float rounded[2];
      unpack_half2(part_words[0][pair], rounded[0], rounded[1]);
      part_words[PARTS - 1][pair] = pack_half2(value0 - rounded[0], value1 - rounded[1]);
    }
  }

  DEVICE RealVector<2> get_pair(int pair) const {
    RealVector<2> high, low;
    unpack_half2(part_words[0][pair], high.data[0], high.data[1]);
    if constexpr (PARTS == 1) return high;
    unpack_half2(part_words[PARTS - 1][pair], low.data[0], low.data[1]);
    return {{high.data[0] + low.data[0], high.data[1] + low.data[1]}};
  }
};

template <int L>
using LayerFragment = Fragment<LayerShape<L>::BLOCKS>;

template <int COUNT, class T>
DEVICE void fence_registers(T* values) {
#pragma unroll
  for (int index = 0; index < COUNT; ++index) fence_register(values[index]);
}

template <int BLOCKS>
DEVICE void fence_fragment(Fragment<BLOCKS>& fragment) {
#pragma unroll
  for (auto& part : fragment.part_words) fence_registers<Fragment<BLOCKS>::WORDS>(part);
}

// In shared memory, a column block is TILE_SAMPLES rows of 16 bytes. Each part holds the layer's
// blocks and then a constant block, whose product with the deltas is the bias gradient.
constexpr int COLUMN_BLOCK_BYTES = 16 * TILE_SAMPLES;

DEVICE constexpr int get_part_bytes(int block_count) {
  return (block_count + 1) * COLUMN_BLOCK_BYTES;
}

DEVICE unsigned* get_pair_pointer(int offset, int pair) {
  char* thread_base = get_shared_pointer<char>(
      make_opaque(get_thread_index() / WARP_SIZE * 256 + get_thread_index() % WARP_SIZE * 4));
  return reinterpret_cast<unsigned*>(thread_base +
                                     (offset + pair / 2 * COLUMN_BLOCK_BYTES + pair % 2 * 128));
}

// Returns the shared-memory address of a lane-dependent byte `offset`.
DEVICE unsigned get_lane_address(unsigned offset) {
  return make_opaque(get_shared_address(get_shared_pointer<char>(0)) + offset);
}

// Returns this lane's ldmatrix or stmatrix address for the four pairs that start at `pair`.
DEVICE unsigned get_row_address(int offset, int pair) {
  const unsigned lane = get_thread_index() % WARP_SIZE;
  const unsigned lane_offset =
      get_thread_index() / WARP_SIZE * 256 + lane / 16 * COLUMN_BLOCK_BYTES + lane % 16 * 16;
  return get_lane_address(lane_offset) + (offset + pair / 2 * COLUMN_BLOCK_BYTES);
}

// A thread loads only what it stored, so no barrier is needed between the store and the load.
template <bool STORE, int BLOCKS>
DEVICE void copy_shared(int offset, Fragment<BLOCKS>& fragment, int part_count = PARTS) {
  constexpr int MATRIX_PAIRS = WGMMA ? BLOCKS / 2 * 4 : 0;
#pragma unroll
  for (int part = 0; part < part_count; ++part, offset += get_part_bytes(BLOCKS)) {
    unsigned* words = fragment.part_words[part];
#if WGMMA
#pragma unroll
    for (int pair = 0; pair < MATRIX_PAIRS; pair += 4) {
      const unsigned row = get_row_address(offset, pair);
      STORE ? stmatrix_x4(row, words + pair) : ldmatrix_x4<false>(words + pair, row);
    }
#endif
#pragma unroll
    for (int pair = MATRIX_PAIRS; pair < 2 * BLOCKS; ++pair) {
      STORE ? *get_pair_pointer(offset, pair) = words[pair]
            : words[pair] = *get_pair_pointer(offset, pair);
    }
  }
}

template <int BLOCKS>
DEVICE void store_shared(int offset, Fragment<BLOCKS> fragment) {
  copy_shared<true>(offset, fragment);
}

template <int L>
DEVICE LayerFragment<L> load_shared(int offset, int part_count = PARTS) {
  LayerFragment<L> fragment;
  copy_shared<false>(offset, fragment, part_count);
  return fragment;
}

// One tile's region of the block's workspace in global memory. For each layer at a segment boundary
// it holds the activations, which the deltas later overwrite, and any stored derivatives. A thread
// loads only what it stored.
struct Checkpoint {
  using Words = AlignedVector<unsigned, 4>;
  enum Slot { ACTIVATIONS_OR_DELTAS, DERIVATIVES };

  char* tile_start;

  template <int L>
  static DEVICE constexpr int get_offset(Slot slot, int word) {
    constexpr int SLOT_WORDS = PARTS * LayerFragment<L>::WORDS;
    return (LayerShape<L>::CHECKPOINT_OFFSET + slot * SLOT_WORDS + word) * BLOCK_THREADS * 4;
  }

  template <int L, bool STORE, int BLOCKS>
  DEVICE void copy_fragment(Slot slot, Fragment<BLOCKS>& fragment, int first_block = 0) const {
    constexpr int WORDS = Fragment<BLOCKS>::WORDS;
    char* thread_base = tile_start + make_opaque(get_thread_index() * sizeof(Words));
#pragma unroll
    for (int word = 0; word < PARTS * WORDS; word += 4) {
      const int stored_word =
          word / WORDS * LayerFragment<L>::WORDS + 2 * first_block + word % WORDS;
      Words& memory = get_vector_ref<Words>(thread_base + get_offset<L>(slot, stored_word));
      Words vector = STORE ? Words{} : memory;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        unsigned& fragment_word = fragment.part_words[word / WORDS][word % WORDS + k];
        STORE ? vector.data[k] = fragment_word : fragment_word = vector.data[k];
      }
      if constexpr (STORE) memory = vector;
    }
  }

  template <int L>
  DEVICE void store_fragment(Slot slot, LayerFragment<L> fragment) const {
    copy_fragment<L, true>(slot, fragment);
  }

  template <int L, int BLOCKS = LayerShape<L>::BLOCKS>
  DEVICE Fragment<BLOCKS> load_fragment(Slot slot, int first_block = 0) const {
    Fragment<BLOCKS> fragment;
    copy_fragment<L, false>(slot, fragment, first_block);
    return fragment;
  }

  template <int L, int BLOCKS = LayerShape<L>::BLOCKS>
  DEVICE void prefetch_fragment(int first_block = 0) const {
    constexpr int LINE_COUNT = Fragment<BLOCKS>::WORDS * BLOCK_THREADS / 32;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const char* base =
          tile_start +
          get_offset<L>(ACTIVATIONS_OR_DELTAS, part * LayerFragment<L>::WORDS + 2 * first_block);
#pragma unroll
      for (int begin = 0; begin < LINE_COUNT; begin += BLOCK_THREADS) {
        const int line = begin + get_thread_index();
        if (line < LINE_COUNT) prefetch_l2(base + line * 128);
      }
    }
  }
};
