"""The keys, array names and digests of saved files match `stored-names.json`."""

import json
from dataclasses import dataclass

import pytest

import bpgpu
from bpgpu.model.schema import serialize_scores
from bpgpu.storage.schema import register_schema
from bpgpu.training.stopping import STOP_REASONS
from tests.fixtures.stored_names import PINNED_PATH, collect_array_names, collect_table_names

PINNED = json.loads(PINNED_PATH.read_text())


def test_array_checkpoint_names_and_digests_match_snapshot(tmp_path):
    assert collect_array_names(tmp_path) == PINNED["arrays"]


def test_model_and_checkpoint_names_match_snapshot(tmp_path):
    assert collect_table_names(tmp_path) == PINNED["tables"]


def test_stop_reason_indices_are_stable():
    expected = "epochs patience goal time_limit callback interrupted diverged converged"
    assert list(STOP_REASONS) == expected.split()


@pytest.mark.parametrize("target", ["y", "colour"])
def test_json_score_keys_match_model_file(frame, small_config, target):
    scores = bpgpu.fit(frame, target, **small_config).account.fitted
    assert json.dumps(scores.to_json()) == json.dumps(serialize_scores(scores))


def test_field_without_stored_key_raises_at_registration():
    @dataclass
    class Point:
        x: float
        y: float

    with pytest.raises(ValueError, match="zip"):
        register_schema(Point, "stored.Point", "x")
