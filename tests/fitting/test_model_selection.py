import numpy as np
import pytest

import bpgpu
from bpgpu.training.splits import assign_folds
from tests.fixtures.compare import assert_close


@pytest.mark.parametrize("settings", [{}, {"validation": 0.2}, {"members": 2, "restarts": 2}])
def test_fold_score_matches_fit_without_that_fold(settings, frame, small_config):
    table, config = frame.copy(), small_config | {"epochs": 30} | settings
    table.loc[7, ["p", "y"]] = 50, -500  # An outlier exposes leakage into the scaling.
    trial = bpgpu.cross_validate(table, "y", folds=3, **config)
    folds = assign_folds(len(table), 3, config["seed"])
    for fold, scores in enumerate(trial.folds):
        expected = (
            bpgpu.fit(table[folds != fold], "y", **config).evaluate(table[folds == fold]).model
        )
        assert scores.rows == expected.rows
        assert_close(scores.targets["y"].rms, expected.targets["y"].rms, 1e-9)
    assert trial.scores.rows == len(table)


def test_singleton_class_is_misclassified(class_frame, small_config):
    table = class_frame.assign(fruit=class_frame.fruit.mask(class_frame.index == 3, "quince"))
    scores = bpgpu.cross_validate(table, "fruit", **small_config).scores
    assert 0.85 < scores.accuracy < 1
    assert ("quince", "quince") not in scores.confusion


def test_search_ranking_matches_cross_validation(frame):
    config = {"rule": "momentum", "schedule": "constant", "members": 1, "epochs": 60, "seed": 0}
    trials = bpgpu.search(frame, "y", [(), 2, 6, (4, 3)], [1e-4, 0.1, 1e6], folds=2, **config)
    assert [trial.learn_rate for trial in trials] == [0.1] * 4 + [1e-4] * 4 + [1e6] * 4
    assert [(trial.scores, trial.loss) for trial in trials[8:]] == [(None, np.inf)] * 4
    for trial in trials[:4]:
        expected = bpgpu.cross_validate(
            frame, "y", 2, hidden=trial.hidden, learn_rate=0.1, **config
        )
        assert_close(trial.loss, expected.loss, 1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": 1}, "folds must be"),
        ({"folds": 121}, "at most the number of rows .*, got 121"),
        ({"folds": 10**12}, "at most the number of rows"),
        ({"hidden": []}, "must be nonempty"),
        ({"learn_rates": [0]}, "learn_rate must be"),
        ({"checkpoint": "run.npz"}, "checkpoint must be None"),
    ],
)
def test_invalid_search_raises(settings, message, frame):
    with pytest.raises(bpgpu.InputError, match=message):
        bpgpu.search(frame, "y", **{"epochs": 1} | settings)
