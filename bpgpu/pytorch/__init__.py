"""The PyTorch module and its operators. Only this package imports PyTorch when it is loaded."""

from bpgpu.errors import import_extra

import_extra("torch", "torch")
