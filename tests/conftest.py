import io
import json
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from bpgpu.cli import main
from tests.emulator import use_cuda


class CommandResult(NamedTuple):
    """The exit status, stdout and stderr of a command."""

    status: int
    out: str
    err: str

    def parse_json(self):
        return json.loads(self.out)

    def to_frame(self, **options):
        return pd.read_csv(io.StringIO(self.out), **options)


def pytest_make_parametrize_id(val, argname):
    """Omit bytes from test IDs, which must match across workers: gzip data has a timestamp."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use the `torch` fixture, so that `-m torch` selects them."""
    for item in items:
        if "torch" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.torch)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["reference", "cpu", "cuda"])
def backend(request, monkeypatch):
    """Each backend name. Without a GPU, "cuda" is emulated, so keep the workload small."""
    if request.param == "cuda":
        use_cuda(monkeypatch)
    return request.param


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """A function that runs a command in-process in `tmp_path`, and asserts its exit `status`."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, *extra_args, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([*command.split(), *map(str, extra_args)])
        result = CommandResult(exit_info.value.code, *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run_command


@pytest.fixture
def info_log(caplog):
    """`caplog`, with the "bpgpu" logger at level INFO."""
    caplog.set_level(logging.INFO, "bpgpu")
    return caplog


@pytest.fixture
def samples():
    """(40, 3) inputs and (40, 2) targets that are exactly representable in float32."""
    inputs = np.random.default_rng(0).uniform(-1, 1, (40, 3))
    targets = 0.5 + 0.3 * np.column_stack([np.sin(inputs @ [2, -1, 0.5]), inputs[:, :2].prod(1)])
    return inputs.astype(np.float32).astype(float), targets.astype(np.float32).astype(float)


@pytest.fixture
def frame():
    """A regression table whose target y is a function of the columns p, q and colour."""
    rng = np.random.default_rng(1)
    p, q = rng.uniform(-1, 1, (2, 120)).round(3)
    colour = rng.choice(["red", "green", "blue"], 120)
    y = 10 * p + 4 * q * q + 5 * (colour == "red") + 20
    return pd.DataFrame({"p": p, "q": q, "colour": colour, "y": y.round(4)})


@pytest.fixture
def class_frame(frame):
    """A classification table whose target fruit is a function of the columns p and q."""
    names = np.where(frame.p > 0.3, "pear", np.where(frame.q > 0, "apple", "fig"))
    return frame[["p", "q"]].assign(fruit=names)


@pytest.fixture
def small_config():
    """A small config that fits `frame` and `class_frame`, independently of the defaults."""
    return {
        "hidden": [8],
        "transfer": "symmetric_tanh",
        "rule": "rprop",
        "epochs": 150,
        "members": 1,
        "seed": 0,
    }


@pytest.fixture
def train(cli, small_config):
    """A function that runs `bpgpu train` on a DataFrame or file, by default with `small_config`."""
    defaults = " ".join(
        f"--{name} {value}" for name, value in (small_config | {"hidden": 8}).items()
    )

    def run_train_command(table, options="-t y", *extra_args, status=0):
        if isinstance(table, pd.DataFrame):
            table.to_csv("table.csv", index=False)
            table = "table.csv"
        return cli(f"train {defaults} {options}", *extra_args, table, status=status)

    return run_train_command


@pytest.fixture(scope="session")
def repository_root():
    """The root directory of the repository."""
    return Path(__file__).parent.parent
