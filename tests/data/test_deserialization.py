"""Deserialization restores the types in a stored encoding, and rejects invalid values."""

import json
import math

import pandas as pd
import pytest

from bpgpu.data.encoding import fit_encoding
from bpgpu.errors import ModelFileError
from bpgpu.model.encoding_serialization import deserialize_encoding, serialize_encoding


@pytest.fixture
def serialized():
    frame = pd.DataFrame({"x": [1.0, 2, 4, 8], "k": list("pqpq"), "y": list("aabb")})
    return json.loads(json.dumps(serialize_encoding(fit_encoding(frame, ["y"]))))


@pytest.mark.parametrize("classes", [[1, 2**70], [1.0, 2.5], [False, True], ["1", "true"]])
def test_deserialization_preserves_class_types(serialized, classes):
    serialized["targets"][0]["classes"] = classes
    assert repr(deserialize_encoding(serialized).classes) == repr(tuple(classes))


def test_absent_optional_field_uses_default(serialized):
    expected = deserialize_encoding(serialized)
    del serialized["inputs"][0]["periods"]
    assert deserialize_encoding(serialized) == expected


@pytest.mark.parametrize(
    "overrides", [{"fill": math.nan}, {"max": math.inf}, {"start": "0"}, {"kind": "class"}]
)
def test_invalid_column_field_raises_model_file_error(serialized, overrides):
    serialized["inputs"][0] |= overrides
    with pytest.raises(ModelFileError, match="corrupt"):
        deserialize_encoding(serialized)
