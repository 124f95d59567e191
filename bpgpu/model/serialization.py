"""Serialization of models. docs/model-file.md specifies the format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bpgpu.data.encoding import Encoding
from bpgpu.errors import format_names, require
from bpgpu.metrics import Scores
from bpgpu.model.encoding_serialization import deserialize_encoding, serialize_encoding
from bpgpu.model.intervals import Intervals, ScaleNetwork
from bpgpu.model.member_spec import (
    MemberSpec,
    pack_member_specs,
    read_member_specs,
    require_elements,
)
from bpgpu.model.schema import deserialize_config, serialize_config, serialize_scores
from bpgpu.model.training_log import TrainingLog, pack_logs, unpack_logs
from bpgpu.network.architecture import Architecture
from bpgpu.network.network import Network
from bpgpu.network.serialization import create_networks, pack_networks, read_networks
from bpgpu.network.stack import stack_networks
from bpgpu.storage.archive import Archive, write_archive
from bpgpu.storage.files import PathLike
from bpgpu.storage.schema import FIELD_NAMES, deserialize, get_fields

FALLBACK_PREFIX = "fallback."
"""The name prefix of a checkpoint's fallback arrays, from which `load` creates the ensemble."""
_SCORE_KEYS = "fitted", "stopping", "linear", "best_epoch_scores"
_VERSION_1_SCALINGS = {"input_scaling": "standard", "target_scaling": "standard"}


class ModelContents(NamedTuple):
    """The fields of a `Model` that a file stores, in the same order."""

    encoding: Encoding
    networks: Sequence[Network]
    account: TrainingLog
    baselines: Sequence[Network] = ()
    intervals: Intervals | None = None
    roles: Sequence[MemberSpec] = ()
    label_threshold: float | None = None


def write_model(model: ModelContents, path: PathLike) -> None:
    """Write `model` to `path` atomically."""
    log, unseen = model.account, model.account.unseen_labels
    members, history = pack_logs(log.members)
    architectures, arrays = pack_networks(model.networks)
    header = {
        **architectures,
        **serialize_metadata(model.encoding, log),
        "backend": log.backend,
        "members": members,
        **{key: serialize_scores(get_fields(log)[key]) for key in _SCORE_KEYS},
        "unseen_labels": {name: serialize_scores(scores) for name, scores in unseen.items()},
    }
    if model.label_threshold is not None:
        header["label_threshold"] = float(model.label_threshold)
    arrays |= {"history": history, **pack_member_specs(model.roles)}
    if model.baselines:
        arrays["baselines"] = stack_networks(model.baselines).weights
    if model.intervals:
        named = get_fields(model.intervals.scale) | {"factors": model.intervals.factors}
        arrays |= {f"intervals.{key}": array for key, array in named.items()}
    write_archive(path, Archive("model", header, arrays))


def merge_updated_networks(old: Sequence[Network], new: Sequence[Network]) -> list[Network]:
    """Return `old`, with each network replaced by its match in `new`, if there is one.

    Two networks match if they have the same seed and architecture.
    """
    updated = {(net.seed, net.layout): net for net in new}
    return [updated.get((net.seed, net.layout), net) for net in old]


def serialize_metadata(encoding: Encoding, log: TrainingLog) -> dict[str, Any]:
    """Return the header entries that model files share with a table checkpoint's metadata."""
    return {
        "encoding": serialize_encoding(encoding),
        "recipe": serialize_config(log.recipe),
        "options": log.options,
        "origin": log.origin,
        "weight_column": log.weight_column,
        "class_factors": log.class_factors,
        "choices": log.choices,
        "last_time": log.last_time,
        "validation_digest": log.validation_digest,
        "initial_recipe": log.initial_recipe and serialize_config(log.initial_recipe),
    }


def deserialize_metadata(values: dict[str, Any], version: int) -> tuple[Encoding, TrainingLog]:
    """Return the encoding and training log in `values`, from a file of format `version`."""
    initial_config = values.get("initial_recipe")
    factors, digest = values.get("class_factors", []), values.get("validation_digest")
    log = TrainingLog(
        deserialize_config(({"split": "rows"} if version == 1 else {}) | values["recipe"]),
        (_VERSION_1_SCALINGS if version == 1 else {}) | values["options"],
        origin=deserialize(str | None, values["origin"], "origin"),
        weight_column=deserialize(str | int | None, values["weight_column"], "weight_column"),
        class_factors=deserialize(tuple[float, ...], factors, "class_factors"),
        choices=deserialize(tuple[str, ...], values.get("choices", []), "choices"),
        validation_digest=deserialize(str | None, digest, "validation_digest"),
        last_time=deserialize(float | None, values.get("last_time"), "last_time"),
        initial_recipe=None if initial_config is None else deserialize_config(initial_config),
    )
    return deserialize_encoding(values["encoding"]), log


def read_model(archive: Archive) -> ModelContents:
    """Read the model in `archive`. For a checkpoint of `fit`, use its best weights."""
    if archive.kind != "model":
        return _read_checkpoint(archive)
    header = archive.header
    encoding, base_log = deserialize_metadata(header, header["version"])
    networks, baselines = read_networks(archive, "weights"), []
    if "baselines" in archive.arrays:
        output = encoding.head.default_activation
        architecture = Architecture((encoding.input_count, encoding.output_count), (output,))
        weights = archive.get_array("baselines", (2, architecture.parameter_count))
        baselines = create_networks(architecture, weights, np.ones(weights.shape, bool), [0, 0])
    count, unseen = len(header["members"]), header.get("unseen_labels", {})
    message = f"its header field 'members' must have 0 or {len(networks)} entries, got {count}"
    require(count in (0, len(networks)), message)
    log = replace(
        base_log,
        backend=deserialize(str | None, header["backend"], "backend"),
        members=unpack_logs(header["members"], archive, "history"),
        fitted=_read_scores("fitted", header["fitted"], encoding),
        stopping=_read_scores("stopping", header["stopping"], encoding),
        linear=_read_scores("linear", header.get("linear"), encoding),
        best_epoch_scores=_read_scores(
            "best_epoch_scores", header.get("best_epoch_scores"), encoding
        ),
        unseen_labels=deserialize(dict[str, Scores], unseen, "unseen_labels"),
    )
    specs = read_member_specs(archive, len(networks), encoding.input_count)
    intervals = _read_intervals(archive, encoding.input_count, encoding.output_count)
    threshold = deserialize(float | None, header.get("label_threshold"), "label_threshold")
    return ModelContents(encoding, networks, log, baselines, intervals, specs, threshold)


def _read_scores(key: str, values: Any, encoding: Encoding) -> Scores | None:
    scores: Scores | None = deserialize(Scores | None, values, key)
    if scores:
        has_targets = tuple(scores.targets) == encoding.target_names
        require(
            has_targets or None not in (scores.accuracy, scores.log_loss),
            f"its header field {key!r} must have accuracy and log_loss, or scores for the targets "
            f"[{format_names(encoding.target_names)}], got [{format_names(scores.targets)}]",
        )
    return scores


def _read_intervals(archive: Archive, inputs: int, targets: int) -> Intervals | None:
    """Read and validate the intervals in `archive`, or return None if it stores none.

    `inputs` and `targets` are the model's feature and target counts, which set the array shapes.
    """
    if "intervals.factors" not in archive.arrays:
        return None
    units, levels = (len(archive.arrays[f"intervals.{k}"]) for k in ("hidden_biases", "factors"))
    layer_shapes = (units, inputs + targets), (units,), (targets, units), (targets,)
    shapes = *layer_shapes, (2, targets), (levels, targets)
    names = [f"intervals.{key}" for key in (*FIELD_NAMES[ScaleNetwork], "factors")]
    *scale, factors = arrays = list(map(archive.get_array, names, shapes))
    for name, array in zip(names, arrays, strict=True):
        require_elements(name, array, np.isfinite(array), "finite values")
    require_elements("intervals.factors", factors, factors >= 0, "values >= 0")
    return Intervals(ScaleNetwork(*scale), factors)


def _read_checkpoint(archive: Archive) -> ModelContents:
    encoding, log = deserialize_metadata(archive.header["notes"], archive.header["version"])
    networks = read_networks(archive, "best")
    losses = archive.get_array("stopping.lowest", (len(networks),))
    restarts = archive.header["notes"].get("restarts", log.recipe.restarts)
    networks = [networks[member] for member in select_best_restarts(losses, restarts)]
    if header := archive.header["notes"].get("fallback"):
        names = (name for name in archive.arrays if name.startswith(FALLBACK_PREFIX))
        arrays = {name.removeprefix(FALLBACK_PREFIX): archive.arrays[name] for name in names}
        archive = Archive(archive.kind, header, arrays)
        networks = merge_updated_networks(read_networks(archive, "weights"), networks)
    specs = read_member_specs(archive, len(networks), encoding.input_count)
    return ModelContents(encoding, networks, log, roles=specs)


def select_best_restarts(losses: Any, restarts: int) -> list[int]:
    """Return the index of the lowest loss in each group of `restarts` consecutive `losses`."""
    groups = np.reshape(losses, (-1, restarts))
    return list(np.arange(len(groups)) * restarts + groups.argmin(axis=1))
