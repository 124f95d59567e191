// One fused pass with derivatives with respect to the inputs, on the FMA pipe. J is the Jacobian of
// the outputs, and each of SEED_COUNT seeds u selects a combination u^T J of its rows. G is the
// gradient of the sum over samples of
//
//   -w loss + sum over seeds of u^T J v,   where v is constant.
//
// v is given by `directions`, or is w lambda (target_jacobian - J) for the loss on derivatives.
// Every array of rows below may be null, except `inputs`:
//
//   inputs, input_gradients      (rows, INPUT_COUNT)
//   targets                      (rows, TARGET_WIDTH)
//   seeds, output_tangents       (rows, OUTPUT_COUNT): u and J v. Without `seeds`, u is one-hot.
//   directions, target_jacobian  (rows, SEED_COUNT, INPUT_COUNT)
//   outputs                      (members, sample_count, OUTPUT_COUNT)
//   jacobians                    (members, sample_count, OUTPUT_COUNT, INPUT_COUNT)
//   loss_parameter               the loss's parameter, then lambda and its factor in the metric
//
// The other arguments and the grid are those of fused_pass.cu. Without IS_TRAINING, the grid is
// (blocks, members), and the rows are 0 to `sample_count`.
#include "derivative_sweeps.cuh"

// Calls visit(sample, row, column) for this thread's elements of layer L, including the padding.
template <int L, class Visitor>
DEVICE void for_each_element(const Index (&rows)[SAMPLES_PER_THREAD], Visitor visit) {
#pragma unroll
  for (int sample_slot = 0; sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
    for (int column = get_sample_lane(); column < LayerShape<L>::PADDED_COUNT;
         column += THREADS_PER_SAMPLE) {
      const Index row = column < LayerShape<L>::UNIT_COUNT ? rows[sample_slot] : NO_ROW;
      visit(get_sample_index(sample_slot), row, column);
    }
  }
}

// Copies layer L's `plane` to the (rows, units) array `destination`, unless that is null.
template <int L, class Plane>
DEVICE void store_rows(Real* destination, Plane plane, const Index (&rows)[SAMPLES_PER_THREAD]) {
  if (!destination) return;
  for_each_element<L>(rows, [&](unsigned sample, Index row, int column) {
    if (row == NO_ROW) return;
    destination[row * LayerShape<L>::UNIT_COUNT + column] = *plane.get_pointer(sample, column);
  });
}

// Stores the output layer's adjoints u and deltas. For softmax, u must be one-hot.
DEVICE void load_seed(const Real* seeds, int seed, const Index (&rows)[SAMPLES_PER_THREAD]) {
  using Layer = Planes<LAST_LAYER>;
  const Layer layer;
#pragma unroll
  for (int sample_slot = 0; sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
    const auto outputs = get_sample_outputs(sample_slot);
    const unsigned sample = get_sample_index(sample_slot);
    const Index row = rows[sample_slot];
    for (int unit = get_sample_lane(); unit < LayerShape<LAST_LAYER>::PADDED_COUNT;
         unit += THREADS_PER_SAMPLE) {
      Real adjoint = 0, delta = 0;
      if (row != NO_ROW && unit < OUTPUT_COUNT) {
        const Activation output = outputs.compute_activation(outputs.preactivations[unit]);
        adjoint = seeds ? seeds[row * OUTPUT_COUNT + unit] : Real(unit == seed);
        delta = output.derivative * adjoint;
        if constexpr (Layer::KIND == SOFTMAX) {
          const Real probability = outputs.compute_activation(outputs.preactivations[seed]).value;
          delta = probability * (adjoint - output.value);
        }
      }
      *layer.deltas.get_pointer(sample, unit) = delta;
      if constexpr (HAS_TANGENTS) *layer.tangents.get_pointer(sample, unit) = adjoint;
    }
  }
  __syncthreads();
}

KERNEL __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
    derivative_pass(const Real* __restrict__ inputs, const Real* __restrict__ targets,
                    const Real* __restrict__ loss_parameter,
                    const Real* __restrict__ sample_weights,
                    const Real* __restrict__ target_jacobian, const Real* __restrict__ seeds,
                    const Real* __restrict__ directions, const Index* __restrict__ splits,
                    const Index* __restrict__ row_indices, const Key* __restrict__ shuffle_keys,
                    const Index* __restrict__ batch_offset,
                    const double* __restrict__ step_parameters, const Real* __restrict__ params,
                    Real* __restrict__ outputs, Real* __restrict__ jacobians,
                    Real* __restrict__ output_tangents, Real* __restrict__ input_gradients,
                    double* __restrict__ partials, char* workspaces, Index needs_gradient,
                    Index subset_mask, Index batch, Index batch_size, Index sample_count) {
  // These values are recomputed at each use, so that they occupy no registers in between.
  const auto get_member = [&] { return Index(read_block_index().y); };
  const auto get_global_block_index = [&] {
    return get_member() * gridDim.x + read_block_index().x;
  };
  const auto is_training_subset = [&] { return read_block_index().z == TRAINING; };
  const auto computes_gradient = [&] { return needs_gradient && is_training_subset(); };
  const auto get_tile_start = [&](unsigned iteration) {
    return (Index(iteration) * gridDim.x + read_block_index().x) * TILE_SAMPLES;
  };
  const auto get_sampler = [&] {
    const Index batch_index = batch_size ? batch + *batch_offset : 0;
    const int subset = read_block_index().z;
    return RowSampler{splits,      row_indices, shuffle_keys, get_member(),
                      batch_index, batch_size,  subset};
  };
  const auto has_tile = [&](unsigned iteration) {
    if constexpr (!IS_TRAINING) return get_tile_start(iteration) < sample_count;
    return (subset_mask >> read_block_index().z & 1) &&
           get_tile_start(iteration) < get_sampler().count_positions();
  };

  if (IS_TRAINING && !StepParameters{step_parameters, gridDim.y, get_member()}[ACTIVE]) return;
  GradientAccumulator gradient;
  gradient.workspace = workspaces + get_global_block_index() * WORKSPACE_BYTES;
  // The training and validation blocks share a workspace and run concurrently, so each has its own
  // block memory. Only the training block has accumulators.
  set_block_memory(gradient.workspace + BLOCK_MEMORY_OFFSET +
                   Index(read_block_index().z) * BLOCK_MEMORY_BYTES);
  if (has_tile(0)) load_resident_parameters(params + get_member() * PARAMETER_COUNT);
  const Planes<0> first;
  const Planes<LAST_LAYER> last;
  unsigned iteration = 0;
  do {
    Real metric_sums[METRIC_COUNT] = {};
    if constexpr (IS_TRAINING) gradient.clear_accumulators(computes_gradient());
#pragma unroll 1
    while (has_tile(iteration)) {
      Index rows[SAMPLES_PER_THREAD];
#pragma unroll
      for (int sample_slot = 0; sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
        const Index position = get_tile_start(iteration) + get_sample_index(sample_slot);
        rows[sample_slot] = IS_TRAINING               ? get_sampler().get_row(position)
                            : position < sample_count ? position
                                                      : NO_ROW;
        load_inputs(inputs, rows[sample_slot], sample_slot);
      }
      __syncthreads();
      sweep_forward();
#pragma unroll
      for (int sample_slot = 0; !IS_TRAINING && sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
        const Index row = rows[sample_slot], index = get_member() * sample_count + row;
        get_sample_outputs(sample_slot)
            .store_predictions(row == NO_ROW ? nullptr : outputs + index * OUTPUT_COUNT, true,
                               nullptr);
      }
      const bool backpropagates = computes_gradient() || input_gradients || output_tangents;
#pragma unroll 1
      for (int seed = 0; seed < SEED_COUNT && is_training_subset(); ++seed) {
        load_seed(seeds, seed, rows);
        sweep_adjoints();
        for_each_element<0>(rows, [&](unsigned sample, Index row, int column) {
          Real& value = *first.deltas.get_pointer(sample, column);
          const Index index = (row * SEED_COUNT + seed) * INPUT_COUNT + column;
          if (row == NO_ROW) {
            value = 0;
          } else if (!IS_TRAINING) {
            jacobians[get_member() * sample_count * SEED_COUNT * INPUT_COUNT + index] = value;
          } else if (target_jacobian) {
            const Real residual = target_jacobian[index] - value;
            value = get_sample_weight(row, sample_weights) * loss_parameter[1] * residual;
            metric_sums[LOSS_SUM] += loss_parameter[2] * value * residual;
          } else {
            value = directions[index];
          }
        });
        if constexpr (HAS_TANGENTS) {
          if (!backpropagates) continue;
          __syncthreads();
          sweep_tangents(gradient, computes_gradient(), SEED_COUNT == 1 || seed == 0);
          store_rows<LAST_LAYER>(output_tangents, last.tangents, rows);
        }
      }
      if constexpr (IS_TRAINING) {
#pragma unroll
        for (int sample_slot = 0; sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
          const Index row = targets ? rows[sample_slot] : NO_ROW;
          get_sample_outputs(sample_slot)
              .evaluate_loss({LOSS_KIND, loss_parameter}, targets, TARGET_WIDTH, row,
                             get_sample_weight(row, sample_weights), metric_sums);
        }
        if (backpropagates) {
          __syncthreads();
          for_each_element<LAST_LAYER>(rows, [&](unsigned sample, Index, int unit) {
            const Real source = HAS_TANGENTS ? *last.sources.get_pointer(sample, unit) : 0;
            *last.deltas.get_pointer(sample, unit) =
                *last.activations.get_pointer(sample, unit) + source;
          });
          __syncthreads();
          sweep_backward(gradient, computes_gradient(), input_gradients != nullptr);
          store_rows<0>(input_gradients, first.deltas, rows);
        }
      }
      __syncthreads();
      if (++iteration % FLUSH_TILES == 0) break;
    }
    if constexpr (IS_TRAINING) {
      if (LOSS_KIND == SQUARED_ERROR) metric_sums[LOSS_SUM] += metric_sums[SQUARED_ERROR_SUM];
      double* partial = partials + get_global_block_index() * (PARAMETER_COUNT + METRIC_SUM_COUNT);
      const bool accumulate = iteration > FLUSH_TILES;
      flush_metric_sums(metric_sums, get_shared_pointer<double>(SCRATCH_OFFSET),
                        partial + PARAMETER_COUNT + read_block_index().z * METRIC_COUNT,
                        accumulate);
      if (computes_gradient()) gradient.flush_accumulators(partial, accumulate);
    }
  } while (has_tile(iteration));
}
