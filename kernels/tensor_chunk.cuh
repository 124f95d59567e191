// A block's loop over a chunk of tiles, and the forward sweep up to the top segment.
#pragma once
#include "tensor_forward.cuh"

// Returns the number of tiles that this block owns in a pass: every gridDim.x-th.
DEVICE int count_block_tiles(Index position_count) {
  const Index remaining = (position_count + TILE_SAMPLES - 1) / TILE_SAMPLES - read_block_index().x;
  return remaining > 0 ? (remaining - 1) / gridDim.x + 1 : 0;
}

// Returns this block's index among the blocks of all members. It and the addresses derived from it
// are recomputed at each use, so that they occupy no registers in between.
DEVICE Index get_global_block_index() {
  return Index(read_block_index().y) * gridDim.x + read_block_index().x;
}

// The arguments of the same names of the tensor-core kernels.
struct ChunkArrays {
  const float* __restrict__ inputs;
  const float* __restrict__ params;
  char* workspaces;
  Index chunk_tiles;
};

// `tile_count` of the block's tiles, starting at `first_tile`. find_row(position) returns the row
// at a position of the pass, or NO_ROW. If `is_contiguous`, most tiles need no lookup.
template <class FindRow>
struct Chunk : ChunkArrays {
  FindRow find_row;
  bool is_contiguous;
  int first_tile, tile_count;

  // Evaluated at each use, because a predicate that stayed live throughout would be spilled.
  DEVICE bool has_previous_chunk() const {
    unsigned tile_index = first_tile;
    fence_register(tile_index);
    return tile_index > 0;
  }

  DEVICE Checkpoint get_checkpoint(int tile) const {
    // A checkpoint is at least 2 KiB, so no GPU holds 2^32 of them and a 32-bit index suffices.
    const unsigned index = unsigned(get_global_block_index()) * unsigned(chunk_tiles) + tile;
    return {workspaces + Key(index) * (CHECKPOINT_WORDS * BLOCK_THREADS * 4)};
  }

  // Loads the Stage `Layers`. For each tile, calls visit(tile, rows, fragment) with the stage's
  // input, and then finish_tile(). Inputs are prefetched to L2 one tile ahead, together with
  // prefetch_extra(tile, lane_row). Narrow inputs are loaded to registers during finish_tile().
  template <class Layers, class Prefetch, class Visitor, class Finish>
  DEVICE void for_each_tile(RangeCheck& range_check, Prefetch prefetch_extra, Visitor visit,
                            Finish finish_tile) const {
    constexpr int INPUT = Layers::INPUT;
    Index lane_row = NO_ROW;
    const auto prepare_tile = [&](int tile) {
      if (tile == tile_count) {
        lane_row = NO_ROW;
        return;
      }
      if (is_contiguous && 0 < tile && tile < tile_count - 1) {
        lane_row += gridDim.x * TILE_SAMPLES;
      } else {
        const Index tile_start =
            (Index(first_tile + tile) * gridDim.x + read_block_index().x) * TILE_SAMPLES;
        lane_row = find_row(tile_start + TileRows::get_lookup_position());
      }
      if constexpr (INPUT == 0) {
        prefetch_row<INPUT_COUNT>(inputs, lane_row);
      } else {
        get_checkpoint(tile).template prefetch_fragment<INPUT>();
      }
      prefetch_extra(tile, lane_row);
    };
    if (tile_count == 0) return;
    prepare_tile(0);
    load_layers<Layers>(params + Index(read_block_index().y) * PARAMETER_COUNT, range_check);
    if constexpr (INPUT == 0 && INPUT_COUNT <= 32) {
#pragma unroll 1
      for (int tile = 0;; ++tile) {
        const TileRows rows(lane_row);
        const RowElements<INPUT_COUNT> elements(inputs, rows);
        if (tile > 0) finish_tile();
        if (tile == tile_count) break;
        prepare_tile(tile + 1);
        visit(tile, rows, convert_inputs(elements, range_check));
      }
    } else {
#pragma unroll 1
      for (int tile = 0; tile < tile_count; ++tile) {
        const TileRows rows(lane_row);
        if constexpr (INPUT == 0) {
          const RowElements<INPUT_COUNT> elements(inputs, rows);
          prepare_tile(tile + 1);
          visit(tile, rows, convert_inputs(elements, range_check));
        } else {
          const auto fragment =
              get_checkpoint(tile).template load_fragment<INPUT>(Checkpoint::ACTIVATIONS_OR_DELTAS);
          prepare_tile(tile + 1);
          visit(tile, rows, fragment);
        }
        finish_tile();
      }
    }
  }

  // Checkpoints the input of every segment but the first.
  DEVICE void run_sweeps(RangeCheck& range_check) const {
    static_for<0, SWEEP_COUNT>([&](auto index) {
      using Layers = Sweep<decltype(index)::VALUE>;
      const auto visit = [&](int tile, const TileRows& rows,
                             LayerFragment<Layers::BOTTOM> activations) {
        run_forward_sweep<Layers::BOTTOM, Layers::TOP>(activations, get_checkpoint(tile), rows,
                                                       range_check);
      };
      for_each_tile<Layers>(range_check, [](int, Index) {}, visit, [] {});
    });
  }
};

template <class FindRow>
Chunk(ChunkArrays, FindRow, bool, int, int) -> Chunk<FindRow>;
