"""Convert networks to and from PyTorch, and from scikit-learn. Both are imported lazily."""

from collections.abc import Iterator
from types import MethodType
from typing import Any

import numpy as np

from bpgpu.config.checks import raise_invalid_value
from bpgpu.errors import InputError, format_names, import_extra, require
from bpgpu.network.network import Network
from bpgpu.network.stack import stack_networks

_TORCH_MODULES = {
    "sigmoid": "Sigmoid",
    "symmetric_tanh": "Tanh",
    "relu": "ReLU",
    "silu": "SiLU",
    "softplus": "Softplus",
    "softmax": "Softmax",
}
# PyTorch's Softplus is the identity above `threshold`; from 40 that is exact in float64.
_TORCH_OPTIONS = {"softmax": {"dim": -1}, "softplus": {"threshold": 40}}
_SKLEARN_ACTIVATIONS = {
    "identity": "linear",
    "logistic": "sigmoid",
    "tanh": "symmetric_tanh",
    "relu": "relu",
    "softmax": "softmax",
}


def to_torch(network: Network, dtype: Any = None) -> Any:
    """Convert a `Network` to a `torch.nn.Sequential` with the same outputs.

    The weights are copied. A removed connection becomes a weight of 0, which training in PyTorch
    will change. Requires the `torch` extra.

    Parameters
    ----------
    network : Network
        The network to convert. For a `Result`, pass `result.network`.
    dtype : torch.dtype, optional
        A floating-point type. By default, `torch.get_default_dtype()`.

    Returns
    -------
    torch.nn.Sequential
        `Linear` layers and their activations. Qnet's "tanh" becomes `Sigmoid` with doubled weights.

    Raises
    ------
    InputError
        If PyTorch has no module for an activation ("gaussian", "sech"), or `dtype` is invalid.

    Examples
    --------
    >>> import bpgpu
    >>> network = bpgpu.Network([3, 4, 1], ["relu", "linear"], seed=0)
    >>> [type(layer).__name__ for layer in bpgpu.to_torch(network)]  # doctest: +SKIP
    ['Linear', 'ReLU', 'Linear']
    """
    require(
        isinstance(network, Network),
        f"network must be a bpgpu.Network, got a {type(network).__name__}. For a training Result, "
        "pass result.network. For a Model, which also encodes columns, use bpgpu.export_onnx.",
    )
    stacked = stack_networks([network])
    architecture, params = stacked.layout, stacked.weights[0]
    unsupported = sorted({*architecture.activations} - {*_TORCH_MODULES, "linear", "tanh"})
    if unsupported:
        problem = f"network has activations with no PyTorch layer: {format_names(unsupported)}"
        raise InputError(f"{problem}. Use export_onnx.")
    torch: Any = import_extra("torch", "torch")
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise_invalid_value("dtype", dtype, "a PyTorch floating-point type, such as torch.float64")
    modules = []
    for weights, biases, name in architecture.list_layers(params):
        if name == "tanh":  # Qnet's tanh(z) is sigmoid(2 * z).
            weights, biases, name = 2 * weights, 2 * biases, "sigmoid"
        linear = torch.nn.utils.skip_init(torch.nn.Linear, *weights.shape[::-1], dtype=dtype)
        linear.load_state_dict({"weight": torch.tensor(weights), "bias": torch.tensor(biases)})
        modules.append(linear)
        if name != "linear":
            modules.append(getattr(torch.nn, _TORCH_MODULES[name])(**_TORCH_OPTIONS.get(name, {})))
    return torch.nn.Sequential(*modules)


def from_torch(module: Any) -> Network:
    """Convert a `torch.nn.Sequential` to the `Network` that it computes in `eval` mode.

    The weights are copied as float64. Requires the `torch` extra.

    Parameters
    ----------
    module : torch.nn.Sequential
        `Linear` layers, each followed by at most one of `Sigmoid`, `Tanh`, `ReLU`, `SiLU`,
        `Softplus` and `Softmax`. Nested `Sequential` modules are flattened, and `Dropout` and
        `Identity` are skipped.

    Returns
    -------
    Network

    Raises
    ------
    InputError
        If `module` has an unsupported layer, a forward hook, or a replaced `forward`.

    Examples
    --------
    >>> import bpgpu
    >>> from torch import nn  # doctest: +SKIP
    >>> module = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))  # doctest: +SKIP
    >>> list(bpgpu.from_torch(module).layers)  # doctest: +SKIP
    [3, 4, 1]
    """
    nn: Any = import_extra("torch.nn", "torch")
    weights, biases, activations = [], [], list[str]()
    for path, layer in _iter_torch_layers(nn, module, "module"):
        if type(layer) is nn.Linear:
            weights.append(_to_numpy(layer.weight))
            bias = np.zeros(len(weights[-1])) if layer.bias is None else _to_numpy(layer.bias)
            biases.append(bias)
            activations.append("linear")
            continue
        name = _get_activation_name(nn, layer, path)
        if activations[-1:] != ["linear"]:
            raise InputError(f"{path} is {layer}, but an activation must follow a Linear layer.")
        activations[-1] = name
    require(weights, "module has no Linear layer; a Network requires at least one.")
    return Network.from_weights(weights, biases, activations)


def from_sklearn(mlp: Any) -> Network:
    """Convert a fitted scikit-learn MLP to a `Network`.

    Parameters
    ----------
    mlp : MLPRegressor or MLPClassifier
        A fitted estimator. For a pipeline, pass its last step.

    Returns
    -------
    Network
        A classifier's outputs are its class probabilities. With two classes, the only output is the
        probability of the second.

    Raises
    ------
    InputError
        If `mlp` has another type, is not fitted, or has an unsupported activation.

    Examples
    --------
    >>> import bpgpu
    >>> from sklearn.neural_network import MLPRegressor
    >>> mlp = MLPRegressor(hidden_layer_sizes=[4], random_state=0)
    >>> mlp = mlp.partial_fit([[0.0], [1.0]], [0.0, 1.0])
    >>> list(bpgpu.from_sklearn(mlp).layers)
    [1, 4, 1]
    """
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    require(
        isinstance(mlp, MLPClassifier | MLPRegressor),
        f"mlp must be an MLPRegressor or an MLPClassifier, got a {type(mlp).__name__}. For a "
        "pipeline, pass the last step, and transform the inputs with the other steps.",
    )
    require(hasattr(mlp, "coefs_"), f"mlp is an unfitted {type(mlp).__name__}. Call mlp.fit.")
    names = [mlp.activation] * (len(mlp.coefs_) - 1) + [mlp.out_activation_]
    unsupported = sorted({*names} - {*_SKLEARN_ACTIVATIONS})
    require(not unsupported, f"mlp has an unsupported activation: {format_names(unsupported)}.")
    activations = [_SKLEARN_ACTIVATIONS[name] for name in names]
    return Network.from_weights([layer.T for layer in mlp.coefs_], mlp.intercepts_, activations)


def _iter_torch_layers(nn: Any, module: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield (path, layer) for each layer of `module` in order, skipping `Identity` and `Dropout`.

    Types are matched exactly, since a subclass can override `forward`.
    """
    type_name, registry = type(module).__name__, nn.modules.module
    require(isinstance(module, nn.Module), f"{path} must be a torch.nn.Module, got {type_name}.")
    if module._forward_hooks or module._forward_pre_hooks:
        count = len(module._forward_hooks) + len(module._forward_pre_hooks)
        hint = "Remove the hooks; for a pruning hook, call torch.nn.utils.prune.remove."
        raise InputError(f"{path} must have no forward hooks, got {count}. {hint}")
    if count := len(registry._global_forward_hooks) + len(registry._global_forward_pre_hooks):
        hint = f"Hooks may change the outputs of {path}; call remove() on their handles."
        raise InputError(f"from_torch requires no global forward hooks, got {count}. {hint}")
    if _has_replaced_forward(module):
        hint = "Its layers may not determine its outputs; restore the original forward."
        raise InputError(f"{path} is a {type_name} whose forward was replaced. {hint}")
    if type(module) is nn.Sequential:
        for index, child in enumerate(module):
            yield from _iter_torch_layers(nn, child, f"{path}[{index}]")
    elif type(module) not in (nn.Identity, nn.Dropout):
        yield path, module


def _has_replaced_forward(module: Any) -> bool:
    """Return whether `forward` is overridden on `module`, or patched on its PyTorch class."""
    module_type = type(module)
    if "_call_impl" in vars(module) or module.forward != MethodType(module_type.forward, module):
        return True
    # functools.wraps copies `__module__`, but not `__globals__`.
    defining_module = getattr(module_type.forward, "__globals__", {}).get("__name__", "")
    return module_type.__module__.startswith("torch.") and not defining_module.startswith("torch.")


def _get_activation_name(nn: Any, layer: Any, path: str) -> str:
    name = {getattr(nn, cls): name for name, cls in _TORCH_MODULES.items()}.get(type(layer))
    if name is None:
        supported = f"Linear, {', '.join(_TORCH_MODULES.values())}, Dropout, Identity"
        problem = f"{path} is a {type(layer).__name__}, which is not supported."
        raise InputError(f"{problem} Pass a Sequential of: {supported}.")
    if name == "softmax" and layer.dim not in (None, 1, -1):
        raise InputError(f"{path} is {layer}, but only dim=-1 can be converted.")
    if name == "softplus" and not (layer.beta == 1 and layer.threshold >= 20):
        raise InputError(f"{path} is {layer}, but must have beta=1 and threshold >= 20.")
    return name


def _to_numpy(tensor: Any) -> Any:
    return tensor.detach().cpu().double().numpy()
