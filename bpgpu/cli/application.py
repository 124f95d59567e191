"""The Typer application and its entry point."""

import atexit
import gc
import sys
from typing import Annotated

import typer

import bpgpu
from bpgpu.cli import analyse, check, console, evaluate, export, predict, prune, report, train, tune
from bpgpu.cli.setting_options import expand_setting_options
from bpgpu.config.declaration import SETTING_SYNONYMS, resolve_synonym
from bpgpu.errors import use_command_line_syntax

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    *(train.train, predict.predict, evaluate.evaluate, analyse.analyse, report.report),
    *(prune.prune, prune.connections, export.export, check.check, tune.tune),
):
    app.command()(expand_setting_options(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"bpgpu {bpgpu.__version__}")
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", callback=_print_version, help="Show the version.")


@app.callback()
def _parse_global_options(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """Train multilayer perceptrons on tables, on an NVIDIA GPU or on the CPU."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command line with `arguments` (default `sys.argv[1:]`), then raise `SystemExit`."""
    # Importing pandas and Numba allocates many live objects; scanning them costs the GC 0.2 s.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # If Typer read sys.argv itself, it would expand * ? ~ and %NAME% in column names on Windows.
    arguments = sys.argv[1:] if arguments is None else arguments
    options = [argument.partition("=")[0] for argument in arguments if argument.startswith("--")]
    with use_command_line_syntax(options), console.report_logs_and_errors():
        _reject_synonyms(options)
        app(arguments, prog_name="bpgpu")


def _reject_synonyms(options: list[str]) -> None:
    """Exit with status 2 if one of `options` is another library's name for a bpgpu setting."""
    for option in options:
        if name := resolve_synonym(option[2:].replace("-", "_"), SETTING_SYNONYMS):
            hint = f"The equivalent bpgpu option is --{name.replace('_', '-')}."
            print(f"Error: No such option: {option}. {hint}", file=sys.stderr)
            sys.exit(2)
