"""Compute backends (reference, CPU, CUDA and MPI), which implement one protocol."""
