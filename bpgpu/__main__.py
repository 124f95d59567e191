"""Entry point for `python -m bpgpu`, equivalent to the `bpgpu` command."""

from bpgpu.cli import main

main()
