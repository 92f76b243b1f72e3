"""Loads and runs a SavedModel through TensorFlow's C API, as TensorFlow Serving's loader does."""

import ctypes as c
from functools import cache
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2

_LIBRARY = Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")
_STRING_BYTES = 24  # sizeof(TF_TString)
Pointer = c.c_void_p


class Output(c.Structure):
    _fields_ = (("operation", Pointer), ("index", c.c_int))


class Buffer(c.Structure):
    _fields_ = (("data", Pointer), ("length", c.c_size_t))


@cache
def _get_function(name, result_type):
    function = getattr(c.CDLL(str(_LIBRARY)), f"TF_{name}")
    function.restype = result_type
    return function


def _call(name, result_type, *arguments):
    result = _get_function(name, result_type)(*arguments)
    return Pointer(result) if result_type is Pointer else result


def _call_with_status(name, result_type, *arguments):
    status = _call("NewStatus", Pointer)
    result = _call(name, result_type, *arguments, status)
    if _call("GetCode", c.c_int, status):
        raise RuntimeError(_call("Message", c.c_char_p, status).decode())
    _call("DeleteStatus", None, status)
    return result


class Session:
    """A loaded SavedModel. It also implements tfsgen's `Engine`."""

    threads = None

    def __init__(self, directory):
        self.graph, meta_graph = _call("NewGraph", Pointer), _call("NewBuffer", Pointer)
        options, tags = _call("NewSessionOptions", Pointer), (c.c_char_p * 1)(b"serve")
        arguments = options, None, bytes(directory), tags, len(tags), self.graph, meta_graph
        self.session = _call_with_status("LoadSessionFromSavedModel", Pointer, *arguments)
        buffer = Buffer.from_address(meta_graph.value)
        graph = meta_graph_pb2.MetaGraphDef.FromString(c.string_at(buffer.data, buffer.length))
        self.signatures = {
            name: signature
            for name, signature in graph.signature_def.items()
            if not name.startswith("__")
        }
        self._endpoints = {
            name: (self._find_tensors(signature.inputs), self._find_tensors(signature.outputs))
            for name, signature in self.signatures.items()
        }

    def _find_tensors(self, tensor_infos):
        """Returns the sorted names, and the TF_Output of each."""
        names, outputs = sorted(tensor_infos), []
        for name in names:
            operation_name, index = tensor_infos[name].name.split(":")
            operation = _call("GraphOperationByName", Pointer, self.graph, operation_name.encode())
            outputs.append((operation, int(index)))
        return names, (Output * len(outputs))(*outputs)

    def run(self, request):
        """Validates a PredictRequest against its signature, and returns the outputs by name."""
        signature = self.signatures[request.model_spec.signature_name]
        assert set(request.inputs) == set(signature.inputs)
        for name, info in signature.inputs.items():
            assert request.inputs[name].dtype == info.dtype
            expected_shape = tf.TensorShape(info.tensor_shape)
            assert expected_shape.is_compatible_with(request.inputs[name].tensor_shape)
        arrays = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        return self(request.model_spec.signature_name, **arrays)

    def __call__(self, signature, /, **arrays):
        (input_names, feeds), (output_names, fetches) = self._endpoints[signature]
        inputs = (Pointer * len(feeds))(*(_to_tensor(arrays[name]) for name in input_names))
        outputs = (Pointer * len(fetches))()
        tensors = feeds, inputs, len(feeds), fetches, outputs, len(fetches)
        _call_with_status("SessionRun", None, self.session, None, *tensors, None, 0, None)
        result = {
            name: _to_array(Pointer(tensor))
            for name, tensor in zip(output_names, outputs, strict=True)
        }
        for tensor in (*inputs, *outputs):
            _call("DeleteTensor", None, Pointer(tensor))
        return result


def _to_tensor(array):
    size = array.size * _STRING_BYTES if array.dtype == object else array.nbytes
    shape, dtype = (c.c_int64 * array.ndim)(*array.shape), tf.as_dtype(array.dtype).as_datatype_enum
    tensor = _call("AllocateTensor", Pointer, dtype, shape, array.ndim, c.c_size_t(size))
    address = _call("TensorData", Pointer, tensor).value
    if array.dtype != object:
        c.memmove(address, array.tobytes(), size)
        return tensor
    for index, value in enumerate(array.flat):
        string = Pointer(address + index * _STRING_BYTES)
        _call("StringInit", None, string)
        _call("StringCopy", None, string, value, c.c_size_t(len(value)))
    return tensor


def _to_array(tensor):
    """Returns an array, or a list of bytes for a string tensor."""
    rank = _call("NumDims", c.c_int, tensor)
    shape = [_call("Dim", c.c_int64, tensor, axis) for axis in range(rank)]
    dtype = tf.as_dtype(_call("TensorType", c.c_int, tensor))
    address = _call("TensorData", Pointer, tensor).value
    if dtype != tf.string:
        content = c.string_at(address, _call("TensorByteSize", c.c_size_t, tensor))
        return np.frombuffer(content, dtype.as_numpy_dtype).reshape(shape)
    strings = [Pointer(address + index * _STRING_BYTES) for index in range(shape[0])]
    return [
        c.string_at(
            _call("StringGetDataPointer", Pointer, string),
            _call("StringGetSize", c.c_size_t, string),
        )
        for string in strings
    ]
