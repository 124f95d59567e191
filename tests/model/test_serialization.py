import copy
import json
import os
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bpgpu
from bpgpu.config import limits
from bpgpu.storage import archive
from bpgpu.storage.archive import Archive, open_archive, write_archive
from tests.fixtures.compare import assert_close, get_parameters


def create_hypothesis_settings(example_count):
    return settings(
        max_examples=example_count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture],
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.fixture(params=["regression", "classification"])
def saved_model(request, frame, path, small_config):
    """Return a small model, after saving it to `path`."""
    model = bpgpu.fit(
        frame, "y" if request.param == "regression" else "colour", **small_config | {"epochs": 3}
    )
    model.save(path)
    return model


def read_archive(path):
    with open_archive(path) as opened:
        return opened


def iter_json_paths(value, prefix=()):
    """Yield the path of every nested value in a JSON `value`."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (*prefix, key)
        yield from iter_json_paths(value[key], (*prefix, key))


def replace_json_value(header, json_path, value):
    part = header = copy.deepcopy(header)
    for key in json_path[:-1]:
        part = part[key]
    part[json_path[-1]] = value
    return header


@create_hypothesis_settings(25)
@given(
    name=st.text(min_size=1, max_size=6).map("x{}x".format),
    scale=st.floats(1e-30, 1e30),
    target=st.sampled_from(["colour", "y", ["y", "q"]]),
    hidden=st.lists(st.integers(1, 5), max_size=3),
    members=st.integers(1, 3),
    precision=st.sampled_from(["float32", "float64"]),
    classic=st.booleans(),
    seed=st.integers(0, 2**63 - 1),
)
def test_round_trip_is_exact(frame, path, name, scale, target, **config):
    table = frame.assign(p=frame.p * scale, y=frame.y * scale).rename(columns={"p": name})
    model = bpgpu.fit(table, target, epochs=2, **config)
    model.save(path)
    first, loaded = path.read_bytes(), bpgpu.load(path)
    assert (loaded.encoding, loaded.account.recipe) == (model.encoding, model.account.recipe)
    assert loaded.predict(table).tobytes() == model.predict(table).tobytes()
    loaded.save(path)
    assert path.read_bytes() == first


@create_hypothesis_settings(150)
@given(fraction=st.floats(0, 1, exclude_max=True), xor_mask=st.integers(0, 255))
def test_corrupted_file_raises_or_loads_unchanged(saved_model, path, fraction, xor_mask):
    data, corrupt = bytearray(path.read_bytes()), path.with_name("corrupt.npz")
    offset = int(fraction * len(data))
    data[offset] ^= xor_mask
    corrupt.write_bytes(data if xor_mask % 4 else data[:offset])
    try:
        loaded = bpgpu.load(corrupt)
    except bpgpu.ModelFileError:
        return
    assert (get_parameters(loaded) == get_parameters(saved_model)).all()
    assert loaded.encoding == saved_model.encoding


def test_modified_header_with_valid_digest_raises_or_predicts(saved_model, path, frame):
    original, failures = read_archive(path), []
    for json_path in iter_json_paths(original.header):
        for invalid in (None, "text", -1, 10**400, [], {"a": 1}):
            write_archive(
                path,
                original._replace(header=replace_json_value(original.header, json_path, invalid)),
            )
            try:
                model = bpgpu.load(path)
                model.predict_frame(frame[:2])
                assert repr(model).startswith(f"Model({saved_model.encoding.task} of [")
                for scores in filter(None, [model.account.fitted, model.account.stopping]):
                    assert ("RMS" if scores.targets else "accuracy") in str(scores)
                assert isinstance(model.account.backend, str | None)
                assert isinstance(model.account.origin, str | None)
            except bpgpu.InputError:
                pass
            except Exception as error:
                failures.append((json_path, invalid, error))
    assert not failures


@pytest.mark.parametrize("name", ["weights", "masks", "seeds", "history", "baselines"])
@pytest.mark.parametrize(
    "change",
    [np.transpose, lambda a: a[1:], lambda a: a.astype("U3"), lambda a: a.astype(complex)],
    ids=["transposed", "short", "text", "complex"],
)
def test_modified_array_with_valid_digest_raises(name, change, saved_model, path):
    original = read_archive(path)
    original.arrays[name] = change(np.atleast_2d(original.arrays[name]))
    write_archive(path, original)
    with pytest.raises(bpgpu.ModelFileError, match="corrupt"):
        bpgpu.load(path)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_weight_raises(value, saved_model, path):
    original = read_archive(path)
    original.arrays["weights"][0, 3] = value
    write_archive(path, original)
    with pytest.raises(bpgpu.ModelFileError, match="NaN or infinite"):
        bpgpu.load(path)


def test_file_edited_with_numpy_raises(saved_model, path):
    arrays = dict(np.load(path))
    arrays["weights"][0, 0] = np.nextafter(arrays["weights"][0, 0], 9)
    np.savez(path, **arrays)
    with pytest.raises(bpgpu.ModelFileError, match="but the checksum is"):
        bpgpu.load(path)


def test_newer_format_version_raises(path):
    write_archive(path, Archive("model", {"version": archive.VERSION + 1}, {}))
    with pytest.raises(bpgpu.ModelFileError, match="Upgrade bpgpu"):
        bpgpu.load(path)


def test_embedded_pickle_is_not_executed(saved_model, path, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(path, **dict(np.load(path)) | {"weights": np.array([Marker()])})
    with pytest.raises(bpgpu.ModelFileError):
        bpgpu.load(path)
    assert not (tmp_path / "ran").exists()


def test_decompressed_size_above_limit_raises(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MODEL_BYTES", 1000)
    monkeypatch.setattr(archive, "MAX_HEADER_BYTES", 1000)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as container:
        container.writestr("weights.npy", bytes(10_000))
    with pytest.raises(bpgpu.ModelFileError, match="Too many bytes"):
        bpgpu.load(path)


def test_array_checkpoint_and_model_file_are_not_interchangeable(saved_model, path, samples):
    network = bpgpu.Network([3, 2])
    with pytest.raises(bpgpu.InputError, match="not a checkpoint"):
        bpgpu.train(network, *samples, resume=path)
    bpgpu.train(network, *samples, 1, checkpoint=path)
    with pytest.raises(bpgpu.InputError, match="not a Model of a table"):
        bpgpu.load(path)


def test_version_1_files_predict_and_resume(repository_root):
    directory = repository_root / "tests/fixtures/version-1"
    table = pd.read_csv(directory / "table.csv")
    expected = json.loads((directory / "predictions.json").read_text())
    assert_close(bpgpu.load(directory / "model.npz").predict(table), expected, 1e-10)
    assert_close(
        bpgpu.fit(table, resume=directory / "checkpoint.npz").predict(table), expected, 1e-8
    )


def test_version_2_files_predict_and_resume(repository_root):
    directory = repository_root / "tests/fixtures/version-2"
    table = pd.read_csv(directory / "table.csv")
    expected = json.loads((directory / "predictions.json").read_text())
    rows, ensemble = pd.DataFrame(expected["rows"]), bpgpu.load(directory / "model.npz")
    assert_close(ensemble.predict(rows), expected["blend"], 1e-10)
    assert_close(np.array(ensemble.predict_interval(rows, 0.9)), expected["interval"], 1e-6)
    assert_close(bpgpu.load(directory / "checkpoint.npz").predict(rows), expected["so_far"], 1e-10)
    resumed = bpgpu.fit(table, resume=directory / "checkpoint.npz")
    assert_close(resumed.predict(rows), expected["resumed"], 1e-8)
    assert bpgpu.fit(table, start_from=directory / "checkpoint.npz", epochs=2).account.stopping
