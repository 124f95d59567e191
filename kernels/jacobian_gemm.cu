// J^T J for a chunk of samples, split along K (the samples).
//
//   jacobian     (parameter_count, sample_count): the packed J^T from jacobian.cu
//   slice_sums   (slices, parameter_count, parameter_count) float64
//
// The grid is (tiles, slices). A block owns one tile of one slice, and a thread owns the
// accumulators described in layerwise_stage.cuh.
#include "layerwise_gemm.cuh"

// If J has two bfloat16 parts, all four partial products are needed to keep the result positive
// semidefinite.
constexpr int TERMS = count_terms(WGRAD_PARTS) + (WGRAD_PARTS == 2);

// Stores the upper triangle of each slice's J^T J to `slice_sums`, or adds it if
// `accumulate_slices`.
KERNEL __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
    multiply_jacobian(char* __restrict__ jacobian, double* __restrict__ slice_sums,
                      Index parameter_count, Index sample_count, Index slice_length,
                      Index accumulate_slices) {
  const Tile tile = Tile::from_index(blockIdx.x, parameter_count);
  if (tile.first_column + TILE_COLUMNS <= tile.first_row) return;
  const Matrix transposed(jacobian, parameter_count, sample_count);
  const Index begin = blockIdx.y * slice_length;
  tile.compute_gemm<false, false, TERMS>(transposed, transposed, begin,
                                         constexpr_min(begin + slice_length, sample_count));
  double* slice_matrix = slice_sums + blockIdx.y * parameter_count * parameter_count;
  tile.store_elements(slice_matrix, parameter_count, parameter_count, accumulate_slices,
                      [](Real sum, double previous) { return previous + sum; });
}
