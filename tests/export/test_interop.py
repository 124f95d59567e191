"""Conversions, compared with PyTorch's and scikit-learn's outputs. PyTorch is optional."""

import sys

import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline

import bpgpu
from bpgpu.network.activations import ELEMENTWISE

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(40, 3))
SHARED_ACTIVATIONS = [name for name in ELEMENTWISE if name not in ("gaussian", "sech")]


def compute_outputs(network, inputs=X):
    return bpgpu.recall(network, inputs, precision="float64", backend="reference")


@pytest.mark.parametrize(
    "activations", [*([name] * 3 for name in SHARED_ACTIVATIONS), ["relu", "tanh", "softmax"]]
)
def test_torch_round_trip_preserves_outputs(torch, activations):
    network = bpgpu.Network([3, 5, 4, 2], activations, seed=0)
    network.masks[0][1, 2] = False
    for dtype, inputs, tolerance in (None, X, 1e-6), (torch.float64, 30 * X, 1e-12):
        module, expected = bpgpu.to_torch(network, dtype), compute_outputs(network, inputs)
        torch_outputs = module(torch.tensor(inputs, dtype=dtype or torch.float32)).detach().numpy()
        for actual in torch_outputs, compute_outputs(bpgpu.from_torch(module), inputs):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_from_torch_accepts_nested_shared_and_dropout_layers(torch):
    nn = torch.nn
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Softplus())
    module = nn.Sequential(nn.Linear(3, 4, bias=False), block, nn.Identity(), block).double().eval()
    network = bpgpu.from_torch(module)
    assert network.transfers == ["linear", "softplus", "softplus"]
    np.testing.assert_allclose(
        compute_outputs(network), module(torch.tensor(X)).detach(), atol=1e-12
    )
    network.weights[0][:] = 0
    assert module[0].weight.all()


def test_from_torch_rejects_unsupported_modules(torch):
    nn = torch.nn

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    hooked = nn.ReLU()
    hooked.register_forward_hook(lambda module, argument, result: 2 * result)
    for layers, message in [
        ([nn.BatchNorm1d(3)], r"module\[1\] is a BatchNorm1d"),
        ([Residual(nn.Linear(3, 3))], "is a Residual"),
        ([nn.ReLU(), nn.Tanh()], r"module\[2\] is Tanh\(\), but an activation must follow"),
        ([nn.Softmax(dim=0)], "dim=-1"),
        ([nn.Softplus(beta=2)], "beta=1"),
        ([nn.Softmax(dim=1), nn.Linear(3, 1)], "Only the output layer"),
        ([hooked], "no forward hooks, got 1"),
    ]:
        with pytest.raises(bpgpu.InputError, match=message):
            bpgpu.from_torch(nn.Sequential(nn.Linear(3, 3), *layers))
    for argument, message in (nn.Sequential(), "no Linear layer"), ({}, "got dict"):
        with pytest.raises(bpgpu.InputError, match=message):
            bpgpu.from_torch(argument)


def test_to_torch_reports_unsupported_activations_and_missing_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(bpgpu.InputError, match="no PyTorch layer: 'gaussian', 'sech'"):
        bpgpu.to_torch(bpgpu.Network([2, 2, 1], ["sech", "gaussian"]))
    with pytest.raises(bpgpu.BpgpuError, match=r"pip install.*\[torch\]"):
        bpgpu.to_torch(bpgpu.Network([2, 1]))


@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu"])
def test_from_sklearn_preserves_outputs(activation):
    settings = {"activation": activation, "max_iter": 3, "random_state": 0}
    regressor = MLPRegressor(hidden_layer_sizes=(3, 4), **settings).fit(X, X[:, :2])
    np.testing.assert_allclose(compute_outputs(bpgpu.from_sklearn(regressor)), regressor.predict(X))
    for labels, first in (X.argmax(axis=1), 0), (X[:, 0] > 0, 1), (X > 0, 0):
        classifier = MLPClassifier((4,), **settings).fit(X, labels)
        expected = classifier.predict_proba(X)[:, first:]
        np.testing.assert_allclose(compute_outputs(bpgpu.from_sklearn(classifier)), expected)


def test_from_sklearn_rejects_unsupported_estimators():
    poisson = MLPRegressor(max_iter=1, random_state=0).fit(X, X[:, 0])
    poisson.out_activation_ = "exp"  # Set by loss="poisson" in scikit-learn 1.7 and later.
    cases = (MLPRegressor(), "mlp.fit"), (make_pipeline(poisson), "last step"), (poisson, "'exp'")
    for argument, message in cases:
        with pytest.raises(bpgpu.InputError, match=message):
            bpgpu.from_sklearn(argument)


def test_result_argument_error_suggests_network_attribute(tmp_path):
    result = bpgpu.train(bpgpu.Network([3, 1]), X, X[:, :1] > 0, epochs=1, backend="reference")
    with pytest.raises(bpgpu.InputError, match=r"result\.network"):
        bpgpu.export_onnx(result, tmp_path / "a.onnx")
    with pytest.raises(bpgpu.InputError, match=r"result\.network.*export_onnx"):
        bpgpu.to_torch(result)


@pytest.mark.parametrize("dtype", ["float64", np.float64])
def test_to_torch_rejects_non_torch_dtype(torch, dtype):
    with pytest.raises(bpgpu.InputError, match=r"torch\.float64"):
        bpgpu.to_torch(bpgpu.Network([3, 1]), dtype)


@pytest.mark.parametrize("owner", ["container", "linear", "activation", "dropout", "class"])
def test_from_torch_rejects_replaced_forward(torch, monkeypatch, owner):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU(), torch.nn.Dropout())
    owners = dict(zip(["linear", "activation", "dropout"], module, strict=True))
    patched = (owners | {"container": module, "class": torch.nn.ReLU})[owner]
    with monkeypatch.context() as patch:
        patch.setattr(patched, "forward", lambda *arguments: 2 * arguments[-1])
        with pytest.raises(bpgpu.InputError, match="forward was replaced"):
            bpgpu.from_torch(module)
    assert bpgpu.from_torch(module).transfers == ["relu"]


def test_from_torch_rejects_global_forward_hook(torch):
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *arguments: None)
    with hook, pytest.raises(bpgpu.InputError, match="global forward hook"):
        bpgpu.from_torch(torch.nn.Linear(3, 2))
