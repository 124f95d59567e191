"""Runs with many members: no Python call per member, and no aliasing between results."""

import pickle
from dataclasses import fields

import numpy as np
import pytest

import bpgpu
from bpgpu.network.bulk import MAX_SHARED_BYTES
from bpgpu.network.stack import BATCH_MEMBERS, snapshot_networks, stack_networks, unstack_networks
from tests.fixtures.calls import count_python_calls
from tests.fixtures.compare import get_parameters


def create_networks(count, width=5):
    return [bpgpu.Network([3, width, 2], seed=seed) for seed in range(count)]


def list_arrays(result):
    network, series = result.network, vars(result.history).values()
    arrays = [*network.weights, *network.biases, *network.masks, *series]
    return [array for array in arrays if array is not None]


@pytest.mark.parametrize(
    "settings",
    [{}, {"rule": bpgpu.Adam(), "validation": 0.2, "patience": 5, "batch_size": 16}],
    ids=["default", "adam"],
)
def test_training_makes_no_python_call_per_member(samples, settings):
    def count_calls(networks):
        return count_python_calls(
            lambda: bpgpu.train_many(networks, *samples, 1, backend="cpu", threads=1, **settings)
        )

    assert count_calls(create_networks(1000)) < count_calls(create_networks(100)) + 900 // 4


def test_inference_makes_no_python_call_per_member(samples):
    def count_calls(networks):
        return count_python_calls(lambda: bpgpu.recall(networks, samples[0], threads=1))

    assert count_calls(create_networks(2000, 20)) < count_calls(create_networks(1000, 20)) + 100


def test_stack_and_snapshot_cover_every_member_batch():
    networks = create_networks(BATCH_MEMBERS + 2) + create_networks(2, width=3)
    stacked, contents = stack_networks(networks), snapshot_networks(networks)
    restored = unstack_networks(stacked.layout, stacked.weights, networks)
    np.testing.assert_equal(
        list(map(get_parameters, restored)), list(map(get_parameters, networks))
    )
    for member in 0, BATCH_MEMBERS - 1, BATCH_MEMBERS, -1:
        assert snapshot_networks(networks) == contents
        networks[member].masks[1][0, 0] = False
        assert snapshot_networks(networks) != contents
        networks[member].masks[1][0, 0] = True


def test_results_are_disjoint_writable_and_picklable(samples):
    networks = create_networks(3)
    results = bpgpu.train_many(networks, *samples, 2, validation=[0.2, None, 0.2])
    copies = pickle.loads(pickle.dumps(results))
    assert list(vars(results[1])) == [field.name for field in fields(bpgpu.Result)]
    assert vars(results[1].network).keys() == vars(networks[1]).keys()
    assert [result.history.validation_rms is None for result in results] == [False, True, False]
    for array in list_arrays(results[1]):
        assert array.flags.c_contiguous
        array[...] = 0
    assert networks[1].masks[0].all()
    assert get_parameters(copies[1]).any()
    for member in 0, 2:
        np.testing.assert_equal(list_arrays(results[member]), list_arrays(copies[member]))


def test_result_retains_bounded_shared_memory(samples):
    result = bpgpu.train_many(create_networks(500, 40), *samples, 20)[250]
    assert max(array.base.nbytes for array in list_arrays(result)) <= MAX_SHARED_BYTES
    assert len(pickle.dumps(result)) < 2 * sum(array.nbytes for array in list_arrays(result))
