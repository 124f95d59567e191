import numpy as np
import pytest

import bpgpu
from bpgpu.postfit import diagnostics


def test_clean_table_has_no_diagnostics(frame, class_frame, small_config, info_log):
    is_rare = np.arange(len(frame)) == 3
    bpgpu.fit(frame.assign(flag=is_rare * 5000, tiny=frame.p * 1e-9), "y", **small_config)
    bpgpu.fit(frame.assign(tiny=frame.p * 1e-9), "y", input_scaling="none", **small_config)
    bpgpu.fit(class_frame, "fruit", **small_config)
    assert not [item for item in info_log.records if item.name == diagnostics.__name__]


@pytest.mark.parametrize("outlier", [-999_999, 9.97e36])
def test_target_compressed_by_outlier_warns(frame, small_config, info_log, outlier):
    frame.loc[7, "y"] = outlier
    bpgpu.fit(frame, "y", target_scaling="standard", **small_config)
    assert "extreme values in 'y'" in info_log.text


def test_constant_or_binary_target_warns(frame, small_config, info_log):
    bpgpu.fit(frame.assign(y=3), "y", **small_config)
    assert "'y' is constant" in info_log.text
    table = frame.assign(y=(frame.p > 0) * 1)
    bpgpu.fit(table, "y", task="regression", **small_config)
    assert "two values" not in info_log.text
    bpgpu.fit(table, "y", **small_config)
    assert "two values" in info_log.text


@pytest.mark.parametrize("is_classification", [False, True])
def test_model_without_skill_warns(frame, info_log, is_classification):
    target = (
        [f"row {index}" for index in frame.index]
        if is_classification
        else np.resize([1, 2, 3], len(frame))
    )
    bpgpu.fit(frame.assign(y=target), "y", epochs=0, seed=0)
    assert "no better than a constant" in info_log.text


def test_levenberg_marquardt_is_logged_without_schedule(frame, info_log):
    bpgpu.fit(frame.select_dtypes("number").dropna(), "last", rule="lm", hidden=[2], epochs=1)
    assert ": Levenberg-Marquardt, full batch, 1 epoch" in info_log.text
