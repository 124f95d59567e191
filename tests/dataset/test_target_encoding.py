"""Target encoding: accuracy, absence of leakage, and privacy of rare categories."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.config.settings import Recipe
from bpgpu.data.options import ColumnOptions
from bpgpu.dataset.dataset import encode_dataset
from bpgpu.dataset.shard import Shard
from bpgpu.dataset.target_encoding import MIN_CATEGORY_ROWS
from bpgpu.errors import ModelFileError
from bpgpu.fitting.fit import to_row_source
from bpgpu.model.encoding_serialization import deserialize_encoding, serialize_encoding

SETTINGS = {"hidden": [16], "epochs": 30, "seed": 0}


def make_zip_table(category_count, row_count, signal=1.0, noise=0.1):
    rng = np.random.default_rng(0)
    indices, x = rng.integers(category_count, size=row_count), rng.normal(size=row_count)
    y = signal * rng.normal(size=category_count)[indices] + noise * rng.normal(size=row_count)
    return pd.DataFrame({"zip": [f"z{index}" for index in indices], "x": x, "y": y})


def make_dataset(frame, budget=None, encoding=None, weights=None, **settings):
    options = ColumnOptions(drop=tuple({"shop"} & set(frame)))
    shard = Shard(to_row_source(frame), encoding or ["y"], options, weights, budget)
    return encode_dataset(shard, Recipe(seed=0, **settings), None, encoding)


def get_means(dataset):
    return dataset.samples.inputs[:, dataset.encoding.inputs[0].unseen_index]


def compute_r2(model, frame):
    return 1 - np.mean((np.ravel(model.predict(frame)) - frame.y) ** 2) / frame.y.var()


@pytest.mark.parametrize(("category_count", "row_count"), [(400, 4000), (5000, 30_000)])
def test_frequent_categories_are_learned_and_saved(category_count, row_count, tmp_path):
    frame = make_zip_table(category_count, row_count + 500)
    bpgpu.fit(frame[500:], "y", **SETTINGS | {"epochs": 8, "members": 2}).save(tmp_path / "m.bpgpu")
    row_counts = frame.zip[:500].map(frame.zip[500:].value_counts())
    frequent = frame[:500][row_counts >= MIN_CATEGORY_ROWS]
    assert compute_r2(bpgpu.load(tmp_path / "m.bpgpu"), frequent) > 0.95


@pytest.mark.parametrize("category_count", [101, 400])
def test_noise_target_scores_at_chance_after_warm_start(category_count):
    frame = make_zip_table(category_count, 1200, 0, 1)
    model = bpgpu.fit(frame, "y", **SETTINGS)
    for fitted in model, bpgpu.fit(frame, start_from=model, epochs=30):
        assert min(fitted.account.stopping.loss, fitted.account.linear.loss) > 0.96


def test_training_codes_exclude_validation_targets():
    frame = make_zip_table(300, 2000, 0, 1)
    original = make_dataset(frame)
    split = original.splits[3]
    # Swapping targets between rows preserves the overall mean and variance.
    shuffled = frame.y.to_numpy().copy()
    shuffled[split.validation] = shuffled[split.validation][::-1]
    changed = make_dataset(frame.assign(y=shuffled))
    changed.fold_encoder._priors = original.fold_encoder._priors
    expected, actual = (d.get_rows(range(2000), [d.splits[3]])[0] for d in (original, changed))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.array_equal(expected[split.validation], original.get_rows(split.validation)[0])


def test_search_on_noise_scores_at_chance():
    aucs = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(rng.integers(150, size=(600, 12))).map("k{}".format).add_prefix("c")
        frame["y"] = rng.choice(["no", "yes"], 600)
        log = bpgpu.fit(frame, "y", seed=seed, effort="quick", threads=1).account
        aucs.append([log.stopping.auc, log.linear.auc])
    assert np.mean(aucs, axis=0).max() < 0.55


def get_codes(encoding, category):
    column = encoding.inputs[0]
    return column.feature_table[column.get_index(category), column.unseen_index :]


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_rare_category_is_stored_as_unseen(row_count, tmp_path):
    frame = make_zip_table(300, 2000)
    frame.loc[: row_count - 1, ["zip", "y"]] = "private", 3.0
    paths = tmp_path / "model.npz", tmp_path / "checkpoint.npz"
    bpgpu.fit(frame, "y", **SETTINGS | {"epochs": 1}, checkpoint=paths[1]).save(paths[0])
    for path in paths:
        assert get_codes(bpgpu.load(path).encoding, "private").any() == (row_count == 3)


def test_no_mean_is_stored_for_dominant_weight_or_single_group():
    frame, weights = make_zip_table(300, 2000), np.ones(2000)
    frame.loc[:5, "zip"], weights[0] = "private", 100
    assert get_codes(make_dataset(frame).encoding, "private")[0] != 0
    assert get_codes(make_dataset(frame, weights=weights).encoding, "private")[0] == 0
    grouped = make_dataset(frame.assign(shop=np.arange(2000) // 10), group="shop")
    assert not get_codes(grouped.encoding, "private").any()


def test_warm_start_drops_saved_single_row_means():
    frame = make_zip_table(300, 2000)
    frame.loc[0, "zip"] = "private"
    encoding = make_dataset(frame).encoding
    column, codes = encoding.inputs[0], np.array(encoding.inputs[0].codes)
    codes[:, column.get_index("private")] = 1.5, np.log(2) / 2
    column = replace(column, codes=tuple(map(tuple, codes)))
    saved = replace(encoding, inputs=(column, *encoding.inputs[1:]))
    assert not get_codes(make_dataset(frame[1:], encoding=saved).encoding, "private").any()


def test_chance_duplicates_do_not_leak_class():
    frame = make_zip_table(300, 3000, 0, 1).drop(columns="x")
    dataset = make_dataset(frame.assign(y=frame.y > 0))
    assert abs(np.corrcoef(get_means(dataset), frame.y > 0)[0, 1]) < 0.1


def test_duplicates_and_groups_do_not_leak():
    frame = make_zip_table(300, 1000, 0, 1)
    duplicated = pd.concat([frame, frame])
    grouped = duplicated.assign(x=np.arange(2000.0), shop=[*range(1000)] * 2)
    for dataset in make_dataset(duplicated), make_dataset(grouped, group="shop"):
        assert abs(np.corrcoef(get_means(dataset), duplicated.y)[0, 1]) < 0.12


@pytest.mark.parametrize("settings", [{"validation": 0.2, "hold_out": "last"}, {"time": "x"}])
def test_later_targets_do_not_leak(settings):
    frame = make_zip_table(300, 2000).sort_values("x")
    other = frame.assign(y=np.r_[frame.y[:1900], frame.y[1900:][::-1]])
    first, second = (get_means(make_dataset(f, **settings))[:1700] for f in (frame, other))
    assert first[:1600].std() > 1
    np.testing.assert_allclose(first[:1600], second[:1600], atol=1e-6)


def test_codes_are_independent_of_chunks_and_repeatable():
    frame = make_zip_table(300, 2000)
    unchunked = make_dataset(frame)
    for other in make_dataset(frame, budget=1), make_dataset(frame, encoding=unchunked.encoding):
        np.testing.assert_allclose(other.samples.inputs, unchunked.samples.inputs, atol=1e-6)
        actual, expected = (d.get_rows(range(2000), d.splits[:2])[0] for d in (other, unchunked))
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert other.encoding == unchunked.encoding


def test_few_new_rows_keep_existing_codes():
    frame = make_zip_table(150, 6000)
    encoding = make_dataset(frame).encoding
    assert make_dataset(frame[:100], encoding=encoding).encoding == encoding


def test_single_row_matches_batch_and_unseen_category_has_zero_codes():
    frame = make_zip_table(300, 2000)
    encoding = make_dataset(frame.assign(y=(frame.y * 4).round().astype(str) + "k" * 9)).encoding
    assert len(encoding.inputs[0].codes) == 9
    assert np.array_equal(encoding.encode_inputs(frame[:1]), encoding.encode_inputs(frame)[:1])
    assert not encoding.encode_inputs(frame[:1].assign(zip="new"))[0, -10:-1].any()


@pytest.mark.parametrize(("category_count", "row_count"), [(1000, 5000), (12_000, 60_000)])
def test_repeated_categories_are_not_identifiers(category_count, row_count):
    frame = make_zip_table(category_count, row_count)
    column = make_dataset(frame).encoding.inputs[0]
    assert len(column.categories + column.rare) == frame.zip.nunique()


def test_too_many_classes_raise():
    with pytest.raises(bpgpu.InputError, match="limit is 10,000"):
        make_dataset(make_zip_table(5, 10_001).assign(y=[f"k{index}" for index in range(10_001)]))


def test_corrupt_codes_raise():
    values = serialize_encoding(make_dataset(make_zip_table(300, 2000)).encoding)
    values["inputs"][0]["codes"][0].pop()
    with pytest.raises(ModelFileError, match="corrupt"):
        deserialize_encoding(values)


@pytest.mark.parametrize("settings", [{"classic": True}, {"input_scaling": "none"}])
def test_classic_or_unscaled_inputs_have_no_codes(settings):
    model = bpgpu.fit(make_zip_table(300, 2000), "y", epochs=1, **settings)
    assert model.encoding.input_count == 102


def test_classic_fit_excludes_over_ten_thousand_categories():
    model = bpgpu.fit(make_zip_table(12_000, 40_000), "y", classic=True, epochs=1)
    assert [column.name for column in model.encoding.unused] == ["zip"]


@pytest.mark.parametrize(
    ("category_count", "message"),
    [(300, "a rare category with count 0"), (30, "the category mean")],
)
def test_unseen_category_warning_names_fallback(category_count, message, caplog):
    frame = make_zip_table(category_count, 2000)
    make_dataset(frame).encoding.encode_inputs(frame[:1].assign(zip="new"))
    assert f"treated as {message}: " in caplog.text
