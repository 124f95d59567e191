"""The same values give the same result in every container. PyTorch is optional."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bpgpu
from bpgpu.data.table import to_table

SETTINGS = {"hidden": 4, "epochs": 5, "members": 1, "threads": 1, "random_state": 0}
X = np.random.default_rng(0).integers(-16, 16, (90, 2)) / 8  # Exact in bfloat16.
Y = X[:, 0] - X[:, 1]
MASK = np.arange(90) % 7 == 3
LARGE_INTEGERS = [2**62 + 1, None, 2**62 + 3]


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_masked_elements_become_missing_values(method):
    inputs = np.ma.array(X, mask=np.c_[MASK[::-1], np.roll(MASK, 1)])
    y = np.ma.array(np.where(MASK, 99, Y), mask=MASK)
    frame, series = pd.DataFrame(inputs.filled(np.nan)), pd.Series(y.filled(np.nan))
    expected = getattr(bpgpu.Regressor(**SETTINGS), method)(frame, series)
    for arguments in (inputs, y), (list(inputs), y), (frame.to_numpy(), series.to_numpy()):
        fitted = getattr(bpgpu.Regressor(**SETTINGS), method)(*arguments)
        np.testing.assert_array_equal(fitted.predict(arguments[0]), expected.predict(frame))
        assert fitted.score(*arguments) == expected.score(frame[~MASK], series[~MASK])


@pytest.mark.parametrize("classes", [[1, 2], [2**62 + 1, 2**62 + 2], ["a", "b"], [False, True]])
@pytest.mark.parametrize("container", ["masked", "arrow", "list"])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_missing_labels_preserve_other_labels_exactly(classes, container, method):
    labels = np.array(classes)[(Y > 0) * 1]
    masked = np.ma.array(labels, mask=MASK)
    y = {"masked": masked, "arrow": pa.array(labels, mask=MASK), "list": masked.tolist()}[container]
    fitted = getattr(bpgpu.Classifier(**SETTINGS), method)(X, y)
    assert fitted.classes_.tolist() == classes
    assert fitted.score(X, y) == (fitted.predict(X) == labels)[~MASK].mean()


@pytest.mark.parametrize(
    "data",
    [
        pa.table({"code": LARGE_INTEGERS}),
        pa.record_batch({"code": pa.array(LARGE_INTEGERS, pa.uint64())}),
        {"code": pa.chunked_array([LARGE_INTEGERS])},
        {"code": LARGE_INTEGERS},
        [{"code": value} for value in LARGE_INTEGERS],
        pd.DataFrame({"code": pd.array(LARGE_INTEGERS, "int64[pyarrow]")}),
        np.ma.masked_equal([[2**62 + 1, 1], [0, 1], [2**62 + 3, 1]], 0),
        np.ma.array([(2**62 + 1,), (0,), (2**62 + 3,)], [("code", "i8")], mask=[0, 1, 0]),
    ],
    ids=lambda data: type(data).__name__,
)
def test_to_table_preserves_large_integers_with_nulls(data):
    assert to_table(data).frame.iloc[:, 0].tolist() == [2**62 + 1, pd.NA, 2**62 + 3]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensor_results_match_array_results(dtype, torch):

    def create_tensor(values):
        return torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True)

    def compute_results(convert):
        inputs, y, weights, groups = map(convert, (X, Y, 1.0 + MASK, np.arange(90) // 9 * 1.0))
        regressor = bpgpu.Regressor(**SETTINGS).fit(inputs, y, weights, groups)
        classifier = bpgpu.Classifier(**SETTINGS)
        classifier.partial_fit(inputs, convert((Y > 0) * 1.0), classes=convert([0.0, 1.0, 2.0]))
        network = bpgpu.Network.from_weights([convert(X[:1])], [convert(Y[:1])], "linear", seed=0)
        return [
            regressor.predict(inputs),
            regressor.predict(list(inputs)),
            regressor.score(inputs, y, weights),
            regressor.model_.evaluate(inputs, y, weights=weights).model.loss,
            classifier.predict_proba(inputs),
            bpgpu.recall(network, inputs),
            bpgpu.gradient(network, inputs),
            bpgpu.train(network, inputs, y, 2, pattern_weights=weights).rms,
        ]

    arrays = compute_results(lambda values: np.array(values, np.float32))
    for actual, expected in zip(compute_results(create_tensor), arrays, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_sparse_and_meta_tensors_are_rejected(torch):
    for tensor in torch.tensor(X).to_sparse(), torch.empty(90, 2, device="meta"):
        with pytest.raises(bpgpu.InputError, match=r"X, of type torch\.Tensor"):
            bpgpu.Regressor().fit(tensor, Y)
        with pytest.raises(bpgpu.InputError, match=r"the inputs, of type torch\.Tensor"):
            bpgpu.recall(bpgpu.Network([2, 1]), tensor)


@pytest.mark.parametrize(
    "value", [(row for row in X), {1.0, 2.0}, object()], ids=lambda value: type(value).__name__
)
def test_unsupported_argument_error_names_parameter_and_type(value):
    calls = [
        ("X", lambda: bpgpu.Regressor().fit(value, Y)),
        ("y", lambda: bpgpu.Regressor().fit(X, value)),
        ("y", lambda: bpgpu.Classifier().fit(X, value)),
        ("groups", lambda: bpgpu.Regressor().fit(X, Y, groups=value)),
        ("weights", lambda: bpgpu.Regressor().fit(X, Y, sample_weight=value)),
        ("classes", lambda: bpgpu.Classifier().partial_fit(X, Y > 0, classes=object())),
        ("validation_data", lambda: bpgpu.Regressor().fit(X, Y, validation_data=value)),
        ("y", lambda: bpgpu.Regressor(**SETTINGS).fit(X, Y).score(X, value)),
        ("table", lambda: bpgpu.fit(value, 1)),
        ("inputs", lambda: bpgpu.recall(bpgpu.Network([2, 1]), value)),
    ]
    for name, call in calls:
        type_name = "object" if name == "classes" else type(value).__name__
        with pytest.raises(bpgpu.InputError, match=rf"\b{name}\b.*\b{type_name}\b"):
            call()


@pytest.mark.parametrize("create_cell", [list, tuple, set, np.array, dict.fromkeys])
def test_container_cells_are_rejected_unless_column_is_dropped(create_cell):
    frame = pd.DataFrame({"x": X[:, 0], "tags": [create_cell([index % 2]) for index in range(90)]})
    for method in "fit", "partial_fit":
        with pytest.raises(bpgpu.InputError, match=r"'tags' has a cell of type \w+ in row 1 "):
            getattr(bpgpu.Regressor(**SETTINGS), method)(frame, Y)
        fitted = getattr(bpgpu.Regressor(drop="tags", **SETTINGS), method)(frame, Y)
        assert len(fitted.partial_fit(frame[:5], Y[:5]).predict(frame)) == 90


def test_arrow_list_column_is_rejected():
    table = pa.table({"x": X[:, 0], "y": Y, "tags": [[index % 2] for index in range(90)]})
    for data in table, table.to_pandas(types_mapper=pd.ArrowDtype):
        with pytest.raises(bpgpu.InputError, match="'tags' has a"):
            bpgpu.fit(data, "y")


def test_arrow_indicator_table_is_multilabel():
    indicators = (X > 0).astype(np.int64)
    y = pa.table({"a": indicators[:, 0], "b": indicators[:, 1]})
    fitted = bpgpu.Classifier(**SETTINGS).fit(X, y)
    assert fitted.predict(X).dtype == np.int64
    assert fitted.score(X, y) == bpgpu.Classifier(**SETTINGS).fit(X, indicators).score(
        X, indicators
    )


def test_get_raw_columns_formats_container_cells_as_text():
    table = to_table({"tags": [[1, 2], [3]], "code": [2**70, 1]})
    assert table.get_raw_columns(table.names).to_numpy().tolist() == [["[1, 2]", 2**70], ["[3]", 1]]
    assert table.get_raw_columns([]).shape == (2, 0)
