"""Serialization of a graph as an ONNX model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from manyways.exporters.graph import INPUT, Dimension, Graph, Tensor, Value, sort_topologically, to_int64_array
from manyways.exporters.interface import NOISE, ExportInterface

PRODUCER_NAME = "manyways"
_IR_VERSION = 8
_INTERNAL_PREFIX = "/"  # keeps internal names apart from inputs that are named after observation keys


def build_onnx_model(graph: Graph, interface: ExportInterface) -> onnx.ModelProto:
    inputs = {name: graph.inputs[name] for name in interface.supplied_inputs}
    writer = _NodeWriter(next(iter(inputs)), {tensor: name for name, tensor in graph.outputs.items()})
    if interface.generates_noise:
        template = writer.add_expand(writer.add_constant(np.zeros((1, 1), np.float32)), graph.inputs[NOISE].shape)
        writer.add_node("RandomUniformLike", [template], NOISE)
    for tensor in sort_topologically(graph.outputs.values()):
        writer.add_tensor(tensor)
    for name, constant in interface.constants.items():
        writer.add_node("Identity", [writer.add_constant(constant)], name)

    input_infos = [make_value_info(name, tensor.attributes["dtype"], tensor.shape) for name, tensor in inputs.items()]
    output_infos = [
        *(make_value_info(name, graph.output_dtypes[name], tensor.shape) for name, tensor in graph.outputs.items()),
        *(make_value_info(name, constant.dtype, constant.shape) for name, constant in interface.constants.items()),
    ]
    onnx_graph = helper.make_graph(writer.nodes, PRODUCER_NAME, input_infos, output_infos, writer.constants)
    opsets = [helper.make_opsetid("", interface.opset)]
    return helper.make_model(onnx_graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name=PRODUCER_NAME)


def make_value_info(name: str, dtype: DTypeLike, shape: Sequence[Dimension]) -> onnx.ValueInfoProto:
    sizes = [size if isinstance(size, int) else "batch" for size in shape]
    return helper.make_tensor_value_info(name, _get_tensor_type(dtype), sizes)


def _get_tensor_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class _NodeWriter:
    """Collects nodes and initializers. Methods return the name of the value that they add."""

    def __init__(self, batch_input_name: str, output_names: Mapping[Tensor, str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._batch_input_name = batch_input_name
        self._names = dict(output_names)

    def add_tensor(self, tensor: Tensor) -> str:
        operands = [self._add_operand(operand) for operand in tensor.operands]
        attributes = dict(tensor.attributes)
        if tensor.op_type == "Cast":
            attributes["to"] = _get_tensor_type(attributes["to"])
        if tensor.op_type == INPUT:
            self._names[tensor] = attributes["name"]
        elif tensor.op_type == "Expand":
            self._names[tensor] = self.add_expand(operands[0], tensor.shape)
        else:
            self._names[tensor] = self.add_node(tensor.op_type, operands, self._names.get(tensor), **attributes)
        return self._names[tensor]

    def add_node(self, op_type: str, operands: Sequence[str], name: str | None = None, **attributes: Any) -> str:
        name = name or f"{_INTERNAL_PREFIX}{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, operands, [name], **attributes))
        return name

    def add_constant(self, value: np.ndarray) -> str:
        name = f"{_INTERNAL_PREFIX}Constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, order="C"), name))
        return name

    def add_expand(self, operand: str, shape: Sequence[Dimension]) -> str:
        sizes = [
            self.add_constant(to_int64_array([size]))
            if isinstance(size, int)
            else self.add_node("Shape", [self._batch_input_name], end=1)
            for size in shape
        ]
        return self.add_node("Expand", [operand, self.add_node("Concat", sizes, axis=0)])

    def _add_operand(self, value: Value) -> str:
        return self._names[value] if isinstance(value, Tensor) else self.add_constant(value)
