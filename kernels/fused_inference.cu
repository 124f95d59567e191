// Fused inference on the FMA pipe, the forward pass of fused_pass.cu: x[l] = f(W[l] x[l-1] + b[l]).
//
//   inputs              (sample_count, INPUT_COUNT)
//   params              (members, PARAMETER_COUNT) weights and biases
//   outputs             (members, sample_count, OUTPUT_COUNT)
//   has_invalid_input   one flag, set if an input fails is_valid_input
//   needs_fallback      as in fused_pass.cu
//
// The grid is (blocks, members). A block owns every gridDim.x-th tile, and a thread owns a register
// tile of each GEMM: see plan.cuh.
#include "forward.cuh"

KERNEL __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
    fused_inference(const Real* __restrict__ inputs, const Real* __restrict__ params,
                    Real* __restrict__ outputs, bool* has_invalid_input,
                    const bool* __restrict__ needs_fallback, Index sample_count) {
  const Index member = blockIdx.y, stride = Index(gridDim.x) * TILE_SAMPLES;
  const Real* member_params = params + member * PARAMETER_COUNT;
  const auto get_row = [&](Index position) { return position < sample_count ? position : NO_ROW; };
  if (needs_fallback && !needs_fallback[member * gridDim.x + blockIdx.x]) return;
  load_resident_parameters(member_params);
#pragma unroll 1
  for (Index tile_start = Index(blockIdx.x) * TILE_SAMPLES; tile_start < sample_count;
       tile_start += stride) {
    bool is_valid[SAMPLES_PER_THREAD];
#pragma unroll
    for (int sample_slot = 0; sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
      is_valid[sample_slot] =
          load_inputs(inputs, get_row(tile_start + get_sample_index(sample_slot)), sample_slot);
      prefetch_row<INPUT_COUNT>(inputs,
                                get_row(tile_start + stride + get_sample_index(sample_slot)));
    }
    run_forward(member_params, nullptr, false);
#pragma unroll
    for (int sample_slot = 0; sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
      const Index row = tile_start + get_sample_index(sample_slot);
      Real* destination =
          row < sample_count ? outputs + (member * sample_count + row) * OUTPUT_COUNT : nullptr;
      get_sample_outputs(sample_slot)
          .store_predictions(destination, is_valid[sample_slot], has_invalid_input);
    }
    __syncthreads();
  }
}
