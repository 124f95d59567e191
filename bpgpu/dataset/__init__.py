"""Encoded samples of a table, with their splits, weights and MPI collectives."""
