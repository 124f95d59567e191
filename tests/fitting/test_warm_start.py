"""A warm start's validation scores use only rows that its networks were not trained on."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bpgpu

OVERFITTED = {"hidden": (64, 64), "members": 4, "epochs": 200, "monitor": "none", "seed": 0}


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 8))).add_prefix("x")
    return table.assign(y=table.x0 + rng.normal(size=row_count))


@pytest.fixture(scope="module")
def model():
    return bpgpu.fit(make_table(200, 0), "y", **OVERFITTED)


@pytest.mark.parametrize(
    "change",
    [lambda rows: rows.sort_values("x1"), lambda rows: pd.concat([make_table(10, 1), rows])],
    ids=["sorted", "extended"],
)
def test_changed_table_does_not_leak_into_validation_score(model, change, tmp_path):
    rows = change(make_table(200, 0))
    continued = bpgpu.fit(rows, start_from=model, epochs=2)
    continued.save(tmp_path / "model.npz")
    reloaded = bpgpu.fit(rows, start_from=tmp_path / "model.npz", epochs=2)
    for result in continued, reloaded:
        assert result.account.stopping.targets["y"].rms > 0.9  # The noise has standard deviation 1.
        assert "retrained without them" in result.account.choices[-1]


def test_unchanged_table_is_scored_without_retraining(model):
    without_digest = replace(model, account=replace(model.account, validation_digest=None))
    for initial in model, without_digest:
        choices = bpgpu.fit(make_table(200, 0), start_from=initial, epochs=2).account.choices
        assert not any("retrained" in line for line in choices)


def test_group_that_is_saved_input_raises(model):
    with pytest.raises(bpgpu.InputError, match="is an input of the saved networks"):
        bpgpu.fit(make_table(200, 0), start_from=model, group="x3")
