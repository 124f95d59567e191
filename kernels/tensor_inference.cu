// Inference on tensor cores, the forward pass of tensor_pass.cu: x[l] = f(W[l] x[l-1] + b[l]).
//
//   inputs              (sample_count, INPUT_COUNT)
//   params              (members, PARAMETER_COUNT) weights and biases
//   outputs             (members, sample_count, OUTPUT_COUNT)
//   has_invalid_input   one flag, set if an input may be non-finite in float16. That row's outputs
//                       are NaN. In float32 the fallback kernel sets the flag.
//
// The grid, what a block and a thread own, `needs_fallback` and `workspaces` are as in
// tensor_pass.cu.
#include "tensor_chunk.cuh"

DEVICE void store_outputs(const LayerPreactivations<LAST_LAYER>& preactivations,
                          const TileRows& rows, float* outputs, bool* has_invalid_input,
                          RangeCheck& range_check) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const OutputLayer layer = get_output_layer(preactivations, row);
    if (rows.data[row] == NO_ROW) continue;
#pragma unroll
    for (int pair = row; pair < 2 * LayerShape<LAST_LAYER>::BLOCKS; pair += 2) {
      float* destination = get_column_pointer(outputs + rows.data[row] * OUTPUT_COUNT, pair);
      RealVector<2> values;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        values.data[k] = layer.compute_activation(preactivations.data[2 * pair + k]).value;
        if (OUTPUT_COUNT % 2 && has_column<OUTPUT_COUNT>(get_thread_index(), pair, k)) {
          destination[k] = values.data[k];
        }
      }
      if (OUTPUT_COUNT % 2 == 0 && has_column<OUTPUT_COUNT>(get_thread_index(), pair, 0)) {
        store_vector(destination, values);
      }
    }
    const float preactivation = preactivations.data[2 * row];
    range_check.require_finite(preactivation);
    if (PARTS == 1 && preactivation != preactivation) *has_invalid_input = true;
  }
}

KERNEL __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
    tensor_inference(const float* __restrict__ inputs, const float* __restrict__ params,
                     float* __restrict__ outputs, bool* has_invalid_input,
                     bool* __restrict__ needs_fallback, char* __restrict__ workspaces,
                     Index chunk_tiles, Index sample_count) {
  constexpr int BOTTOM = Segment<TOP_SEGMENT>::BOTTOM;
  const ChunkArrays arrays{inputs, params, workspaces, chunk_tiles};
  RangeCheck range_check;
  const auto find_row = [&](Index position) { return position < sample_count ? position : NO_ROW; };
  const auto visit = [&](int, const TileRows& rows, LayerFragment<BOTTOM> activations) {
    auto layer_inputs = run_forward<BOTTOM, LAST_LAYER - 1>(activations, false, rows, range_check);
    store_outputs(LayerPreactivations<LAST_LAYER>(layer_inputs), rows,
                  outputs + blockIdx.y * sample_count * OUTPUT_COUNT, has_invalid_input,
                  range_check);
  };
  const int block_tile_count = count_block_tiles(sample_count);
#pragma unroll 1
  for (int first_tile = 0; first_tile < block_tile_count; first_tile += chunk_tiles) {
    const Chunk chunk{arrays, find_row, true, first_tile,
                      constexpr_min<int>(chunk_tiles, block_tile_count - first_tile)};
    chunk.run_sweeps(range_check);
    chunk.template for_each_tile<Segment<TOP_SEGMENT>>(
        range_check, [](int, Index) {}, visit, [] {});
  }
  range_check.write_fallback_flag(needs_fallback + get_global_block_index(), false);
}
