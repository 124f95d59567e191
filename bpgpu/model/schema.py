"""The serialization keys of a model's classes, in model files and in pickles.

The string literals are part of the file format, and must not change. A new field needs a default
value, and a new key at the field's position in the key list.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from types import SimpleNamespace
from typing import Any

from bpgpu.config.declaration import parse_settings
from bpgpu.config.settings import Recipe
from bpgpu.data.cell_parsing import MissingCodes
from bpgpu.data.dates import DateStyle
from bpgpu.data.encoding import Encoding, columns
from bpgpu.data.encoding.scaling import Tails
from bpgpu.data.encoding.targets import NumberTarget
from bpgpu.data.table import Table
from bpgpu.metrics import ClassScores, Scores, TargetScores
from bpgpu.metrics.ranking import ClassCurves
from bpgpu.model.config import validate_config
from bpgpu.model.intervals import Intervals, ScaleNetwork
from bpgpu.model.member_spec import MemberSpec, PiecewiseLinearEncoding
from bpgpu.model.training_log import MemberLog, TrainingLog
from bpgpu.optim.parsing import CONFIG_CLASSES, build_config, format_spec
from bpgpu.storage.migration import register_old_path
from bpgpu.storage.schema import FIELD_NAMES, VARIANTS, get_fields, register_schema, serialize

_NUMERIC_KEYS = """name kind start fill offset scale min max flags_gaps periods off on tails bulk
    date_style"""
_TARGET_KEYS = f"{_NUMERIC_KEYS} floor ceiling shift is_robust is_constant"
_CATEGORY_KEYS = "name kind start levels rare flags_gaps fallback off on codes"
_CLASS_KEYS = "name kind classes off on threshold"
_ENCODING_KEYS = "inputs targets unused names named gaps decimal date_order numbered"
_TABLE_KEYS = "frame origin named default_targets row_word typed decimal date_order numbered exact"
_TARGET_SCORE_KEYS = "rms bias largest_error correlation r2 tolerance within_tolerance coverage mae"
_SCORE_KEYS = """rows targets accuracy log_loss confusion balanced_accuracy auc average_precision
    classes curves weighted"""
_CURVE_KEYS = "false_positive_rate recall precision predicted observed"
_SCALE_NETWORK_KEYS = "hidden_weights hidden_biases output_weights output_biases bounds"
_LOG_KEYS = """recipe options backend members fitted stopping origin weight_column class_factors
    choices linear best_epoch_scores unseen_labels last_time initial_recipe validation_digest"""
_CONFIG_KEYS = """loss rule schedule reduction epochs batch_size patience monitor goal time_limit
    precision effort classic hidden transfer learn_rate momentum fast_prop weight_decay members
    restarts validation hold_out split time group class_weights threshold seed"""

register_schema(columns.NumberColumn, "data.encoding.columns.NumberColumn", _NUMERIC_KEYS)
register_schema(columns.CategoryColumn, "data.encoding.columns.CategoryColumn", _CATEGORY_KEYS)
register_schema(columns.ClassColumn, "data.encoding.columns.ClassColumn", _CLASS_KEYS)
register_schema(columns.UnusedColumn, "data.encoding.columns.UnusedColumn", "name reason constant")
register_schema(NumberTarget, "data.encoding.targets.NumberTarget", _TARGET_KEYS)
register_schema(Tails, "data.encoding.scaling.Tails", "below above width")
register_schema(DateStyle, "data.dates.DateStyle", "order last_year zoned")
register_schema(MissingCodes, "data.cells.Gaps", "missing not_missing")
register_schema(Encoding, "data.encoding.Encoding", _ENCODING_KEYS)
register_schema(Table, "data.table.Table", _TABLE_KEYS)
register_schema(TargetScores, "metrics.TargetScores", _TARGET_SCORE_KEYS)
register_schema(ClassScores, "metrics.ClassScores", "rows precision recall auc average_precision")
register_schema(ClassCurves, "metrics.ranking.ClassCurves", _CURVE_KEYS)
register_schema(Scores, "metrics.Scores", _SCORE_KEYS)
register_schema(PiecewiseLinearEncoding, "model.blend.Features", "source low high shift scale")
register_schema(MemberSpec, "model.blend.Role", "features share fold")
register_schema(ScaleNetwork, "model.intervals.ScaleNetwork", _SCALE_NETWORK_KEYS)
register_schema(Intervals, "model.intervals.Intervals", "scale factors")
register_schema(MemberLog, "model.training_log.MemberLog", "history stop_reason epochs kept_epoch")
register_schema(TrainingLog, "model.training_log.TrainingLog", _LOG_KEYS)
register_schema(Recipe, "settings.Recipe", _CONFIG_KEYS)
register_old_path(SimpleNamespace, "data.names.Lookup")  # A cached property, which is dropped.

_INPUT_CLASSES = dict.fromkeys(["number", "date"], columns.NumberColumn)
VARIANTS[columns.InputColumn] = {**_INPUT_CLASSES, "category": columns.CategoryColumn}
VARIANTS[columns.TargetColumn] = {"number": NumberTarget, "class": columns.ClassColumn}


def serialize_scores(scores: Scores | None) -> dict[str, Any] | None:
    """Convert `scores` to JSON values, without the confusion matrix and the curves."""
    if scores is None:
        return None
    keys = "accuracy log_loss balanced_accuracy auc average_precision classes"
    values, keys = get_fields(scores), "targets" if scores.targets else keys
    return {key: serialize(values[key]) for key in ("rows", "weighted", *keys.split())}


def serialize_config(config: Recipe) -> dict[str, Any]:
    """Convert the settings of a resolved `config` that differ from their defaults to JSON."""
    pairs = zip(get_fields(config).items(), fields(config), strict=True)
    values = {key: value for (key, value), field in pairs if value != field.default}
    specs = {k: format_spec(k, build_config(k, values[k])) for k in values if k in CONFIG_CLASSES}
    return _to_builtin(values | specs)


def deserialize_config(values: Mapping[str, Any]) -> Recipe:
    """Create a validated `Recipe` from the JSON `values` that `serialize_config` returns."""
    names = FIELD_NAMES[Recipe]
    (config,) = parse_settings({names.get(key, key): values[key] for key in values}, Recipe)
    validate_config(config)
    keys = (key for key in CONFIG_CLASSES if values.get(key) is not None)
    return replace(config, **{names[key]: build_config(key, values[key]) for key in keys})


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, str | bool):
        return value
    if isinstance(value, Sequence):
        return [_to_builtin(item) for item in value]
    return int(value) if isinstance(value, Integral) else float(value)
