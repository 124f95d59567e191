"""Train multilayer perceptrons by backpropagation, on NVIDIA GPUs and on the CPU.

Use `fit` and `load` for tables, `Regressor` and `Classifier` for scikit-learn, and `Network` and
`train` for arrays. Public names are imported lazily, so only the dependencies in use are loaded.
"""

import importlib
from typing import Any

from bpgpu.storage.migration import install_module_stubs

__version__ = "0.2.0"
install_module_stubs()

_NAMES_BY_MODULE = {
    "analysis.analysis": ["analyse"],
    "analysis.connections": ["list_connections", "remove_connections", "restore_connections"],
    "analysis.pruning": ["prune"],
    "backends.cuda.tuning": ["tune"],
    "backends.protocol": ["Split"],
    "data.options": ["ReadOptions"],
    "data.reading": ["read_table"],
    "errors": ["BackendError", "BpgpuError", "DivergenceError", "InputError", "ModelFileError"],
    "estimators": ["Classifier", "Regressor"],
    "export.c_file": ["export_c"],
    "export.interop": ["from_sklearn", "from_torch", "to_torch"],
    "export.onnx_file": ["export_onnx"],
    "optim.rate_control": ["LearnRateControl"],
    "optim.optimizers": ["Adam", "FastProp", "LevenbergMarquardt", "Momentum", "Rprop"],
    "optim.schedules": ["Accelerating", "Constant", "Cosine"],
    "fitting.fit": ["fit"],
    "model.loading": ["load"],
    "model.model": ["Model"],
    "fitting.model_selection": ["cross_validate", "search"],
    "network.network": ["Network"],
    "pytorch.module": ["TorchModule"],
    "report.page": ["write_report"],
    "training.checkpoint": ["Checkpoint"],
    "inference.jacobian": ["gradient"],
    "training.progress": ["Progress"],
    "inference.predict": ["recall"],
    "training.results": ["History", "Result", "StopReason"],
    "training.train": ["train", "train_many"],
    "training.trainer": ["Trainer"],
    "training.splits": ["HoldOut"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
# `from bpgpu import *` and `help(bpgpu)` must work without PyTorch.
__all__ = sorted(_MODULE_BY_NAME.keys() - {"TorchModule"})


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'bpgpu' has no attribute {name!r}")
    module = importlib.import_module(f"bpgpu.{_MODULE_BY_NAME[name]}")
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return __all__
