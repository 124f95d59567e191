"""The tutorial's commands and programs, run in order. Its pictures are what they draw."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.emulator import require_tool


def test_the_tutorial_runs_as_written(cli, repository_root):
    shutil.copytree(repository_root / "examples", "examples", copy_function=shutil.copy)
    plt.switch_backend("agg")
    text, names = (repository_root / "docs/tutorial.md").read_text("utf-8"), {}
    with_compiler = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        elif language == "c":
            Path("main.c").write_text(code)
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                if program == "bpgpu":
                    cli("", *arguments)
                else:
                    with_compiler.append([program, *arguments])
    plt.close("all")
    pictures = re.findall(r"\(images/(.*?)\)", text)
    assert sorted(pictures) == sorted(path.name for path in Path().glob("*.png"))
    assert all((repository_root / "docs/images" / name).is_file() for name in pictures)
    require_tool(shutil.which("cc"), "a C compiler for its last step")
    *_, printed = map(subprocess.check_output, with_compiler)
    predicted = cli("predict pruned.npz examples/penguins.csv").to_frame().body_mass_g[0]
    assert float(printed) == pytest.approx(predicted, abs=0.06)
