"""Data loaders. The dataset is resident on the device or streamed from the host in chunks."""

import logging
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpgpu.backends.cuda import driver
from bpgpu.backends.cuda.transfers import MAX_COPY_BYTES, DoubleBuffer, copy_to_device, to_device
from bpgpu.backends.protocol import SPAN_LENGTH, SPLIT_LENGTH, TRAINING, Array, Batch, Job, Rows
from bpgpu.errors import BackendError, InputError

log = logging.getLogger(__name__)


class DeviceChunk(NamedTuple):
    """Samples in device memory, and the (members, SPLIT_LENGTH) table of each member's rows.

    The field names, except `host_splits`, are kernel parameter names.
    """

    inputs: Array
    targets: Array
    loss_parameter: Array
    sample_weights: Array | None
    splits: Array
    row_indices: Array | None
    host_splits: NDArray[np.int64]
    """The host copy of `splits`."""
    batch: int = 0
    batch_size: int = 0
    """If positive, the kernels select mini-batch `batch` of the shuffled training rows."""
    target_jacobian: Array | None = None


class ResidentLoader:
    """A loader that uploads the whole dataset once, as a single chunk."""

    def __init__(self, gpu: driver.Gpu, job: Job) -> None:
        self._batch_size = job.batch_size
        arrays = _get_index_arrays(job)
        indices: Array = gpu.allocate(sum(map(len, arrays)), np.int64) if arrays else None
        starts = dict(zip(map(id, arrays), accumulate(map(len, arrays), initial=0), strict=False))
        for array in arrays:
            copy_to_device(gpu, indices[starts[id(array)] :][: len(array)], array)
        packed = [split.pack_fields(lambda rows: starts.get(id(rows), 0)) for split in job.splits]
        table, dataset = np.array(packed, np.int64)[job.split_indices], job.dataset
        dataset = dataset.replace_arrays(to_device(gpu, array) for array in dataset.arrays)
        rows = {"splits": to_device(gpu, table), "row_indices": indices, "host_splits": table}
        self.chunk = DeviceChunk(
            **vars(dataset), **rows, loss_parameter=_upload_loss_parameter(gpu, job)
        )

    def iter_chunks(
        self, active: NDArray[Any], subsets: range, batch: Batch | None
    ) -> Iterator[DeviceChunk]:
        chunk, size = self.chunk, self._batch_size
        yield chunk if batch is None else chunk._replace(batch=batch.batch_index, batch_size=size)


class StreamingLoader:
    """A loader that gathers rows on the host. Members with the same split share one transfer."""

    def __init__(self, gpu: driver.Gpu, job: Job, capacity: int) -> None:
        self._job, self._capacity, self._arrays = job, capacity, job.dataset.arrays
        self._loss_parameter = _upload_loss_parameter(gpu, job)
        specs = [((capacity, *array.shape[1:]), array.dtype) for array in self._arrays]
        self._buffer = DoubleBuffer(gpu, [((job.member_count, SPLIT_LENGTH), np.int64), *specs])

    def iter_chunks(
        self, active: NDArray[Any], subsets: range, batch: Batch | None
    ) -> Iterator[DeviceChunk]:
        """Yield at least one chunk, so that a pass over zero rows still initializes its sums."""
        (table, *buffers), filled = self._acquire_buffers(), 0
        for members, subset, rows in self._iter_requests(active, subsets, batch):
            while len(rows):
                if filled == self._capacity:
                    yield from self._upload_chunk(table, filled)
                    (table, *buffers), filled = self._acquire_buffers(), 0
                part, rows = rows[: self._capacity - filled], rows[self._capacity - filled :]
                index = slice(part.start, part.stop) if isinstance(part, range) else part
                for buffer, array in zip(buffers, self._arrays, strict=True):
                    buffer[filled : filled + len(part)] = array[index]
                span = subset * SPAN_LENGTH  # The index of its start and count fields.
                table[members, span : span + 2] = filled, len(part)
                filled += len(part)
        yield from self._upload_chunk(table, filled)

    def _iter_requests(
        self, active: NDArray[Any], subsets: range, batch: Batch | None
    ) -> Iterator[tuple[Any, int, Rows]]:
        job = self._job
        if batch is not None and job.batch_size:
            for member in np.flatnonzero(active):
                split, key = job.splits[job.split_indices[member]], batch.keys[member]
                yield member, TRAINING, split.get_batch_rows(key, batch.batch_index, job.batch_size)
            return
        for split_index in np.unique(job.split_indices[active > 0]):
            split, members = job.splits[split_index], job.split_indices == split_index
            for subset in subsets:
                yield members, subset, (split.training, split.validation)[subset]

    def _acquire_buffers(self) -> list[NDArray[Any]]:
        buffers = self._buffer.acquire()
        buffers[0][:] = 0
        return buffers

    def _upload_chunk(self, table: NDArray[np.int64], filled: int) -> Iterator[DeviceChunk]:
        counts = [len(table), *[filled] * len(self._arrays)]
        splits, *arrays = self._buffer.upload(counts)
        dataset = self._job.dataset.replace_arrays(arrays)
        rows: Any = {"splits": splits, "row_indices": None, "host_splits": table}
        yield DeviceChunk(**vars(dataset), **rows, loss_parameter=self._loss_parameter)
        self._buffer.release()


Loader = ResidentLoader | StreamingLoader


def create_loader(gpu: driver.Gpu, job: Job, free: int) -> Loader:
    """Return a resident loader, or a streaming one if host data exceeds the available memory.

    The limit is the lower of `free` bytes and `job.resources.memory`.
    """
    arrays, budget = job.dataset.arrays, job.resources.memory
    required = sum(array.nbytes for array in (*arrays, *_get_index_arrays(job)))
    if not isinstance(arrays[0], np.ndarray) or required <= min(free, budget or free):
        return ResidentLoader(gpu, job)
    capacity = get_chunk_capacity(sum(array[:1].nbytes for array in arrays), free, budget)
    log.info("The dataset exceeds GPU memory, and is streamed in chunks of %d samples.", capacity)
    return StreamingLoader(gpu, job, capacity)


def get_chunk_capacity(row_bytes: int, free: int, budget: int | None) -> int:
    """Return the rows per chunk, such that two chunks fit in both `free` and `budget` bytes."""
    available = min(free, budget or free)
    if 2 * row_bytes > available:
        raise (BackendError if available == free else InputError)(
            f"Streaming requires {2 * row_bytes:,} bytes of GPU memory, got {available:,}. "
            "Increase `memory`, or free GPU memory."
        )
    return max(1, min(available // 2, MAX_COPY_BYTES) // row_bytes)


def _upload_loss_parameter(gpu: driver.Gpu, job: Job) -> Array:
    return to_device(gpu, np.array(job.loss_parameters, job.dataset.targets.dtype))


def _get_index_arrays(job: Job) -> list[NDArray[np.int64]]:
    row_sets = (rows for split in job.splits for rows in (split.training, split.validation))
    return [rows for rows in row_sets if not isinstance(rows, range) and len(rows)]
