// The stages of a training pass over a chunk, from the top segment down.
#pragma once
#include "tensor_backward.cuh"
#include "tensor_chunk.cuh"
#include "tensor_loss.cuh"

// The inputs of a pass other than its chunks, and the destination of its partial sums.
struct Pass {
  const float* __restrict__ targets, * __restrict__ loss_parameter, * __restrict__ sample_weights;
  const double* __restrict__ step_parameters;
  float* float_partials;
  int subset;
  bool computes_gradient;

  DEVICE float* get_partials() const {
    return float_partials + get_global_block_index() * PARTIAL_PITCH;
  }

  DEVICE BackwardState make_backward_state(const TileRows& rows, Checkpoint checkpoint) const {
    BackwardState state{{1}, checkpoint};
    for (int row = 0; row < 2 * FAST_PROP_ENABLED; ++row) {
      const float fast_prop = StepParameters{step_parameters, gridDim.y, blockIdx.y}[FAST_PROP];
      state.fast_prop_factors[row] =
          compute_fast_prop_factor(fast_prop, get_sample_weight(rows.data[row], sample_weights));
    }
    return state;
  }

  // Returns the inverse scale of a tile's checkpointed deltas. The barriers in run_backward
  // separate each read from the next write.
  static DEVICE float& get_inverse_delta_scale(int tile) {
    return get_shared_pointer<float>(INVERSE_SCALES_OFFSET)[tile];
  }

  template <class Chunk>
  DEVICE void run_top_segment(const Chunk& chunk, RangeCheck& range_check) const {
    constexpr int BOTTOM = Segment<TOP_SEGMENT>::BOTTOM;
    // With few outputs, the last hidden activations can stay in registers until their derivatives
    // are needed.
    constexpr bool KEEPS_ACTIVATIONS =
        LayerShape<LAST_LAYER>::BLOCKS <= 2 && LayerShape<LAST_LAYER - 1>::BLOCKS <= 8;
    GradientAccumulator<BOTTOM, LAST_LAYER> gradient;
    float metric_sums[METRIC_COUNT] = {};
    const auto prefetch_targets = [&](int, Index row) {
      prefetch_row<TARGET_WIDTH>(targets, row);
      if (sample_weights) prefetch_row<1>(sample_weights, row);
    };
    const auto visit = [&](int tile, const TileRows& rows, LayerFragment<BOTTOM> activations) {
      // If registers allow, narrow targets are loaded before the forward pass to hide their
      // latency.
      constexpr bool LOADS_EARLY = TARGET_WIDTH <= 8 && PARTS == 1 && WGMMA;
      LayerFragment<LAST_LAYER - 1> layer_inputs;
      if constexpr (!LOADS_EARLY) {
        layer_inputs =
            run_forward<BOTTOM, LAST_LAYER - 1>(activations, computes_gradient, rows, range_check);
      }
      const float row_weights[] = {get_sample_weight(rows.data[0], sample_weights),
                                   get_sample_weight(rows.data[1], sample_weights)};
      const Targets thread_targets(targets, rows);
      if constexpr (LOADS_EARLY) {
        layer_inputs =
            run_forward<BOTTOM, LAST_LAYER - 1>(activations, computes_gradient, rows, range_check);
      }
      LayerPreactivations<LAST_LAYER> preactivations(layer_inputs);
      evaluate_loss(preactivations, thread_targets, rows, row_weights, {LOSS_KIND, loss_parameter},
                    metric_sums);
      if (!computes_gradient) return;
      BackwardState state = make_backward_state(rows, chunk.get_checkpoint(tile));
      DeltaScale::store_warp_amax<DeltaScale::OUTPUT_AMAX>(preactivations.data);
      gradient.top_layer.accumulate_output_biases(preactivations.data);
      __syncthreads();
      const float factor = state.scale.compute_scale_factor(DeltaScale::OUTPUT_AMAX, range_check);
      run_backward(pack_deltas<LayerShape<LAST_LAYER>::BLOCKS>(preactivations.data, factor),
                   gradient, state, range_check, KEEPS_ACTIVATIONS ? &layer_inputs : nullptr);
      if (BOTTOM > 0 && get_thread_index() == 0) {
        get_inverse_delta_scale(tile) = state.scale.inverse_scale;
      }
    };
    chunk.template for_each_tile<Segment<TOP_SEGMENT>>(range_check, prefetch_targets, visit, [&] {
      if (computes_gradient) gradient.accumulate_lowest_layer();
    });
    if (computes_gradient) {
      gradient.flush_accumulators(get_partials(), chunk.has_previous_chunk(), range_check);
    }
    range_check.require_finite(metric_sums[SQUARED_ERROR_SUM]);
    flush_metric_sums(metric_sums, get_shared_pointer<double>(METRIC_SUMS_OFFSET),
                      get_partials() + PARAMETER_COUNT + subset * METRIC_COUNT,
                      chunk.has_previous_chunk());
  }

  template <int S, class Chunk>
  DEVICE void run_backward_segment(const Chunk& chunk, RangeCheck& range_check) const {
    constexpr int BOTTOM = Segment<S>::BOTTOM, TOP = Segment<S>::TOP;
    GradientAccumulator<BOTTOM, TOP> gradient;
    RangeCheck ignored_check;  // The forward sweep has checked these activations.
    const auto prefetch_deltas = [&](int tile, Index) {
      chunk.get_checkpoint(tile).template prefetch_fragment<TOP>();
    };
    const auto visit = [&](int tile, const TileRows& rows, LayerFragment<BOTTOM> activations) {
      run_forward<BOTTOM, TOP - 1>(activations, true, rows, ignored_check);
      BackwardState state = make_backward_state(rows, chunk.get_checkpoint(tile));
      state.scale.inverse_scale = get_inverse_delta_scale(tile);
      run_backward(state.checkpoint.load_fragment<TOP>(Checkpoint::ACTIVATIONS_OR_DELTAS), gradient,
                   state, range_check);
      if (BOTTOM > 0 && get_thread_index() == 0) {
        get_inverse_delta_scale(tile) = state.scale.inverse_scale;
      }
    };
    chunk.template for_each_tile<Segment<S>>(ignored_check, prefetch_deltas, visit,
                                             [&] { gradient.accumulate_lowest_layer(); });
    gradient.flush_accumulators(get_partials(), chunk.has_previous_chunk(), range_check);
  }

  template <int L, int FIRST_UNIT, class Chunk>
  DEVICE void run_gradient_slice(const Chunk& chunk, RangeCheck& range_check) const {
    LayerGradient<L, FIRST_UNIT> gradient;
    constexpr int BLOCKS = LayerGradient<L, FIRST_UNIT>::DELTA_BLOCKS, FIRST_BLOCK = FIRST_UNIT / 8;
    RangeCheck ignored_check;
    const auto prefetch_deltas = [&](int tile, Index) {
      chunk.get_checkpoint(tile).template prefetch_fragment<L, BLOCKS>(FIRST_BLOCK);
    };
    const auto visit = [&](int tile, const TileRows&, LayerFragment<L - 1> activations) {
      const Checkpoint checkpoint = chunk.get_checkpoint(tile);
      store_shared(LayerShape<L - 1>::ACTIVATIONS_OFFSET, activations);
      store_shared(
          LayerShape<L>::DELTAS_OFFSET,
          checkpoint.load_fragment<L, BLOCKS>(Checkpoint::ACTIVATIONS_OR_DELTAS, FIRST_BLOCK));
      sync_operands();
      gradient.inverse_delta_scale = get_inverse_delta_scale(tile);
      gradient.accumulate_tile();
    };
    chunk.template for_each_tile<Stage<L - 1, L, false, true>>(ignored_check, prefetch_deltas,
                                                               visit, [] {});
    gradient.flush_accumulators(get_partials(), chunk.has_previous_chunk(), range_check);
  }

  // Computes the deltas of layer L - 1 from the checkpointed deltas of the sliced layer L.
  template <int L, class Chunk>
  DEVICE void propagate_sliced_deltas(const Chunk& chunk, RangeCheck& range_check) const {
    constexpr auto DERIVATIVE_SLOT = LayerShape<L - 1>::STORES_DERIVATIVES
                                         ? Checkpoint::DERIVATIVES
                                         : Checkpoint::ACTIVATIONS_OR_DELTAS;
    RangeCheck ignored_check;
    const auto prefetch_activations = [&](int tile, Index) {
      if (DERIVATIVE_SLOT == Checkpoint::ACTIVATIONS_OR_DELTAS) {
        chunk.get_checkpoint(tile).template prefetch_fragment<L - 1>();
      }
    };
    const auto visit = [&](int tile, const TileRows&, LayerFragment<L> deltas) {
      const Checkpoint checkpoint = chunk.get_checkpoint(tile);
      DeltaScale scale{get_inverse_delta_scale(tile)};
      float accumulators[4 * LayerShape<L - 1>::BLOCKS];
      compute_dgrad<L>(accumulators, deltas, scale);
      DeltaScale::store_warp_amax<DeltaScale::HIDDEN_AMAX>(accumulators);
      __syncthreads();
      const float factor = scale.compute_scale_factor(DeltaScale::HIDDEN_AMAX, range_check);
      const auto previous_deltas = pack_with_derivatives<L - 1>(
          accumulators, factor, checkpoint.load_fragment<L - 1>(DERIVATIVE_SLOT));
      checkpoint.store_fragment<L - 1>(Checkpoint::ACTIVATIONS_OR_DELTAS, previous_deltas);
      if (get_thread_index() == 0) get_inverse_delta_scale(tile) = scale.inverse_scale;
      __syncthreads();
    };
    chunk.template for_each_tile<Stage<L - 1, L, true, false, L>>(
        ignored_check, prefetch_activations, visit, [] {});
  }

  template <class Chunk>
  DEVICE void run_lower_segments(const Chunk& chunk, RangeCheck& range_check) const {
    static_for<0, TOP_SEGMENT>([&](auto step) {
      constexpr int S = TOP_SEGMENT - 1 - decltype(step)::VALUE, TOP = Segment<S>::TOP;
      if constexpr (LayerShape<TOP>::SLICED) {
        static_for<0, LayerShape<TOP>::UNIT_COUNT, TILE_SAMPLES>([&](auto first_unit) {
          run_gradient_slice<TOP, decltype(first_unit)::VALUE>(chunk, range_check);
        });
        if constexpr (TOP > 1) propagate_sliced_deltas<TOP>(chunk, range_check);
      } else {
        run_backward_segment<S>(chunk, range_check);
      }
    });
  }
};
