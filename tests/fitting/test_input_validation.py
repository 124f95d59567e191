import numpy as np
import pandas as pd
import pytest

import bpgpu
from tests.fixtures.compare import get_parameters


def test_numpy_scalars_are_accepted_as_settings(frame, tmp_path):
    settings = {"members": 2, "restarts": 2, "epochs": 2, "seed": 1, "hidden": [4, 3], "goal": 0.5}
    model = bpgpu.fit(frame, "y", **{name: np.array(value)[()] for name, value in settings.items()})
    model.save(tmp_path / "model.npz")
    assert (get_parameters(model) == get_parameters(bpgpu.fit(frame, "y", **settings))).all()


def test_hidden_0_has_no_hidden_layer(frame):
    assert len(bpgpu.fit(frame, "y", hidden=0, epochs=1).networks[0].weights) == 1


def test_probabilities_sum_to_one_in_float64(class_frame, small_config):
    sums = bpgpu.fit(class_frame, "fruit", **small_config).predict_proba(class_frame).sum(axis=1)
    assert np.abs(sums - 1).max() < 1e-14


def test_validation_data_accepts_x_y_tuple(frame, small_config):
    validation = frame[90:]
    from_tuple, full = (
        bpgpu.fit(frame[:90], "y", validation_data=item, **small_config)
        for item in ((validation.drop(columns="y"), validation.y), validation)
    )
    assert (get_parameters(from_tuple) == get_parameters(full)).all()


def test_ambiguous_column_number_raises(frame, small_config):
    table = pd.DataFrame(frame[["p", "q", "y"]].to_numpy())
    for function in (bpgpu.fit, bpgpu.cross_validate):
        with pytest.raises(bpgpu.BpgpuError, match="Use 'column 3'"):
            function(table, 2)
    assert bpgpu.fit(table, "column 3", **small_config).encoding.targets[0].max == frame.y.max()


@pytest.mark.parametrize("column", ["p", "y"])
def test_mismatched_decimal_mark_raises(frame, column):
    frame[column] = [f"{value:.4f}".replace(".", ",") for value in frame[column]]
    with pytest.raises(bpgpu.BpgpuError, match=f"'{column}'.*other decimal mark"):
        bpgpu.fit(frame, "y")


def test_overflowing_target_raises(frame, small_config, tmp_path):
    with pytest.raises(bpgpu.BpgpuError, match="larger units"):
        bpgpu.fit(frame.assign(y=frame.p * 1.7e308), "y")
    model = bpgpu.fit(frame.assign(y=frame.p * 1e300), "y", **small_config)
    model.save(tmp_path / "model.npz")
    assert model.account.fitted.targets["y"].r2 > 0.99


def test_holdout_of_all_but_one_row_raises(frame):
    with pytest.raises(bpgpu.BpgpuError, match="2 training rows, got 1 of 120"):
        bpgpu.fit(frame, "y", validation=0.99)


def test_wrong_output_extension_raises(frame, train, cli):
    assert "bpgpu export" in train(frame, "-t y -o model.onnx", status=1).err
    train(frame)
    assert ".csv" in cli("predict model.npz table.csv -o out.ods", status=1).err


def test_linear_model_without_skill_is_not_recommended(frame, train):
    noise = frame.assign(y=np.random.default_rng(0).normal(size=len(frame)))
    output = train(noise, "-t y --monitor none")
    assert "linear regression does better" in output.out + output.err
    assert "--hidden 0" not in output.out + output.err


def test_warm_start_without_improvement_warns(frame, train, cli):
    train(frame.assign(w=2.0), "-t y --weights w")
    output = cli(
        "train table.csv --start-from model.npz --task regression --epochs 1 --learn-rate 1"
    )
    assert "No epoch improved" in output.err
