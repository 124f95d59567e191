"""`TorchModule` as a `torch.nn.Module`, and `Trainer` against PyTorch's optimizers."""

import copy
import doctest
import io
import subprocess
import sys

import numpy as np
import pytest

import bpgpu
from tests.emulator import has_gpu
from tests.fixtures.compare import get_parameters

NETWORK = bpgpu.Network([3, 6, 5, 2], ["silu", "symmetric_tanh", "linear"], seed=0)
requires_gpu = pytest.mark.skipif(not has_gpu(), reason="Requires a GPU.")


def iter_batches(torch, count):
    generator = torch.Generator().manual_seed(0)
    for index in range(count):
        inputs = torch.randn(17 + index % 15, 3, generator=generator, dtype=torch.float64)
        yield inputs, inputs[:, :2].sin() * inputs[:, 2:]


def train_module(torch, model, optimizer, step_count=200):
    for batch in iter_batches(torch, step_count):
        inputs, targets = (array.to(next(model.parameters())) for array in batch)
        optimizer.zero_grad()
        ((model(inputs) - targets).square().sum(1).mean() / 2).backward()
        optimizer.step()
    return torch.cat([p.detach().ravel().cpu() for p in model.parameters()])


@pytest.mark.parametrize(
    ("rule", "name", "settings"),
    [
        (bpgpu.Adam(0.9, 0.999, 1e-8, weight_decay=0.1), "AdamW", {}),
        (bpgpu.Momentum(0.9), "SGD", {"momentum": 0.9}),
        (bpgpu.Rprop(1.2, 0.5, 1e-6, 0.02), "Rprop", {"step_sizes": (1e-6, 0.02)}),
    ],
)
def test_trainer_matches_pytorch_optimizers_over_200_batches(torch, backend, rule, name, settings):
    sequential = bpgpu.to_torch(NETWORK, torch.float64)
    groups = [
        {"params": [p for p in sequential.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, rule.weight_decay), (1, 0))
    ]
    train_module(torch, sequential, getattr(torch.optim, name)(groups, lr=0.01, **settings))
    trainer = bpgpu.Trainer(
        NETWORK, rule=rule, schedule=bpgpu.Constant(0.01), precision="float64", backend=backend
    )
    for batch in iter_batches(torch, 200):
        trainer.step(*batch)
    expected = get_parameters(bpgpu.from_torch(sequential))
    assert get_parameters(trainer.network) == pytest.approx(expected, abs=1e-10)


def test_module_matches_a_sequential_over_200_batches(torch, options):
    models = bpgpu.TorchModule(NETWORK, **options), bpgpu.to_torch(NETWORK, torch.float64)
    results = [train_module(torch, m, torch.optim.Adam(m.parameters(), 0.01)) for m in models]
    torch.testing.assert_close(*results, atol=1e-10, rtol=0)
    assert (get_parameters(models[0].to_network()) != get_parameters(NETWORK)).all()


@pytest.mark.parametrize("shape", [(), (0,), (4,), (2, 0), (2, 3, 4)])
def test_batch_dimensions_and_strides(torch, options, shape):
    module = bpgpu.TorchModule(NETWORK, **options)
    inputs = torch.randn(*shape, 7).to(module.params)[..., 1::2].requires_grad_()
    expected = bpgpu.to_torch(NETWORK, torch.float64).to(inputs.device)(inputs)
    outputs = module(inputs)
    torch.testing.assert_close(outputs, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (outputs, expected)))
    assert module.value_and_jacobian(inputs)[1].shape == (*shape, 2, 3)


def test_removed_connections_stay_zero(torch, options):
    network = NETWORK.copy()
    network.masks[1][2, 3] = False
    module = bpgpu.TorchModule(network, **options)
    params = train_module(torch, module, torch.optim.AdamW(module.parameters(), 0.1), 5)
    trained = module.to_network()
    assert (params == 0).sum() == 1
    assert (trained.weights[1][2, 3], trained.masks[1][2, 3]) == (0, False)


def test_state_dict_copies_and_casts(torch):
    module, inputs = bpgpu.TorchModule(NETWORK), torch.randn(9, 3)
    other, file = bpgpu.TorchModule(bpgpu.Network(NETWORK.layers, NETWORK.transfers)), io.BytesIO()
    other.load_state_dict(module.state_dict())
    torch.save(module, file)
    for restored in (
        other,
        copy.deepcopy(module),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert torch.equal(restored(inputs), module(inputs))
    for dtype, tolerance in (torch.float64, 1e-6), (torch.bfloat16, 0.05):
        outputs = other.to(dtype)(inputs.to(dtype))
        outputs.sum().backward()
        assert (outputs.dtype, other.params.grad.dtype) == (dtype, dtype)
        torch.testing.assert_close(outputs.float(), module(inputs), atol=tolerance, rtol=0)
    assert other.to("meta")(inputs.to("meta", torch.bfloat16)).shape == (9, 2)


def test_autocast_accepts_narrow_inputs(torch, options):
    device = options["device"]
    module = bpgpu.TorchModule(NETWORK, **options | {"dtype": torch.float32})
    model, inputs = torch.nn.Sequential(torch.nn.Linear(4, 3).to(device), module), torch.randn(9, 4)
    expected = model(inputs.to(device))
    with torch.autocast(device):
        outputs = model(inputs.to(device))
    outputs.sum().backward()
    torch.testing.assert_close(outputs, expected, atol=0.03, rtol=0)
    assert model[0].weight.grad.isfinite().all()


def test_invalid_inputs_raise(torch):
    module = bpgpu.TorchModule(NETWORK)
    for inputs, message in [
        (torch.zeros(4, 2), r"inputs must have shape \(..., 3\), got \(4, 2\)"),
        (torch.zeros(4, 3, dtype=torch.float64), "inputs .* torch.float32, got torch.float64"),
        (torch.zeros(4, 3, device="meta"), "inputs is on meta, but the module is on cpu"),
        (np.zeros((4, 3)), "inputs must be a torch.Tensor"),
    ]:
        with pytest.raises(bpgpu.InputError, match=message):
            module(inputs)


def test_nan_inputs_give_nan_outputs(torch, options):
    module = bpgpu.TorchModule(bpgpu.Network([2, 4, 1], "relu", seed=0), **options)
    inputs = torch.tensor([[0, 1], [np.nan, 1]]).to(module.params)
    for outputs in module(inputs), module.value_and_jacobian(inputs)[0]:
        assert outputs.isnan().reshape(2, -1).all(1).tolist() == [False, True]


def test_compiled_eikonal_loss_has_one_graph(torch):
    module = bpgpu.TorchModule(NETWORK)

    def compute_loss(x):
        outputs, jacobian = module.value_and_jacobian(x)
        return outputs.abs().mean() + (jacobian.norm(dim=-1) - 1).square().mean() + module(x).sum()

    compiled = torch.compile(compute_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in torch.randn(9, 3), torch.randn(30, 3):
        losses = compiled(inputs), compute_loss(inputs)
        torch.testing.assert_close(*(torch.autograd.grad(loss, module.params) for loss in losses))


DISTRIBUTED_PROGRAM = """
import sys, torch, bpgpu
rank, module = int(sys.argv[1]), bpgpu.TorchModule(bpgpu.Network([3, 4, 1], seed=int(sys.argv[1])))
torch.distributed.init_process_group("gloo", sys.argv[2], world_size=2, rank=rank)
inputs = torch.linspace(0, 1, 24).reshape(2, 4, 3)
wrapped = torch.nn.parallel.DistributedDataParallel(module)
wrapped(inputs[rank]).mean().backward()
whole = bpgpu.TorchModule(bpgpu.Network([3, 4, 1], seed=0))
whole(inputs).mean().backward()
torch.testing.assert_close(module.params.grad, whole.params.grad)
torch.distributed.destroy_process_group()
"""


def test_distributed_data_parallel_averages_gradients(torch, tmp_path, repository_root):
    command, store = [sys.executable, "-c", DISTRIBUTED_PROGRAM], (tmp_path / "store").as_uri()
    workers = [subprocess.Popen([*command, rank, store], cwd=repository_root) for rank in "01"]
    assert [worker.wait(300) for worker in workers] == [0, 0]


@requires_gpu
def test_cuda_graph_replays_a_step_from_a_side_stream(torch):
    module, inputs = bpgpu.TorchModule(NETWORK, device="cuda"), torch.randn(999, 3, device="cuda")

    def compute_gradient():
        loss = module(inputs).square().mean() + module.value_and_jacobian(inputs)[1].square().mean()
        return torch.autograd.grad(loss, module.params)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compute_gradient()
    with torch.cuda.graph(graph):
        gradient = compute_gradient()
    inputs.normal_()
    graph.replay()
    assert torch.equal(gradient, compute_gradient())


@requires_gpu
def test_trainer_takes_tensors_in_their_stream(torch):
    trainers = [
        bpgpu.Trainer(NETWORK, precision="float64", backend=name) for name in ("cuda", "cpu")
    ]
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in iter_batches(torch, 100):
            trainers[0].step(*(array.cuda() for array in batch))
            trainers[1].step(*batch)
    actual, expected = (get_parameters(trainer.network) for trainer in trainers)
    assert actual == pytest.approx(expected, abs=1e-10)


def test_docstring_example(torch):
    assert doctest.testmod(sys.modules[bpgpu.TorchModule.__module__]) == (0, 7)
