"""The fingerprint of a run: digests of the data and settings that resuming must not change.

Checkpoints store the digests under their keys, so neither a key nor a hashed string may change.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from bpgpu.backends.mpi import Ranks
from bpgpu.backends.protocol import Dataset, Job, Rows, Split
from bpgpu.inference.arrays import to_host
from bpgpu.network.loss import get_default_loss
from bpgpu.optim.shuffle import GOLDEN_GAMMA, permute_uint64
from bpgpu.storage.schema import TAGS
from bpgpu.training import schema  # noqa: F401  It registers the stored names.

Hashes = NDArray[np.uint64]
_CHUNK_VALUE_COUNT = 1 << 18


def compute_fingerprint(job: Job, methods: Sequence[object], ranks: Ranks) -> dict[str, str]:
    """Compute the digests of `job` and its optimizers and schedules, for any number of ranks."""
    settings = [_describe_settings(method) for method in methods]
    if job.loss != get_default_loss(job.architecture.activations[-1]):
        settings.append(_describe_settings(job.loss, job.loss.name.title().replace("_", "")))
    if job.dataset.target_jacobian is not None:
        settings.append(job.jacobian_weight)
    layout = f"Layout(sizes={job.architecture.sizes}, transfers={job.architecture.activations})"
    numerics = job.precision, job.batch_size or None, job.mean_reduction
    split_hashes = sum(ranks.allgather(_sum_split_hashes(job)))
    return {
        "layers, transfer functions or masks": _compute_digest(np.array(layout, bytes), job.masks),
        "precision, batch size or reduction": _compute_digest(*numerics),
        "rule or schedule settings": _compute_digest(*settings),
        "data or validation rows": _compute_digest(job.split_indices, split_hashes),
    }


def compute_validation_digest(dataset: Dataset, splits: Sequence[Split], ranks: Ranks) -> str:
    """Hash each split's validation rows, independently of row order and the number of ranks."""
    chunks = _iter_row_hashes(Dataset(dataset.inputs, dataset.targets), range(len(dataset.inputs)))
    hashes = np.concatenate([np.zeros(0, np.uint64), *chunks])
    sums = np.array([hashes[np.asarray(split.validation, np.intp)].sum() for split in splits])
    return _compute_digest(sum(ranks.allgather(sums)))


def _describe_settings(settings: object, name: str = "") -> object:
    """Return the stored class name and the field values of `settings`, for hashing.

    Numbers are normalized, so that 1, 1.0 and float64(1) give the same result.
    """
    name = name or TAGS.get(type(settings), type(settings).__name__).rpartition(".")[2]
    return name, [value if value is None else float(value) for value in vars(settings).values()]


def _sum_split_hashes(job: Job) -> Hashes:
    """Sum the hashes of the training rows, and of the validation rows, of each split of `job`.

    The hash of a training row includes its row index.
    """
    dataset = job.dataset
    hash_all = functools.cache(lambda: np.concatenate([*hash_rows(range(len(dataset.inputs)))]))

    def hash_rows(rows: Rows) -> Iterable[Hashes]:
        return _iter_row_hashes(dataset, rows) if isinstance(rows, range) else [hash_all()[rows]]

    sums = np.zeros((len(job.splits), 2, 1), np.uint64)
    for (training, validation), split in zip(sums, job.splits, strict=True):
        offset = split.before
        for hashes in hash_rows(split.training):
            indices = np.arange(offset, offset + len(hashes), dtype=np.uint64)
            training += _mix_hashes(hashes + indices).sum()
            offset += len(hashes)
        for hashes in hash_rows(split.validation):
            validation += hashes.sum()
    return sums


def _iter_row_hashes(dataset: Dataset, rows: range) -> Iterator[Hashes]:
    step = max(1, _CHUNK_VALUE_COUNT // dataset.inputs.shape[1])
    for start in rows[::step]:
        parts = [to_host(array[start : min(start + step, rows.stop)]) for array in dataset.arrays]
        words = np.ascontiguousarray(np.column_stack(parts)).view(np.uint32)
        factors = _mix_hashes(np.arange(words.shape[1], dtype=np.uint64)) | np.uint64(1)
        yield _mix_hashes(words @ factors)


def _mix_hashes(values: Hashes) -> Hashes:
    return permute_uint64(values, np.array([GOLDEN_GAMMA]))


def _compute_digest(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()
