"""The `bpgpu tune` command."""

from typing import Annotated, Any

from typer import Argument, Option

from bpgpu.cli import options
from bpgpu.cli.console import print_json
from bpgpu.cli.options import create_option
from bpgpu.errors import InputError, require

_ACTIVATION_HELP = "The hidden layers' activation, or a list with one per layer."
_BATCH_SIZE_HELP = "Samples per mini-batch; default: the full batch."
_PLAN_COUNT_HELP = "Plans to benchmark, in addition to the best of each kind."


def tune(
    layers: Annotated[str, Argument(metavar="LAYERS", help="Layer sizes, such as 16,64,64,1.")],
    samples: Annotated[int, Option(help="The number of training samples.", metavar="N", min=1)],
    transfer: Annotated[str, Option(help=_ACTIVATION_HELP, metavar="NAMES")] = "sigmoid",
    precision: Annotated[str, Option(help="float32, float64, mixed.", metavar="NAME")] = "float32",
    members: Annotated[int, Option(help="Networks trained together.", metavar="N", min=1)] = 1,
    batch_size: Annotated[int | None, Option(help=_BATCH_SIZE_HELP, metavar="N", min=1)] = None,
    device: Annotated[int | None, create_option("GPU device index.", "N")] = None,
    plan_count: Annotated[int, Option(help=_PLAN_COUNT_HELP, metavar="N", min=1)] = 5,
    as_json: options.JsonFlag = False,
) -> None:
    """Benchmark the top GPU plans for a network's shape, and cache the fastest for later runs."""
    from bpgpu.backends.cuda import tuning
    from bpgpu.network.network import Network

    sizes = layers.replace("-", ",").split(",")
    if len(sizes) < 2 or not all(size.strip().isdecimal() for size in sizes):
        raise InputError(f"LAYERS must be two or more sizes, such as 16,64,64,1, got {layers!r}.")
    names, hidden_count = [name.strip() for name in transfer.split(",")], len(sizes) - 2
    names = names * hidden_count if len(names) == 1 else names
    message = f"--transfer has {len(names)} names, but {layers} has {hidden_count} hidden layers."
    require(len(names) - hidden_count in (0, 1), message)
    network = Network([int(size) for size in sizes], [*names, "linear"][: hidden_count + 1], seed=0)
    workload: Any = {"precision": precision, "members": members, "batch_size": batch_size}
    results = tuning.tune(network, samples, device=device, plan_count=plan_count, **workload)
    if as_json:
        return print_json([result._asdict() | {"path": str(result.path)} for result in results])
    for result in results:
        print(f"Samples per second in {result.work}, the planner's default first:")
        for kernel, throughput in result.samples_per_second.items():
            print(f"{'*' if kernel == result.kernel else ' '} {throughput:9.3g}  {kernel}")
        print(f"Saved the plan marked * in {result.path}")
