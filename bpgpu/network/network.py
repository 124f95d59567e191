"""A multilayer perceptron: its weights, biases and masks."""

import secrets
from collections.abc import Collection, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any, Never, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bpgpu.config.checks import require_seed
from bpgpu.config.declaration import raise_unknown_setting
from bpgpu.errors import InputError, require
from bpgpu.network.activations import ACTIVATIONS, Floats
from bpgpu.network.architecture import Architecture
from bpgpu.network.packing import pack_groups
from bpgpu.runtime.conversion import convert_to_host
from bpgpu.storage.archive import Archive, write_archive
from bpgpu.storage.files import PathLike
from bpgpu.storage.schema import register_schema

register_schema(Architecture, "network.layout.Layout", "sizes transfers")
_get_shared_architecture = lru_cache(Architecture)


class Network:
    """A multilayer perceptron: dense feed-forward layers with per-connection masks.

    Parameters
    ----------
    layers : sequence of int
        The unit count of each layer, from the input to the output.
    transfer : str or sequence of str, default "sigmoid"
        The activation of each layer after the input, or one name for all. A single unbounded
        activation, such as "relu", implies a linear output layer.
    seed : int, optional
        The seed of the initial weights and the mini-batch order. By default it is random.

    Attributes
    ----------
    weights : list of ndarray of shape (units, fan_in)
        The float64 weights of each layer. They, `biases` and `masks` are writable in place.
    biases : list of ndarray of shape (units,)
        The float64 biases of each layer.
    masks : list of ndarray of shape (units, fan_in)
        False removes a connection: its weight is treated as 0, whatever `weights` holds.
    layout : Architecture
        The layer sizes and activations.
    seed : int
        The seed that was passed or drawn.

    Examples
    --------
    >>> import bpgpu
    >>> network = bpgpu.Network([2, 3, 1], "relu", seed=0)
    >>> network.transfers, network.weights[0].shape
    (['relu', 'linear'], (3, 2))
    """

    def __init__(
        self,
        layers: Sequence[int],
        transfer: str | Sequence[str] = "sigmoid",
        seed: int | None = None,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            raise_unknown_setting(name, ("transfer", "seed"))
        require(
            isinstance(layers, Collection) and all(isinstance(size, Integral) for size in layers),
            f"layers must be a list of integer unit counts, such as [8, 16, 1], got {layers!r}.",
        )
        activation = ACTIVATIONS.get(transfer) if isinstance(transfer, str) else None
        if activation is not None and activation.high == np.inf:
            transfer = [*[str(transfer)] * (len(layers) - 2), "linear"]
        self.layout = _create_architecture(layers, transfer)
        self.seed = resolve_seed(seed)
        self.weights, self.biases = _initialize_weights(self.layout, self.seed)
        self.masks = [np.ones(shape, dtype=bool) for shape in self.layout.shapes]

    @classmethod
    def from_weights(
        cls,
        weights: Sequence[ArrayLike],
        biases: Sequence[ArrayLike],
        transfer: str | Sequence[str],
        seed: int | None = None,
        *,
        masks: Sequence[ArrayLike] | None = None,
    ) -> Self:
        """Create a network from copies of existing parameters.

        Parameters
        ----------
        weights : sequence of array_like of shape (units, fan_in)
            The weights of each layer.
        biases : sequence of array_like of shape (units,)
            The biases of each layer.
        transfer : str or sequence of str
            The activation of each layer. A single name also applies to the output layer.
        seed : int, optional
            The seed of the mini-batch order. By default it is random.
        masks : sequence of array_like of shape (units, fan_in), optional
            False for each removed connection. By default the layers are fully connected.

        Returns
        -------
        Network

        Raises
        ------
        InputError
            If the shapes are incompatible or a value is not finite.

        Examples
        --------
        >>> import bpgpu
        >>> bpgpu.Network.from_weights([[[1.0, 2.0]]], [[0.5]], "linear").layers
        [2, 1]
        """
        matrices = _convert_layer_arrays("weights", weights, 2)
        vectors = _convert_layer_arrays("biases", biases, 1)
        shapes = [matrix.shape for matrix in matrices]
        arch = _create_architecture([shapes[0][1], *(units for units, _ in shapes)], transfer)
        require(
            shapes == list(arch.shapes),
            f"weights has incompatible shapes {shapes}. Each must be (units, fan_in), where fan_in "
            "is the previous layer's unit count. Transpose any matrix that is (fan_in, units).",
        )
        masks = [np.ones(shape, bool) for shape in shapes] if masks is None else masks
        mask_arrays = _convert_layer_arrays("masks", masks, 2)
        network = cls.from_arrays(arch, matrices, vectors, mask_arrays, resolve_seed(seed))
        network.validate_shapes()
        return network

    @classmethod
    def from_arrays(
        cls,
        arch: Architecture,
        weights: Sequence[NDArray[Any]],
        biases: Sequence[NDArray[Any]],
        masks: Sequence[NDArray[Any]],
        seed: int,
    ) -> Self:
        """Create a network from copies of these per-layer arrays, without validating them."""
        network = cls.__new__(cls)
        network.layout, network.seed = arch, seed
        network.weights = [np.array(layer, dtype=np.float64) for layer in weights]
        network.biases = [np.array(layer, dtype=np.float64) for layer in biases]
        network.masks = [np.array(layer, dtype=bool) for layer in masks]
        return network

    @property
    def layers(self) -> list[int]:
        """The unit count of each layer, from the input to the output."""
        return list(self.layout.sizes)

    @property
    def transfers(self) -> list[str]:
        """The activation name of each layer after the input."""
        return list(self.layout.activations)

    def copy(self) -> Self:
        """Return an independent network with the same weights, biases, masks and seed."""
        return self.from_arrays(self.layout, self.weights, self.biases, self.masks, self.seed)

    def save(self, path: PathLike) -> None:
        """Write the network atomically to an .npz file, which `bpgpu.load` reads.

        Parameters
        ----------
        path : str or path-like
            The output file. A masked weight is stored as 0.
        """
        self.validate_shapes()
        params = np.zeros((1, self.layout.parameter_count))
        masks = np.ones(params.shape, bool)
        views = *self.layout.view_weights(params), *self.layout.view_biases(params)
        arrays = *self.weights, *self.biases, *self.masks
        for view, array in zip((*views, *self.layout.view_weights(masks)), arrays, strict=True):
            view[0] = array
        params[~masks] = 0.0
        count = np.count_nonzero(~np.isfinite(params))
        require(not count, f"weights and biases must be finite, got {count:,} NaN or infinite.")
        header, packed = pack_groups([(self.layout, params, masks)], [self.seed])
        write_archive(path, Archive("network", header, packed))

    def validate_shapes(self) -> None:
        """Raise `InputError` if a weight, bias or mask array has the wrong shape."""
        shapes = list(self.layout.shapes)
        for name, arrays, expected in (
            ("weights", self.weights, shapes),
            ("masks", self.masks, shapes),
            ("biases", self.biases, [shape[:1] for shape in shapes]),
        ):
            if (actual := [np.shape(layer) for layer in arrays]) != expected:
                subject = f"{name} of a {self.layout} network"
                raise InputError(f"{subject} must have shapes {expected}, got {actual}.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"layout": (self.layout.sizes, self.layout.activations)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["layout"], tuple):  # An old pickle holds the object itself.
            self.layout = _get_shared_architecture(*state["layout"])

    def __repr__(self) -> str:
        return f"Network({self.layers}, transfer={self.transfers}, seed={self.seed})"


def resolve_seed(seed: int | None) -> int:
    """Return the validated `seed`, or a random one if it is None."""
    if seed is None:
        return secrets.randbits(32)
    require_seed("seed", seed)
    return int(seed)


def _create_architecture(sizes: Sequence[int], transfer: Any) -> Architecture:
    is_list = isinstance(transfer, Collection) and not isinstance(transfer, str)
    names = transfer if is_list else [transfer] * (len(sizes) - 1)
    return Architecture(tuple(map(int, sizes)), tuple(names))


def _convert_layer_arrays(name: str, values: Sequence[ArrayLike], ndim: int) -> list[Floats]:
    requirement = f"{name} must be a list with a {ndim}-D array of finite numbers for each layer"
    try:
        layers = [np.asarray(convert_to_host(name, layer)) for layer in values]
        arrays = [layer.astype(np.float64, casting="same_kind") for layer in layers]
    except (TypeError, ValueError) as error:
        raise InputError(f"{requirement}: {error}") from error
    require(arrays, f"{requirement}, but it is empty.")
    for index, array in enumerate(arrays):
        require(array.ndim == ndim, f"{requirement}, but {name}[{index}] has shape {array.shape}.")
        if not np.isfinite(array).all():
            raise InputError(f"{requirement}, but {name}[{index}] contains NaN or infinity.")
    return arrays


def _initialize_weights(arch: Architecture, seed: int) -> tuple[list[Floats], list[Floats]]:
    """Draw Glorot-uniform weights, scaled in hidden layers by the activation's gain."""
    rng = np.random.default_rng(seed)
    weights, biases = [], []
    for layer, (units, fan_in) in enumerate(arch.shapes):
        activation = ACTIVATIONS[arch.activations[layer]]
        is_hidden = layer < len(arch.shapes) - 1
        bound = np.sqrt(6 / (units + fan_in)) * (activation.gain if is_hidden else 1.0)
        weights.append(rng.uniform(-bound, bound, (units, fan_in)))
        bias = rng.uniform(-1, 1, units) / np.sqrt(fan_in + 1)
        offset = np.copysign(activation.steepest_input, bias)
        biases.append(bias * (0.5 if is_hidden else 0.0) + offset)
        if layer and ACTIVATIONS[arch.activations[layer - 1]].high == 1.0:
            # Center inputs in 0..1, which add half of a unit's weight sum to its pre-activation.
            midpoint = (ACTIVATIONS[arch.activations[layer - 1]].low + 1.0) / 2
            biases[-1] -= midpoint * weights[-1].sum(axis=1)
    return weights, biases
