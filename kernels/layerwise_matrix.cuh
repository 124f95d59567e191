// A matrix in global memory, packed so that a GEMM copies it to shared memory without conversion.
//
// The layout is (row blocks, column blocks, PARTS, 8, 8), zero-padded to whole blocks.
//
//   mixed                     one float16 part
//   float32 on tensor cores   three bfloat16 parts, whose sum is the float32 value
//   otherwise                 one part, which is the value
#pragma once
#include "block.cuh"
#if TENSOR_CORES
#include "tensor_instructions.cuh"
#endif

constexpr int PART_BYTES = 64 * (TENSOR_CORES ? 2 : sizeof(Real)), BLOCK_BYTES = PARTS * PART_BYTES;

// One row of an 8 x 8 block.
using BlockRow = RealVector<8>;

DEVICE constexpr int ceil_div(int dividend, int divisor = 8) {
  return (dividend + divisor - 1) / divisor;
}

// Loads up to `element_count` values from `source`, and pads with zeros.
DEVICE BlockRow load_block_row(const Real* source, int element_count) {
  if (element_count >= 8 && Index(source) % 16 == 0) return load_vector<8>(source);
  BlockRow block_row;
#pragma unroll
  for (int k = 0; k < 8; ++k) block_row.data[k] = k < element_count ? source[k] : 0;
  return block_row;
}

#if TENSOR_CORES

// Rounds two values to part number `part`, and leaves the residuals in `pair` for the next part.
DEVICE unsigned split_pair(float* pair, int part) {
  if constexpr (MIXED) return pack_half2(pair[0], pair[1]);
  const unsigned word =
      part ? pack_bfloat2(pair[0], pair[1]) : pack_bfloat2<true>(pair[0], pair[1]);
  pair[0] -= __uint_as_float(word << 16);
  pair[1] -= __uint_as_float(word & 0xFFFF0000);
  return word;
}

DEVICE RealVector<2> unpack_pair(unsigned word) {
  RealVector<2> pair{{__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)}};
  if constexpr (MIXED) unpack_half2(word, pair.data[0], pair.data[1]);
  return pair;
}

#endif

struct Matrix {
  using Words = AlignedVector<unsigned, 4>;

  char* base;
  int row_blocks, column_blocks;

  DEVICE Matrix(char* base, int row_count, int column_count)
      : base(base), row_blocks(ceil_div(row_count)), column_blocks(ceil_div(column_count)) {}

  DEVICE char* get_block_pointer(int row_block, int column_block) const {
    return base + Index(row_block * column_blocks + column_block) * BLOCK_BYTES;
  }

  DEVICE char* get_row_pointer(unsigned row, int column_block) const {
    return get_block_pointer(row / 8, column_block) + row % 8 * (PART_BYTES / 8);
  }

#if TENSOR_CORES

  DEVICE BlockRow load_row(int row, int column_block) const {
    BlockRow block_row;
#pragma unroll
    for (int part = PARTS - 1; part >= 0; --part) {
      const Words words =
          get_vector_ref<Words>(get_row_pointer(row, column_block) + part * PART_BYTES);
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const float value = unpack_pair(words.data[k / 2]).data[k % 2];
        block_row.data[k] = part == PARTS - 1 ? value : block_row.data[k] + value;
      }
    }
    return block_row;
  }

  DEVICE Real get_element(int row, unsigned column) const {
    const char* first_part = get_row_pointer(row, column / 8) + column % 8 * 2;
    float value = 0;
#pragma unroll
    for (int part = PARTS - 1; part >= 0; --part) {
      value += unpack_pair(get_vector_ref<unsigned short>(first_part + part * PART_BYTES)).data[0];
    }
    return value;
  }

  DEVICE void store_row(int row, int column_block, BlockRow block_row,
                        int part_count = PARTS) const {
#pragma unroll
    for (int part = 0; part < PARTS && part < part_count; ++part) {
      Words words;
#pragma unroll
      for (int k = 0; k < 4; ++k) words.data[k] = split_pair(block_row.data + 2 * k, part);
      get_vector_ref<Words>(get_row_pointer(row, column_block) + part * PART_BYTES) = words;
    }
  }

#else

  DEVICE BlockRow load_row(int row, int column_block) const {
    return get_vector_ref<BlockRow>(get_row_pointer(row, column_block));
  }

  DEVICE Real get_element(int row, unsigned column) const {
    return reinterpret_cast<const Real*>(get_row_pointer(row, column / 8))[column % 8];
  }

  DEVICE void store_row(int row, int column_block, BlockRow block_row, int = PARTS) const {
    get_vector_ref<BlockRow>(get_row_pointer(row, column_block)) = block_row;
  }

#endif
};
