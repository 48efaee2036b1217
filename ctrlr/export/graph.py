"""An ONNX graph written as a formula: each operator is a call that returns its result's name."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ctrlr import __version__
from ctrlr.errors import ModelError
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.files import atomic_output

Shape = list[str | int]

# The oldest versions that have every operator used, so that old runtimes load the file.
_OPSETS, _IR_VERSION = {"": 13, "ai.onnx.ml": 2}, 7
_LARGEST_FILE = (1 << 31) - (1 << 20)  # what protobuf reads, less room for the tensors' names
_SMALL_TENSOR = 1 << 10  # runtimes read shapes and axes before they open the data file


class Graph:
    def __init__(self) -> None:
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        empty = helper.make_graph([], "ctrlr", [], [])
        self._model = helper.make_model(empty, opset_imports=opsets, ir_version=_IR_VERSION)
        self._model.producer_name, self._model.producer_version = "ctrlr", __version__
        self._constants: dict[str, Array] = {}

    def input(self, name: str, kind: int, shape: Shape, default: Array | None = None) -> str:
        if default is not None:
            self._constants[name] = default
        self._model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, shape: Shape) -> None:
        self._model.graph.node.append(helper.make_node("Identity", [value], [name]))
        floats = onnx.TensorProto.FLOAT
        self._model.graph.output.append(helper.make_tensor_value_info(name, floats, shape))

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """An operand that is no name becomes a constant, of float32 or int64."""
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        result = f"{operator.lower()}_{len(self._model.graph.node)}"
        self._model.graph.node.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def sum(self, value: str, *axes: int) -> str:
        return self("ReduceSum", value, axes, keepdims=0)

    def place_among(self, keys: Array, value: str) -> str:
        """The place of each int64 among the keys, or their count for one that is not there."""
        if not len(keys):
            return self("Mul", value, 0)
        result = self("LabelEncoder", value, domain="ai.onnx.ml", default_int64=len(keys))
        for name, numbers in (("keys_int64s", keys), ("values_int64s", np.arange(len(keys)))):
            # helper.make_attribute would check the type of each number in Python.
            listed = self._model.graph.node[-1].attribute.add(name=name)
            listed.type = onnx.AttributeProto.INTS
            listed.ints.extend(numbers.tolist())
        return result

    def _constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"constant_{len(self._constants)}"
        kind = "<f4" if array.dtype.kind == "f" else "<i8"
        self._constants[name] = array.astype(kind, order="C", copy=False)
        return name

    def save(self, path: str, metadata: Mapping[str, str]) -> None:
        """Write the file and, if it would be too large with its tensors, `path`.data as well."""
        model = self._model
        helper.set_model_props(model, dict(metadata))
        room = _LARGEST_FILE - model.ByteSize()
        apart = sum(array.nbytes for array in self._constants.values()) > room
        if room < 0:
            raise ModelError("--format onnx cannot hold so many features: their indices pass 2 GB.")
        if apart and path == "-":
            raise ModelError("An ONNX model past 2 GB is two files, so -o must name a file.")
        with atomic_output(path) as file, contextlib.ExitStack() as stack:
            data = stack.enter_context(atomic_output(f"{path}.data")) if apart else None
            for name, array in self._constants.items():
                if data is None or array.nbytes <= _SMALL_TENSOR:
                    model.graph.initializer.append(numpy_helper.from_array(array, name))
                else:
                    location = f"{os.path.basename(path)}.data"
                    model.graph.initializer.append(_external(array, name, location, data.tell()))
                    data.write(array.data)
            file.write(model.SerializeToString())


def _external(array: Array, name: str, location: str, offset: int) -> onnx.TensorProto:
    kind, place = helper.np_dtype_to_tensor_dtype(array.dtype), onnx.TensorProto.EXTERNAL
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=kind, data_location=place)
    for key, value in (("location", location), ("offset", offset), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor
