import subprocess
import sys

import numpy as np
import pytest

from bpgpu.errors import InputError
from bpgpu.training.splits import HoldOut, assign_folds

SORTED_CLASSES = np.repeat([0, 1, 2], [50, 30, 20])


def split_rows(count, fraction, where="random", seed=None, classes=None):
    return HoldOut(fraction, where, seed).split_rows(count, classes)


def test_random_holdout_is_seeded_and_stratified():
    training, validation = split_rows(100, 0.2, seed=1, classes=SORTED_CLASSES)
    assert sorted([*training, *validation]) == list(range(100))
    assert len(validation) == 20
    assert np.abs(np.bincount(SORTED_CLASSES[validation]) - [10, 6, 4]).max() <= 1
    assert validation.tolist() == split_rows(100, 0.2, seed=1, classes=SORTED_CLASSES)[1].tolist()
    assert validation.tolist() != split_rows(100, 0.2, seed=2, classes=SORTED_CLASSES)[1].tolist()


def test_contiguous_holdout_selects_first_or_last_rows():
    assert split_rows(10, 0.2, "first") == (range(2, 10), range(2))
    assert split_rows(10, 0.2, "last") == (range(8), range(8, 10))


def test_holdout_keeps_every_class_in_training():
    classes = np.array([0] * 9 + [1])
    assert all(9 in split_rows(10, 0.5, seed=seed, classes=classes)[0] for seed in range(20))
    with pytest.raises(InputError, match="removes a class from training"):
        split_rows(100, 0.2, "last", classes=SORTED_CLASSES)


def test_holdout_rejects_three_rows():
    with pytest.raises(InputError, match="3 rows are too few"):
        split_rows(3, 0.3)


def test_folds_are_balanced_within_each_class():
    folds = assign_folds(100, 7, 0, SORTED_CLASSES)
    assert np.ptp(np.bincount(folds)) == 1
    assert all(np.ptp(np.bincount(folds[label == SORTED_CLASSES])) == 1 for label in range(3))


def test_importing_splits_and_options_does_not_import_pandas():
    code = "import sys, bpgpu.training.splits, bpgpu.data.options; print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
