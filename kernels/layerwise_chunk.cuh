// One member's arrays for a chunk of `sample_count` samples, in the layout of
// bpgpu/backends/cuda/workspace.py.
//
// The y axis of every grid indexes a group of members that starts at `first_member`. Each member of
// the group has a workspace. If all members use the same rows, they share one copy of the inputs.
#pragma once
#include "layerwise_matrix.cuh"
#include "outputs.cuh"

struct Header {
  Index member_count, last_layer, parameter_count, workspace_bytes, preactivations_offset,
      metric_sums_offset;
  Index samples_per_loss_block;  // samples per thread block of evaluate_loss
};

// `params_offset` is an index into a member's `params`. The other offsets are in bytes, in its
// workspace.
struct Layer {
  Index unit_count, activation_kind, params_offset, weights_offset, activations_offset,
      derivatives_offset, deltas_offset;
};

// Loss scaling. Deltas can have any magnitude, so in mixed precision they are stored divided by
// `inverse_scale`, a power of two. It is chosen from a bound on the deltas, which follows from the
// amax (maximum absolute value) of the next layer's deltas and weights.
struct Scale {
  float delta_amax, weight_amax, inverse_scale;

  // Returns the power of two for which `bound` is stored in [2^14, 2^15).
  static DEVICE float choose_inverse_scale(float bound) {
    return __uint_as_float(max(int(__float_as_uint(bound) >> 23 & 0xFF) - 14, 1) << 23);
  }
};

DEVICE Real compute_amax(const BlockRow& block_row, Real amax = 0) {
#pragma unroll
  for (Real value : block_row.data) amax = fmax(amax, fabs(value));
  return amax;
}

// All lanes of the warp must call. A maximum is order-independent, so the atomic is deterministic.
DEVICE void update_amax(float* global_amax, Real thread_amax) {
  const float amax = warp_reduce_max<WARP_SIZE>(thread_amax);
  if (threadIdx.x % WARP_SIZE == 0 && amax > *global_amax) {
    atomic_max(reinterpret_cast<unsigned*>(global_amax), __float_as_uint(amax));
  }
}

struct Chunk {
  const Header& header;
  const Layer* layers;
  char *workspace, *shared_inputs;
  int sample_count;

  DEVICE Chunk(const Index* layer_table, char* workspaces, char* shared_inputs, int sample_count,
               int group_index = blockIdx.y)
      : header(*reinterpret_cast<const Header*>(layer_table)),
        layers(reinterpret_cast<const Layer*>(&header + 1)),
        workspace(workspaces + group_index * header.workspace_bytes),
        shared_inputs(shared_inputs),
        sample_count(sample_count) {}

  // If `step_parameters` is null, every member is active.
  DEVICE bool is_active(const double* step_parameters, Index first_member) const {
    return !step_parameters ||
           StepParameters{step_parameters, header.member_count, first_member + blockIdx.y}[ACTIVE];
  }

  DEVICE int get_unit_count(int layer) const { return layers[layer].unit_count; }

  DEVICE Matrix get_weights(int layer) const {
    return {workspace + layers[layer].weights_offset, get_unit_count(layer),
            get_unit_count(layer - 1)};
  }

  DEVICE Matrix get_activations(int layer) const {
    const bool is_shared = layer == 0 && shared_inputs;
    return {is_shared ? shared_inputs : workspace + layers[layer].activations_offset, sample_count,
            get_unit_count(layer)};
  }

  DEVICE Matrix get_derivatives(int layer) const {
    return {workspace + layers[layer].derivatives_offset, sample_count, get_unit_count(layer)};
  }

  DEVICE Matrix get_deltas(int layer) const {
    return {workspace + layers[layer].deltas_offset, sample_count, get_unit_count(layer)};
  }

  // Returns one sample's output pre-activations, which are not packed.
  DEVICE Real* get_preactivations(int sample) const {
    Real* preactivations = reinterpret_cast<Real*>(workspace + header.preactivations_offset);
    return preactivations + Index(sample) * get_unit_count(header.last_layer);
  }

  // Returns the METRIC_COUNT metric sums of one block of evaluate_loss.
  DEVICE Real* get_metric_sums(int block) const {
    return reinterpret_cast<Real*>(workspace + header.metric_sums_offset) + block * METRIC_COUNT;
  }

  DEVICE Scale& get_scale(float* scales, int layer) const {
    return reinterpret_cast<Scale*>(scales)[blockIdx.y * (header.last_layer + 1) + layer];
  }
};

// The chunk's rows: positions `start_index`, `start_index` + 1, ... of one member's pass. A CUDA
// graph captures `batch` by value, so the host advances `*batch_offset`, which is added to it,
// between replays.
struct ChunkRows {
  RowSampler sampler;
  Index start_index;

  DEVICE ChunkRows(const Index* splits, const Index* row_indices, const Key* shuffle_keys,
                   const Index* batch_offset, Index first_member, Index batch, Index batch_size,
                   Index subset, Index start_index)
      : sampler{splits,
                row_indices,
                shuffle_keys,
                first_member + blockIdx.y,
                batch_size ? batch + *batch_offset : 0,
                batch_size,
                int(subset)},
        start_index(start_index) {}

  // If `splits` is null, the row equals the position.
  DEVICE Index find_row(const Chunk& chunk, int sample) const {
    return sample >= chunk.sample_count ? NO_ROW
           : sampler.splits             ? sampler.get_row(start_index + sample)
                                        : start_index + sample;
  }
};
