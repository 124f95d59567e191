"""Every model operation, applied to a weighted ensemble."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.errors import InputError, ModelFileError
from bpgpu.model.member_spec import MemberSpec, PiecewiseLinearEncoding
from bpgpu.storage.archive import open_archive, write_archive
from bpgpu.training.results import StopReason

SEARCH = {"effort": "normal", "epochs": 3, "seed": 0}


def make_interrupt_callback(call_index):
    calls = iter(range(1, 10**6))
    return lambda progress: StopReason.INTERRUPTED if next(calls) == call_index else None


def assert_same_predictions(actual, expected, frame):
    np.testing.assert_array_equal(actual.predict(frame), expected.predict(frame))


@pytest.fixture
def dated_frame(frame):
    return frame.assign(day=pd.date_range("2020-01-01", periods=len(frame)))


@pytest.fixture
def ensemble(frame):
    """Return a weighted ensemble of three networks that differ in features, width and depth."""
    model = bpgpu.fit(frame, "y", effort="quick", epochs=3, seed=0)
    networks, specs = [], []
    for index, (source, hidden) in enumerate(
        [([0, 0, 1], [4]), ([1, 0, 2, 0], [6, 3]), ([1], [2])]
    ):
        ones, activations = np.ones(len(source)), ["relu"] * len(hidden) + ["linear"]
        networks.append(bpgpu.Network([len(source), *hidden, 1], activations, seed=index))
        features = PiecewiseLinearEncoding(np.array(source), -ones, ones, 0 * ones, ones)
        specs.append(MemberSpec(features, index + 1.0, index))
    return replace(model.with_networks(model.networks), networks=networks, roles=specs)


def test_weighted_ensemble_round_trips_through_file_and_pickle(ensemble, frame, tmp_path):
    ensemble.save(tmp_path / "m.npz")
    for copy in bpgpu.load(tmp_path / "m.npz"), pickle.loads(pickle.dumps(ensemble)):
        assert_same_predictions(copy, ensemble, frame)
        assert [spec[1:] for spec in copy.roles] == [spec[1:] for spec in ensemble.roles]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("roles", lambda a: a * [1, -1, 1]),
        ("roles", lambda a: np.add(a, [7, 0, 0])),
        ("roles", lambda a: a[::-1]),
        ("features.0", lambda a: np.add(a, [99, 0, 0, 0, 0])),
        ("features.0", lambda a: a * np.nan),
        ("features.1", lambda a: a[1:]),
        ("weights.1", lambda a: a[:, 1:]),
    ],
)
def test_corrupt_weighted_ensemble_raises(ensemble, tmp_path, name, change):
    ensemble.save(path := tmp_path / "m.npz")
    with open_archive(path) as archive:
        arrays = {**archive.arrays, name: change(archive.arrays[name])}
    write_archive(path, archive._replace(arrays=arrays))
    with pytest.raises(ModelFileError, match="corrupt"):
        bpgpu.load(path)


def test_reordered_networks_keep_their_specs(ensemble, frame):
    reversed_model = ensemble.with_networks([item.copy() for item in ensemble.networks[::-1]])
    np.testing.assert_allclose(reversed_model.predict(frame), ensemble.predict(frame), rtol=1e-5)
    assert ensemble.with_networks(ensemble.networks[1:2]).roles == (ensemble.roles[1],)


def test_removing_column_removes_all_its_features(ensemble, frame):
    for source in "p", 1:
        pruned = bpgpu.remove_connections(ensemble, [(1, source, "*")])
        np.testing.assert_array_equal(pruned.predict(frame), pruned.predict(frame.assign(p=0.1)))
    assert_same_predictions(
        bpgpu.restore_connections(pruned, [(1, "p", "*")], ensemble), ensemble, frame
    )


def test_listed_connections_identify_single_weights(ensemble):
    table = bpgpu.list_connections(ensemble)
    assert list(table.query("layer == 1 and member == 2 and node == 1").feature) == [1, 1, 1, 2]
    pruned = bpgpu.list_connections(bpgpu.remove_connections(ensemble, table[table.weight > 0]))
    assert list(pruned.removed) == list(table.weight > 0)


def test_connection_is_removed_from_members_that_have_it(ensemble):
    table = bpgpu.list_connections(bpgpu.remove_connections(ensemble, [(2, 4, 1), (3, 1, 1)]))
    assert table[table.removed][["member", "layer"]].values.tolist() == [[1, 2], [2, 2], [2, 3]]
    with pytest.raises(InputError, match="no 7 among"):
        bpgpu.remove_connections(ensemble, [(2, 7, 1)])


def test_node_shares_are_0_for_absent_units(ensemble, frame):
    first, second = bpgpu.analyse(ensemble, frame).node_shares
    assert first.shape == (3, 6)
    assert not first[2, 2:].any()
    np.testing.assert_allclose([first.sum(axis=1), second.sum(axis=1)], [[1, 1, 1], [0, 1, 0]])


def test_sensitivity_detects_step_between_two_values(ensemble, frame):
    frame = frame.assign(p=np.sign(frame.p - 1e-9))
    step = PiecewiseLinearEncoding(*map(np.array, ([0], [-0.1], [0.1], [0.0], [1.0])))
    linear = bpgpu.Network([1, 1], ["linear"], seed=0)
    model = replace(ensemble, networks=[linear], roles=[MemberSpec(step)])
    low, high = model.predict(frame.iloc[:2].assign(p=[-1, 1]))
    sensitivity = bpgpu.analyse(model, frame).sensitivity
    assert high != low
    assert sensitivity.columns == ("p", "q")
    np.testing.assert_allclose(sensitivity.mean[:, 0], [(high - low) / 2, 0], rtol=1e-4)


@pytest.mark.parametrize("table", ["frame", "dated_frame"])
@pytest.mark.parametrize("is_warm_start", [False, True])
def test_interrupted_fit_predicts_and_resumes(request, ensemble, tmp_path, table, is_warm_start):
    rows, path, calls = request.getfixturevalue(table), tmp_path / "c.npz", []
    settings = SEARCH
    if is_warm_start:
        first = ensemble if table == "frame" else bpgpu.fit(rows, "y", **SEARCH)
        settings = {"start_from": first, "epochs": 3}
    full = bpgpu.fit(rows, "y", callback=calls.append, **settings)
    for call_index in {*range(1, len(calls), 4), len(calls)}:
        stopped = bpgpu.fit(
            rows, "y", callback=make_interrupt_callback(call_index), checkpoint=path, **settings
        )
        assert {item.stop_reason for item in stopped.account.members} == {"interrupted"}
        for model in stopped, bpgpu.load(path):
            assert np.isfinite(model.predict(rows)).all()
            assert not is_warm_start or len(model.networks) == len(full.networks)
        assert_same_predictions(bpgpu.fit(rows, "y", resume=path), full, rows)


def test_early_checkpoint_loads_best_finished_run(frame, tmp_path):
    path, settings = tmp_path / "c.npz", SEARCH | {"epochs": 40}
    bpgpu.fit(frame, "y", callback=make_interrupt_callback(41), checkpoint=path, **settings)
    assert bpgpu.load(path).evaluate(frame).model.targets["y"].r2 > 0.95
    for change in {"epochs": 50}, {"rule": "rprop"}, {"effort": "quick"}:
        with pytest.raises(InputError, match="cannot change: the resumed search"):
            bpgpu.fit(frame, "y", resume=path, **change)


def test_search_past_time_limit_returns_model(frame, dated_frame):
    for rows in frame, dated_frame:
        model = bpgpu.fit(rows, "y", time_limit=1e-6)
        assert {item.stop_reason for item in model.account.members} == {"time_limit"}
        assert np.isfinite(model.predict(rows)).all()


def test_streamed_search_matches_in_memory(frame):
    streamed = bpgpu.fit(frame, "y", memory=2000, **SEARCH).predict(frame)
    np.testing.assert_allclose(streamed, bpgpu.fit(frame, "y", **SEARCH).predict(frame), rtol=1e-3)


def test_pruning_keeps_features_and_detects_changed_rows(frame, info_log):
    model = bpgpu.fit(frame, "y", **SEARCH)
    pruning = bpgpu.prune(model, frame, rounds=1, tolerance=9)
    assert pruning.removed == pytest.approx(0.3, abs=0.01)
    assert pruning.model.roles == model.roles
    assert "scores differ from" not in info_log.text
    bpgpu.prune(model, frame[10:], rounds=1)
    assert "scores differ from" in info_log.text


def test_commands_accept_weighted_ensemble(cli, ensemble, frame, tmp_path):
    frame.to_csv("t.csv", index=False)
    train = "train t.csv -t y --effort quick --epochs 3"
    output = cli(f"{train} --folds 2 --json").parse_json()
    assert sum(item["share"] for item in output["members"]) == pytest.approx(1)
    assert output["cross_validation"][0]["hidden"] is None
    assert "   1  auto " in cli(f"{train} --folds 2 --try-rates 0.01,0.02").out
    assert "Compared 2 presets" in cli(f"{train} --validation-file t.csv").out
    cli("report model.npz t.csv")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Compared 2 presets" in page
    assert "--effort quick" in page
    ensemble.save("ensemble.npz")
    assert len(cli("analyse ensemble.npz t.csv --json").parse_json()["node_shares"]) == 2
    assert "member 3" in cli("analyse ensemble.npz t.csv --nodes").out
    cli("connections ensemble.npz").to_frame()[::2].to_csv("removals.csv", index=False)
    assert (
        "with 32 of 65" in cli("connections ensemble.npz --remove removals.csv -o pruned.npz").out
    )


def test_too_few_groups_raise_before_fit(train, frame, tmp_path):
    output = train(frame, "-t y --group colour --folds 4", status=1).err
    assert "number of groups (3), got 4" in output
    assert not (tmp_path / "model.npz").exists()


def test_refit_reports_epoch_count_reason(train, dated_frame):
    assert (
        "that epoch count had the lowest validation loss"
        in train(dated_frame, "-t y --epochs 5").out
    )


@pytest.mark.parametrize("name", ["group", "time"])
def test_group_and_time_must_be_non_target_columns(frame, small_config, name):
    for values in frame.p, frame.p.to_numpy():
        with pytest.raises(InputError, match="must be a column name or number"):
            bpgpu.fit(frame, "y", **small_config, **{name: values})
    with pytest.raises(InputError, match="other than the target"):
        bpgpu.fit(frame, "y", **small_config, **{name: "y"})
