"""Array conversion, JIT compilation, threads, memory limits and terminal output."""
