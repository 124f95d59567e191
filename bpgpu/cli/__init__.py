"""The command-line interface. Commands import their dependencies lazily, so `--help` is fast."""

from bpgpu.cli.application import app as app
from bpgpu.cli.application import main as main
