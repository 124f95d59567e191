// Maps each position of a member's pass to a dataset row. The shuffle is computed on the device and
// matches bpgpu/optim/shuffle.py, so a mini-batch needs no index list from the host.
#pragma once
#include "common.cuh"

constexpr Index NO_ROW = -1;

// Rows `offset`, `offset` + 1, ..., or if `is_indexed`, the entries of `row_indices` from `offset`.
struct Span {
  Index offset, row_count, is_indexed;
};

// A member's training and validation rows. With MPI, lower ranks hold `rank_offset` of the
// `global_row_count` training rows.
struct Split {
  Span spans[2];
  Index rank_offset, global_row_count, mask, shift;
};

DEVICE Index permute_index(Key index, Key key, const Split& split) {
  do {
    Key round_key = key;
    for (int round = 0; round < SHUFFLE_ROUNDS; ++round) {
      index = (index * SHUFFLE_MULTIPLIER + (round_key ^ (round_key >> 32))) & split.mask;
      index ^= index >> split.shift;
      round_key = round_key * SHUFFLE_MULTIPLIER + SHUFFLE_INCREMENT;
    }
  } while (index >= Key(split.global_row_count));
  return index;
}

// Samples all rows of one subset or, if `batch_size` > 0, one mini-batch.
struct RowSampler {
  const Index* splits;
  const Index* row_indices;
  const Key* shuffle_keys;
  Index member, batch, batch_size;
  int subset;

  DEVICE const Split& get_split() const { return reinterpret_cast<const Split*>(splits)[member]; }

  // The result is negative for a mini-batch beyond the member's last.
  DEVICE Index count_positions() const {
    return batch_size ? constexpr_min(batch_size, get_split().global_row_count - batch * batch_size)
                      : get_split().spans[subset].row_count;
  }

  DEVICE Index get_row(Index position) const {
    if (position >= count_positions()) return NO_ROW;
    const Span& span = get_split().spans[subset];
    if (batch_size) {
      position = permute_index(batch * batch_size + position, shuffle_keys[member], get_split()) -
                 get_split().rank_offset;
      if (position < 0 || position >= span.row_count) return NO_ROW;
    }
    return span.is_indexed ? row_indices[span.offset + position] : span.offset + position;
  }
};

DEVICE Real get_sample_weight(Index row, const Real* sample_weights) {
  return row == NO_ROW ? 0 : sample_weights ? sample_weights[row] : 1;
}
