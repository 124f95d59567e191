"""Loading of a saved `Model`, `Network` or `Trainer`, by the kind of its archive."""

from bpgpu.errors import InputError, require
from bpgpu.model.model import Model
from bpgpu.model.serialization import read_model
from bpgpu.network.network import Network
from bpgpu.network.serialization import read_network
from bpgpu.storage.archive import Archive, open_archive, wrap_file_errors
from bpgpu.storage.files import PathLike
from bpgpu.training.trainer import Trainer


def load(path: PathLike) -> Model | Network | Trainer:
    """Load a `Model`, `Network` or `Trainer`. A checkpoint of `fit` gives its best weights.

    The whole file is validated, and loading it cannot execute code.

    Parameters
    ----------
    path : str or path-like
        An .npz file written by a `save` method, or a checkpoint of `fit`.

    Returns
    -------
    Model, Network or Trainer

    Raises
    ------
    ModelFileError
        If the file is corrupt, or has a newer format version.
    InputError
        If the file cannot be read, or is a checkpoint of training on arrays.

    Examples
    --------
    >>> import tempfile
    >>> import bpgpu
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bpgpu.Network([2, 1], seed=0).save(f"{directory}/network.npz")
    ...     bpgpu.load(f"{directory}/network.npz").layers
    [2, 1]
    """
    with open_archive(path) as archive:
        if archive.kind == "network":
            return read_network(archive)
        if archive.kind == "trainer":
            return Trainer.from_archive(archive)
    return deserialize_model(path, archive)


def load_table_model(path: PathLike) -> Model:
    """Load a `Model` from `path`.

    Raise `InputError` if the file holds a `Network` or a checkpoint of training on arrays.
    """
    with open_archive(path) as archive:
        pass
    return deserialize_model(path, archive)


def deserialize_model(path: PathLike, archive: Archive) -> Model:
    """Deserialize the `Model` in `archive`. `path` is the file name for error messages."""
    require(
        archive.kind != "network",
        f"{path} contains a Network for arrays, not a Model of a table. In Python, read it with "
        "bpgpu.load, and pass it to bpgpu.recall, bpgpu.train or an export function.",
    )
    if archive.kind == "trainer":
        raise InputError(f"{path} contains a Trainer, not a Model. Read it with bpgpu.load.")
    with wrap_file_errors(path):
        if archive.kind == "model" or "encoding" in archive.header["notes"]:
            return Model(*read_model(archive))
    raise InputError(f"{path} is a checkpoint of training on arrays, not a Model of a table.")
