"""The CPU backend: a fused, tiled forward and backward pass in Numba, with SIMD and threads."""
