// The three GEMMs of the layer-wise path, each with a fused epilogue:
//
//   forward_layer    x[l] = f(W[l] x[l-1] + b[l])
//   backward_layer   delta[l] = f'(y[l]) W[l+1]^T delta[l+1]
//   sum_gradients    G[l] = sum over samples of delta[l] x[l-1]^T, for all layers in one launch
//
// The arrays and grids are those of layerwise.cu, with matrices packed as in layerwise_matrix.cuh.
// A block owns one tile of a result. In an epilogue, a thread owns 8 columns of some of its rows,
// or one column in sum_gradients.
#include "layerwise_chunk.cuh"
#include "layerwise_gemm.cuh"

// Calls function(kind) with `kind` as a compile-time constant, which hoists the activation switch
// out of the loop over a row's elements.
template <class Function>
DEVICE void dispatch_activation(int kind, Function function) {
#pragma unroll
  for (int constant_kind = 0; constant_kind < ACTIVATION_COUNT; ++constant_kind) {
    if (constant_kind == kind) function(constant_kind);
  }
}

// The output layer's pre-activations are stored unpacked, for layerwise.cu.
KERNEL __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
    forward_layer(const Index* __restrict__ layer_table, char* workspaces, char* shared_inputs,
                  const double* __restrict__ step_parameters, Index first_member,
                  Index sample_count, const Real* __restrict__ params, Index layer,
                  Index needs_gradient) {
  const Chunk chunk(layer_table, workspaces, shared_inputs, sample_count);
  if (!chunk.is_active(step_parameters, first_member)) return;
  const int unit_count = chunk.get_unit_count(layer), fan_in = chunk.get_unit_count(layer - 1);
  const Real* biases = params + (first_member + blockIdx.y) * chunk.header.parameter_count +
                       chunk.layers[layer].params_offset + unit_count * fan_in;
  const Tile tile = Tile::from_index(blockIdx.x, unit_count);
  const int block = tile.get_column_block(), remaining_units = unit_count - 8 * block;
  const BlockRow thread_biases = load_block_row(biases + 8 * block, remaining_units);
  tile.compute_gemm<false, false>(chunk.get_activations(layer - 1), chunk.get_weights(layer), 0,
                                  fan_in);

  const Matrix activations = chunk.get_activations(layer);
  const Matrix derivatives = chunk.get_derivatives(layer);
  const auto load_tile_row = [&](int row) { return tile.load_row(row); };
  if (layer == chunk.header.last_layer) {
    Real* preactivations = chunk.get_preactivations(0) + 8 * block;
    return tile.for_each_row(activations, load_tile_row, [&](int row, const BlockRow& block_row) {
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (k < remaining_units) {
          preactivations[Index(row) * unit_count + k] = block_row.data[k] + thread_biases.data[k];
        }
      }
    });
  }
  dispatch_activation(chunk.layers[layer].activation_kind, [&](int kind) {
    tile.for_each_row(activations, load_tile_row, [&](int row, BlockRow block_row) {
      BlockRow row_derivatives;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const Activation activation =
            apply_activation(kind, block_row.data[k] + thread_biases.data[k]);
        block_row.data[k] = k < remaining_units ? activation.value : 0;
        row_derivatives.data[k] = activation.derivative;
      }
      activations.store_row(row, block, block_row);
      if (stores_derivative(kind) && needs_gradient)
        derivatives.store_row(row, block, row_derivatives);
    });
  });
}

// If `use_fast_prop`, this also applies the FAST-Prop increment: x += fp delta / w.
KERNEL __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
    backward_layer(const Index* __restrict__ layer_table, char* workspaces,
                   const double* __restrict__ step_parameters, Index first_member,
                   Index sample_count, const Real* __restrict__ sample_weights,
                   const Index* __restrict__ splits, const Index* __restrict__ row_indices,
                   const Key* __restrict__ shuffle_keys, const Index* __restrict__ batch_offset,
                   Index batch, Index batch_size, Index start_index, float* scales, Index layer,
                   Index use_fast_prop) {
  const Chunk chunk(layer_table, workspaces, nullptr, sample_count);
  if (!chunk.is_active(step_parameters, first_member)) return;
  const int kind = chunk.layers[layer].activation_kind;
  const int next_unit_count = chunk.get_unit_count(layer + 1);
  const Matrix activations = chunk.get_activations(layer), deltas = chunk.get_deltas(layer);
  const Matrix derivative_source =
      stores_derivative(kind) ? chunk.get_derivatives(layer) : activations;
  const Tile tile = Tile::from_index(blockIdx.x, chunk.get_unit_count(layer));
  const int block = tile.get_column_block();
  const auto get_source_pointer = [&](int row) {
    return derivative_source.get_block_pointer(row / 8, block);
  };
  tile.for_each_row(derivative_source, get_source_pointer, [&](int row, const char* address) {
    if (row % 8 * 128 < BLOCK_BYTES) prefetch_l2(address + row % 8 * 128);
  });
  tile.compute_gemm<false, true>(chunk.get_deltas(layer + 1), chunk.get_weights(layer + 1), 0,
                                 next_unit_count);

  Real inverse_scale = 1, factor = 1, amax = 0;
  if constexpr (MIXED) {
    const Scale& next_scale = chunk.get_scale(scales, layer + 1);
    // Below the smallest normal float16, rounding can double a value.
    const float delta_amax = fmax(next_scale.delta_amax, next_scale.inverse_scale * 0x1p-14f);
    inverse_scale = Scale::choose_inverse_scale(
        delta_amax * fmax(next_scale.weight_amax, 0x1p-14f) * next_unit_count);
    factor = next_scale.inverse_scale / inverse_scale;
  }
  const auto load_source_row = [&](int row) { return derivative_source.load_row(row, block); };
  tile.for_each_row<ceil_div(TILE_COLUMNS, 64)>(
      deltas, load_source_row, [&](int row, const BlockRow& source_row) {
        BlockRow block_row = tile.load_row(row);
        dispatch_activation(kind, [&](int constant_kind) {
#pragma unroll
          for (int k = 0; k < 8; ++k) {
            block_row.data[k] *=
                factor * (stores_derivative(constant_kind)
                              ? source_row.data[k]
                              : compute_derivative_from_output(constant_kind, source_row.data[k]));
          }
        });
        deltas.store_row(row, block, block_row);
        amax = compute_amax(block_row, amax);
      });
  if (use_fast_prop) {
    const ChunkRows rows(splits, row_indices, shuffle_keys, batch_offset, first_member, batch,
                         batch_size, TRAINING, start_index);
    const StepParameters member_settings{step_parameters, chunk.header.member_count,
                                         first_member + blockIdx.y};
    const auto load_delta_row = [&](int row) { return deltas.load_row(row, block); };
    tile.for_each_row(deltas, load_delta_row, [&](int row, const BlockRow& block_row) {
      const Real weight = get_sample_weight(rows.find_row(chunk, row), sample_weights);
      const Real fast_prop_factor = compute_fast_prop_factor(member_settings[FAST_PROP], weight);
      BlockRow adjusted_activations = activations.load_row(row, block);
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        adjusted_activations.data[k] += fast_prop_factor * (inverse_scale * block_row.data[k]);
      }
      activations.store_row(row, block, adjusted_activations);
    });
  }
  if constexpr (MIXED) {
    Scale& scale = chunk.get_scale(scales, layer);
    if (blockIdx.x == 0 && threadIdx.x == 0) scale.inverse_scale = inverse_scale;
    update_amax(&scale.delta_amax, inverse_scale * amax);
  }
}

// Reduces the metric sums of samples [`begin`, `end`), and resets the amax values for the next
// chunk.
DEVICE void reduce_metric_sums(const Chunk& chunk, int begin, int end, int subset,
                               Real* metric_sums, float* scales) {
  Real thread_sums[METRIC_COUNT] = {};
  const int samples_per_block = chunk.header.samples_per_loss_block;
  for (int block = begin / samples_per_block + threadIdx.x; block * samples_per_block < end;
       block += BLOCK_THREADS) {
#pragma unroll
    for (int metric = 0; metric < METRIC_COUNT; ++metric) {
      thread_sums[metric] += chunk.get_metric_sums(block)[metric];
    }
  }
  flush_metric_sums(thread_sums, get_shared_pointer<double>(0), metric_sums + subset * METRIC_COUNT,
                    false);
  if (threadIdx.x < METRIC_COUNT) metric_sums[(1 - subset) * METRIC_COUNT + threadIdx.x] = 0;
  if (!MIXED || !scales || begin > 0) return;
  for (int layer = threadIdx.x; layer <= chunk.header.last_layer; layer += BLOCK_THREADS) {
    Scale& scale = chunk.get_scale(scales, layer);
    scale.delta_amax = scale.weight_amax = 0;
  }
}

// Split-K: each slice of `slice_length` samples writes one row of `slice_sums`, which is (members,
// slices, pitch) and is reduced in update.cu. A slice has `blocks_per_slice` blocks: the tiles of
// each layer in a training pass, and a last block for the metric sums.
KERNEL __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
    sum_gradients(const Index* __restrict__ layer_table, char* workspaces, char* shared_inputs,
                  const double* __restrict__ step_parameters, Index first_member,
                  Index sample_count, Real* __restrict__ slice_sums, Index pitch,
                  Index slice_length, Index blocks_per_slice, Index subset, float* scales) {
  const Chunk chunk(layer_table, workspaces, shared_inputs, sample_count);
  if (!chunk.is_active(step_parameters, first_member)) return;
  const unsigned slice = blockIdx.x / unsigned(blocks_per_slice);
  const int begin = slice * slice_length, end = constexpr_min(begin + slice_length, sample_count);
  Real* slice_gradients =
      slice_sums +
      ((first_member + blockIdx.y) * (gridDim.x / unsigned(blocks_per_slice)) + slice) * pitch;
  int index = blockIdx.x % unsigned(blocks_per_slice), layer = 1;
  if (index == blocks_per_slice - 1) {
    return reduce_metric_sums(chunk, begin, end, subset,
                              slice_gradients + chunk.header.parameter_count, scales);
  }
  for (;; ++layer) {
    const int tile_count = ceil_div(chunk.get_unit_count(layer), TILE_ROWS) *
                           ceil_div(chunk.get_unit_count(layer - 1), TILE_COLUMNS);
    if (index < tile_count) break;
    index -= tile_count;
  }
  const int unit_count = chunk.get_unit_count(layer), fan_in = chunk.get_unit_count(layer - 1);
  const Tile tile = Tile::from_index(index, fan_in);
  const bool has_biases = tile.first_column == 0;
  tile.compute_gemm<true, true, count_terms(WGRAD_PARTS)>(
      chunk.get_deltas(layer), chunk.get_activations(layer - 1), begin, end, has_biases);

  const Real inverse_scale = MIXED ? chunk.get_scale(scales, layer).inverse_scale : 1;
  slice_gradients += chunk.layers[layer].params_offset;
  tile.store_elements(slice_gradients, unit_count, fan_in, false,
                      [&](Real sum, Real) { return inverse_scale * sum; });
  const int unit = tile.first_row + threadIdx.x;
  if (has_biases && threadIdx.x < TILE_ROWS && unit < unit_count) {
    slice_gradients[unit_count * fan_in + unit] =
        inverse_scale * *get_tile_pointer(threadIdx.x, TILE_COLUMNS);
  }
}
