"""Pickles name only public classes, and those of earlier versions still load completely."""

import copy
import gzip
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest

import bpgpu
from tests.fixtures.compare import assert_close
from tests.fixtures.pickled_models import compute_outputs, create_data

DIRECTORY = Path(__file__).parent / "fixtures/pickles"
PUBLIC_PATHS = {
    "bpgpu.estimators.classifier.Classifier",
    "bpgpu.estimators.regressor.Regressor",
    "bpgpu.model.model.Model",
    "bpgpu.network.network.Network",
}
OLD_CLASSES = {
    "data.cells": "Gaps",
    "data.dates": "DateStyle",
    "data.encoding": "Encoding",
    "data.encoding.columns": "CategoryColumn ClassColumn NumberColumn UnusedColumn",
    "data.encoding.scaling": "Tails",
    "data.encoding.targets": "NumberTarget",
    "data.names": "Lookup",
    "data.table": "Table",
    "estimators": "Classifier Regressor",
    "learning.rate_control": "LearnRateControl",
    "learning.rules": "Adam FastProp LevenbergMarquardt Momentum Rprop",
    "learning.schedules": "Accelerating Constant Cosine",
    "metrics": "ClassScores Scores TargetScores",
    "metrics.ranking": "ClassCurves",
    "model.blend": "Features Role",
    "model.incremental": "Stream",
    "model.intervals": "Intervals ScaleNetwork",
    "model.model": "Model",
    "model.training_log": "MemberLog TrainingLog",
    "network.layout": "Layout",
    "network.network": "Network",
    "settings": "Recipe",
    "training.results": "History StopReason",
}


def read_pickle(version):
    return gzip.decompress((DIRECTORY / version / "models.pickle.gz").read_bytes())


def list_class_paths(data):
    """Load the pickle `data`, and return the paths of the bpgpu objects that it names."""
    paths = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            paths.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(data)).load()
    return {path for path in paths if path.startswith("bpgpu")}


def copy_through_memory_map(value, directory):
    joblib.dump(value, directory / "models.joblib")
    return joblib.load(directory / "models.joblib", mmap_mode="r")


@pytest.fixture
def models():
    return pickle.loads(read_pickle("f3bb5ac"))


@pytest.mark.parametrize("version", ["f3bb5ac", "0.2"])
def test_old_pickle_predicts_stored_outputs(version):
    models = pickle.loads(read_pickle(version))
    expected = json.loads((DIRECTORY / version / "outputs.json").read_text())
    for name, values in compute_outputs(models).items():
        assert_close(values, expected[name], 1e-6)
    assert models["regressor"].rule == bpgpu.Adam(beta1=0.8)
    assert models["regressor"].schedule == bpgpu.Cosine(0.02)
    assert models["unfitted"].rule[3] == bpgpu.LevenbergMarquardt()
    assert models["classifier"].model_.threshold == 0.3
    assert models["incremental"].classes_.tolist() == ["high", "low", "other"]
    assert models["ensemble"].account.unseen_labels == {}
    assert models["regressor"]._incremental_state.prior_weight == 60


def test_every_old_class_path_resolves():
    paths = {f"bpgpu.{m}.{name}" for m, names in OLD_CLASSES.items() for name in names.split()}
    assert list_class_paths(read_pickle("f3bb5ac")) == paths


@pytest.mark.parametrize(
    ("module", "name", "expression"),
    [
        ("pickle", "network.pickle", "value.layers == [2, 3, 1]"),
        ("joblib", "pipeline.joblib", "value[-1].predict([[0.0]]).shape == (1,)"),
    ],
)
def test_old_pickle_loads_in_fresh_process(module, name, expression):
    code = f"import sys, {module}\nvalue = {module}.load(open(sys.argv[1], 'rb'))\n"
    command = sys.executable, "-c", f"{code}assert {expression}", DIRECTORY / "f3bb5ac" / name
    subprocess.run(command, check=True, timeout=120)


@pytest.mark.parametrize(
    "path",
    [
        "learning.rules.Adam",
        "learning.schedules.Cosine",
        "learning.rate_control.LearnRateControl",
        "model.selection.Trial",
        "settings.Recipe",
    ],
)
def test_moved_class_resolves_in_fresh_process(path):
    module, _, name = f"bpgpu.{path}".rpartition(".")
    data = f"c{module}\n{name}\n.".encode()  # The GLOBAL and STOP opcodes.
    code = f"import pickle; assert isinstance(pickle.loads({data!r}), type)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_new_pickle_names_only_public_classes(models):
    assert list_class_paths(pickle.dumps(models)) == PUBLIC_PATHS


@pytest.mark.parametrize(
    "copy_models",
    [
        lambda models, _: pickle.loads(pickle.dumps(models)),
        lambda models, _: copy.deepcopy(models),
        copy_through_memory_map,
    ],
    ids=["pickle", "deepcopy", "memory map"],
)
def test_copy_predicts_saves_and_trains_bitwise_identically(models, copy_models, tmp_path):
    copies, files = copy_models(models, tmp_path), []
    assert compute_outputs(copies) == compute_outputs(models)
    assert copies["classifier"].model_.account.fitted == models["classifier"].model_.account.fitted
    inputs, y, labels = create_data(30, seed=2)
    inputs = inputs.drop(columns="code")
    for version in models, copies:
        version["ensemble"].save(tmp_path / "model.npz")
        files.append((tmp_path / "model.npz").read_bytes())
        version["incremental"].partial_fit(inputs, labels)
        version["classifier"].partial_fit(inputs, labels)
        version["regressor"].partial_fit(inputs, y)
    assert files[0] == files[1]
    assert compute_outputs(copies) == compute_outputs(models)


def test_pickle_preserves_shared_input_encodings(models):
    features = pickle.loads(pickle.dumps(models["ensemble"])).features
    assert len(set(features)) == len(set(models["ensemble"].features)) < len(features)


def test_pickled_network_preserves_masked_weights():
    network = bpgpu.Network([2, 3, 1], seed=0)
    network.masks[0][0, 0] = False
    np.testing.assert_equal(vars(pickle.loads(pickle.dumps(network))), vars(network))
