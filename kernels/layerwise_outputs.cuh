// The output layer of the layer-wise path. THREADS_PER_SAMPLE threads own one sample.
#pragma once
#include "layerwise_chunk.cuh"

DEVICE int get_sample_index() {
  return (blockIdx.x * BLOCK_THREADS + threadIdx.x) / THREADS_PER_SAMPLE;
}

// Threads beyond the end of the chunk own no units. All lanes of the warp must call.
DEVICE SampleOutputs<THREADS_PER_SAMPLE> get_sample_outputs(const Chunk& chunk) {
  const Layer& layer = chunk.layers[chunk.header.last_layer];
  const int sample = get_sample_index(),
            unit_count = sample < chunk.sample_count ? layer.unit_count : 0;
  return SampleOutputs<THREADS_PER_SAMPLE>(layer.activation_kind, unit_count,
                                           threadIdx.x % THREADS_PER_SAMPLE,
                                           chunk.get_preactivations(sample));
}

// Packs get_delta(unit) for the output units that this thread owns.
template <class GetDelta>
DEVICE void store_output_deltas(const Chunk& chunk, GetDelta get_delta) {
  const int sample = get_sample_index(), unit_count = chunk.get_unit_count(chunk.header.last_layer);
  const Matrix deltas = chunk.get_deltas(chunk.header.last_layer);
  if (sample / 8 >= deltas.row_blocks) return;
  for (int block = threadIdx.x % THREADS_PER_SAMPLE; block < deltas.column_blocks;
       block += THREADS_PER_SAMPLE) {
    BlockRow block_row;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      block_row.data[k] =
          sample < chunk.sample_count && 8 * block + k < unit_count ? get_delta(8 * block + k) : 0;
    }
    deltas.store_row(sample, block, block_row);
  }
}
