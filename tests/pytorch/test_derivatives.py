"""Derivatives through `TorchModule`, against finite differences and a plain PyTorch network."""

import pytest

import bpgpu
from bpgpu.network.activations import ACTIVATIONS

SMOOTH = [name for name in ACTIVATIONS if name != "relu"]


def make_function(torch, options, name, method="forward", output_count=2):
    """Return `method` as a function of the inputs and the parameters, and values for both."""
    hidden = "silu" if name == "softmax" else name
    module = bpgpu.TorchModule(
        bpgpu.Network([2, 3, output_count], [hidden, name], seed=0), **options
    )
    module.forward = getattr(module, method)
    inputs = torch.randn(3, 2).to(module.params).requires_grad_()
    params = module.params.detach().clone().requires_grad_()
    return lambda x, p: torch.func.functional_call(module, {"params": p}, (x,)), (inputs, params)


@pytest.mark.parametrize("name", SMOOTH)
def test_gradcheck_and_gradgradcheck(torch, options, name):
    function, arguments = make_function(torch, options, name)
    assert torch.autograd.gradcheck(
        function, arguments, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, arguments)


def test_gradcheck_and_gradgradcheck_of_a_scalar_field(torch, options):
    function, (x, p) = make_function(torch, options, "sech", output_count=1)
    for arguments in (x, p), (x, p.detach()):
        assert torch.autograd.gradcheck(function, arguments, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, arguments)


@pytest.mark.parametrize("name", SMOOTH)
def test_fused_double_backward(torch, options, name):
    function, arguments = make_function(torch, options, name)

    def compute_input_gradient(x, p, seeds):
        return torch.autograd.grad(function(x, p), x, seeds, create_graph=True)

    arguments += (torch.randn_like(arguments[0]).requires_grad_(),)
    assert torch.autograd.gradcheck(compute_input_gradient, arguments)
    assert torch.autograd.gradgradcheck(compute_input_gradient, arguments, fast_mode=True)


@pytest.mark.parametrize("name", ["sech", "softmax"])
def test_value_and_jacobian(torch, options, name):
    function, (x, p) = make_function(torch, options, name, "value_and_jacobian")
    forward, _ = make_function(torch, options, name)
    expected = torch.func.vmap(torch.func.jacrev(forward), (0, None))(x, p)
    torch.testing.assert_close(function(x, p), (forward(x, p), expected), atol=1e-13, rtol=0)
    assert torch.autograd.gradcheck(function, (x, p))
    assert torch.autograd.gradgradcheck(function, (x, p), fast_mode=True)


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("name", ["symmetric_tanh", "relu"])
def test_loss_on_derivatives_matches_a_sequential(torch, options, name, order):
    network = bpgpu.Network([2, 5, 4, 1], [name, "silu", "linear"], seed=1)
    module = bpgpu.TorchModule(network, **options)
    sequential = bpgpu.to_torch(network, torch.float64).to(options["device"])
    inputs, gradients = torch.randn(7, 2).to(module.params), []
    for model in module, sequential:
        x = inputs.clone().requires_grad_()
        derivative = outputs = model(x)
        for _ in range(order):
            (derivative,) = torch.autograd.grad(derivative[:, 0].sum(), x, create_graph=True)
        (derivative.square().mean() + outputs.abs().mean()).backward()
        gradients.append(torch.cat([p.grad.ravel() for p in (x, *model.parameters())]))
    torch.testing.assert_close(*gradients, atol=1e-11, rtol=1e-11)


@pytest.mark.parametrize("output_count", [1, 2])
def test_eikonal_loss_uses_only_the_kernels(torch, options, output_count, monkeypatch):
    from bpgpu.pytorch import composite

    monkeypatch.delattr(composite, "compute_outputs")
    module = bpgpu.TorchModule(bpgpu.Network([3, 8, output_count], "softplus", seed=0), **options)
    x, saved = torch.randn(50, 3).to(module.params).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        (normals,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
    (normals.norm(dim=1) - 1).square().mean().backward()
    assert module.params.grad.any()
    assert (50, 3) in saved
    assert not any(8 in shape for shape in saved), "No hidden activations may be saved."


def test_operators_pass_opcheck(torch, options):
    module = bpgpu.TorchModule(bpgpu.Network([3, 4, 2], "silu", seed=0), **options)
    x, y, u, v, w = (
        torch.randn(5, *shape).to(module.params).requires_grad_()
        for shape in ([3], [2], [2], [1, 3], [2, 3])
    )
    p, spec, operators = module.params, module._spec, torch.ops.bpgpu
    for operator, arguments in [
        (operators.forward, (spec,)),
        (operators.jacobian, (spec,)),
        (operators.backward, (y, None, None, spec, True, False)),
        (operators.backward, (None, u, v, spec, True, True)),
        (operators.backward, (y, None, w, spec, False, True)),
    ]:
        results = torch.library.opcheck(operator.default, (x, p, *arguments))
        assert set(results.values()) == {"SUCCESS"}
