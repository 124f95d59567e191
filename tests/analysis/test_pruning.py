"""Pruning, evaluated on a separate test set."""

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.analysis.connections import count_connections
from bpgpu.analysis.pruning import prune_network
from bpgpu.analysis.saliency import compute_saliencies


def make_dataset(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(-1, 1, (rows, 8)), columns=list("abcdefgh"))
    return frame.assign(y=np.sin(2 * frame.a) + frame.b * frame.c + rng.normal(0, 0.1, rows))


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden": [32, 32], "transfer": "relu", "rule": "adam", "batch_size": 64, "members": 2},
        {"hidden": [48], "transfer": "sigmoid", "rule": "rprop", "epochs": 300, "members": 1},
    ],
)
def test_prune_halves_oversized_network_within_2_percent_rmse(settings):
    training, test = make_dataset(1500, 0), make_dataset(5000, 1)
    model = bpgpu.fit(training, "y", **{"epochs": 60, "seed": 0} | settings)
    pruning = bpgpu.prune(model, training)
    active_count, total_count = count_connections(pruning.model.networks)
    assert pruning.removed == 1 - active_count / total_count >= 0.5
    before, after = (m.evaluate(test).model.targets["y"].rms for m in (model, pruning.model))
    assert before < 0.15
    assert after <= 1.02 * before
    assert pruning.rounds[0].scores.targets == model.account.stopping.targets
    assert pruning.rounds[pruning.selected_round].scores == pruning.model.account.stopping
    assert not any(
        record.within_tolerance for record in pruning.rounds[pruning.selected_round + 1 :]
    )


def test_prune_does_not_warn_if_retraining_has_no_improvement(frame, small_config, info_log):
    model = bpgpu.fit(frame, "y", **small_config)
    bpgpu.prune(model, frame, step=0.01, rounds=1, epochs=1, learn_rate=1)
    assert "Round 1" in info_log.text
    assert "No epoch improved" not in info_log.text


def test_saliency_equals_mean_squared_output_change():
    network = bpgpu.Network([3, 4, 3, 1], ["gaussian", "sigmoid", "linear"], seed=0)
    network.weights[0][2, 1] = 1e-3
    inputs = np.random.default_rng(0).normal(2, 1, (200, 3))
    pruned = prune_network(network, inputs, 0.01)
    assert np.argwhere(~pruned.masks[0]).tolist() == [[2, 1]]
    after, before = (bpgpu.recall(n, inputs, precision="float64") for n in (pruned, network))
    saliency = compute_saliencies(network, inputs)[0][0][2, 1]
    assert np.mean((after - before) ** 2) == pytest.approx(saliency, rel=0.01)


def test_prune_stops_after_two_consecutive_degraded_rounds(frame, small_config):
    rounds = bpgpu.prune(bpgpu.fit(frame, "y", **small_config), frame, rounds=50).rounds
    errors = np.array([record.scores.targets["y"].rms for record in rounds])
    is_degraded = errors > 1.2 * 1.01 * errors[0]
    assert np.flatnonzero(is_degraded[1:] & is_degraded[:-1]).tolist() == [len(rounds) - 2]


def test_prune_returns_minimal_model_unchanged(frame, small_config):
    model = bpgpu.fit(frame, "y", **small_config | {"hidden": [], "inputs": ["p"]})
    pruning = bpgpu.prune(model, frame)
    assert (pruning.model, pruning.removed) == (model, 0)
    assert [record.connections for record in pruning.rounds] == [1, 0]


def test_prune_requires_validation_rows_and_warns_on_different_data(frame, small_config, info_log):
    model = bpgpu.fit(frame, "y", validation=0, **small_config)
    with pytest.raises(bpgpu.InputError, match="validation rows"):
        bpgpu.prune(model, frame)
    assert (
        bpgpu.prune(model, frame, validation_data=frame[:30], rounds=1).rounds[1].scores.rows == 30
    )
    model = bpgpu.fit(frame, "y", **small_config)
    bpgpu.prune(model, frame, rounds=1)
    assert "scores differ" not in info_log.text
    bpgpu.prune(model, frame[::-1], rounds=1)
    assert "scores differ" in info_log.text


def test_prune_stops_after_interrupted_round(frame, small_config):
    model = bpgpu.fit(frame, "y", **small_config)
    pruning = bpgpu.prune(
        model, frame, tolerance=100, callback=lambda _: bpgpu.StopReason.INTERRUPTED
    )
    assert len(pruning.rounds) == 2


def test_prune_command_reports_rounds_of_classic_classifier(cli, train, class_frame):
    train(class_frame, "-t fruit --classic --hidden 16 --transfer sigmoid")
    result = cli(
        "prune model.npz table.csv --rounds 2 --step 0.5 --tolerance 100 --json"
    ).parse_json()
    assert [record["connections"] for record in result["rounds"]] == [80, 40, 20]
    assert [list(record) for record in result["rounds"]] == [["connections", "scores", "holds"]] * 3
    assert (result["kept"], result["removed"]) == (2, 0.75)
    assert count_connections(bpgpu.load("pruned.npz").networks) == (20, 80)
    outcome = cli("prune pruned.npz table.csv --rounds 1 -o second.npz")
    assert "(kept)" in outcome.out
    assert "Round 1" in outcome.err
    assert " 0 epochs" not in outcome.err
    assert "must differ from" in cli("prune model.npz table.csv -o model.npz", status=1).err
    assert "step" in cli("prune model.npz table.csv --step 1", status=1).err


def test_prune_reuses_sample_weight_column(frame, small_config):
    model = bpgpu.fit(frame.assign(w=frame.p + 2), "y", weights="w", **small_config)
    pruning = bpgpu.prune(model, frame.assign(w=frame.p + 2), rounds=1, tolerance=100)
    assert (pruning.selected_round, pruning.model.account.weight_column) == (1, "w")


def test_prune_removes_nothing_from_disconnected_model(frame, small_config):
    disconnected = bpgpu.remove_connections(
        bpgpu.fit(frame, "y", **small_config), [("*", "*", "*")]
    )
    assert bpgpu.prune(disconnected, frame).removed == 0


def test_prune_logs_data_warnings_once(frame, small_config, caplog):
    frame.loc[3, "y"] = None
    model = bpgpu.fit(frame, "y", **small_config)
    caplog.clear()
    assert len(bpgpu.prune(model, frame, rounds=2).rounds) == 3
    assert caplog.text.count("Dropped 1 row") == 1
