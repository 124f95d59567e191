"""A builder that constructs an ONNX graph from nested calls."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bpgpu.errors import import_extra
from bpgpu.export.common import encode_utf8

_OPSETS = {"": 17, "ai.onnx.ml": 2}
_STRING_OPSET = 20
"""The first opset with StringSplit and StringConcat."""


class Graph:
    """An ONNX graph builder: `graph("Add", x, 1.0)` adds a node and returns its output's name.

    A string argument is a tensor name; any other argument becomes a constant.
    """

    def __init__(self, input_names: Iterable[str]) -> None:
        self._onnx: Any = import_extra("onnx", "onnx")
        self._used_names = set(input_names)
        self._opsets = dict(_OPSETS)
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def __call__(self, operator: str, *arguments: Any, **attributes: Any) -> str:
        names = [arg if isinstance(arg, str) else self._add_constant(arg) for arg in arguments]
        result = self._reserve_name(attributes.pop("result", f"{operator}_{len(self._nodes)}"))
        self._nodes.append(self._onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def split_words(self, strings: str, maximum_splits: int) -> str:
        """Split the (n,) tensor `strings` at runs of spaces, and return the (n, words) tensor."""
        words = self("StringSplit", strings, maxsplit=maximum_splits)
        self._nodes[-1].output.append(self._reserve_name(f"{words}_counts"))
        self._opsets[""] = _STRING_OPSET
        return words

    def add_cast(self, value: Any, dtype: Any) -> str:
        """Add a node that casts `value` to the NumPy `dtype`."""
        return self("Cast", value, to=self._get_onnx_type(dtype))

    def add_input(self, name: str, dtype: Any, doc: str, width: int = 1) -> None:
        """Declare a graph input `name` of shape (n, `width`), with `dtype` and the text `doc`."""
        self._inputs.append(self._make_value_info(name, dtype, [width], doc))

    def add_output(self, name: str, value: str, dtype: Any, shape: list[int], doc: str) -> None:
        """Declare the tensor `value` as the graph output `name`, of shape (n, *`shape`)."""
        name = self("Identity", value, result=name)
        self._outputs.append(self._make_value_info(name, dtype, shape, doc))

    def serialize(self, properties: dict[str, str]) -> bytes:
        """Return the serialized ONNX model, with `properties` as its metadata."""
        helper = self._onnx.helper
        tensors = self._inputs, self._outputs, self._constants
        graph = helper.make_graph(self._nodes, "bpgpu", *tensors)
        domains = sorted({node.domain for node in self._nodes})
        opsets = [helper.make_opsetid(domain, self._opsets[domain]) for domain in domains]
        model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="bpgpu")
        helper.set_model_props(model, properties)
        return model.SerializeToString()

    def _make_value_info(self, name: str, dtype: Any, shape: list[int], doc: str) -> Any:
        make_info = self._onnx.helper.make_tensor_value_info
        return make_info(name, self._get_onnx_type(dtype), ["n", *shape], doc)

    def _get_onnx_type(self, dtype: Any) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _add_constant(self, values: Any) -> str:
        array, name = np.asarray(values), self._reserve_name(f"constant_{len(self._constants)}")
        if array.dtype.kind == "U":
            array = np.array([encode_utf8(text) for text in array.tolist()], object)
        self._constants.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def _reserve_name(self, name: str) -> str:
        """Reserve and return `name`, with underscores appended until it is unique in the graph."""
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name
