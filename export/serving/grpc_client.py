"""Calls a served tfsgen model over gRPC. It needs tensorflow-serving-api, and rest_client.py.

Its arguments are those of rest_client.py. TFSGEN_GRPC overrides the address.
"""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
import rest_client
from tensorflow.core.framework import types_pb2
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

ADDRESS = os.environ.get("TFSGEN_GRPC", "127.0.0.1:8500")
# By default a client receives at most 4 MB.
UNLIMITED_MESSAGE_SIZE = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
]


def to_proto(request: dict[str, Any]) -> Any:
    """Converts a request from rest_client.py to a PredictRequest."""
    proto = predict_pb2.PredictRequest()
    proto.model_spec.name, proto.model_spec.signature_name = "tfsgen", request["signature_name"]
    for name, value in request["inputs"].items():
        tensor = proto.inputs[name]
        if name == "count":
            tensor.dtype, tensor.int_val[:] = types_pb2.DT_INT32, [value]
        elif name == "seed":
            tensor.dtype, tensor.int64_val[:] = types_pb2.DT_INT64, [value]
        else:
            tensor.dtype = types_pb2.DT_STRING
            tensor.tensor_shape.dim.add(size=len(value))
            is_binary = name.endswith("_bytes")
            tensor.string_val[:] = [
                base64.b64decode(item["b64"]) if is_binary else item.encode() for item in value
            ]
    return proto


def send_request(request: dict[str, Any]) -> Any:
    """Returns the response's TensorProtos by output name."""
    with grpc.insecure_channel(ADDRESS, UNLIMITED_MESSAGE_SIZE) as channel:
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        return stub.Predict(to_proto(request), timeout=rest_client.TIMEOUT_SECONDS).outputs


def main(verb: str, directory: Path, files: Sequence[Path]) -> None:
    if verb == "generate":
        directory.mkdir()
        samples = send_request(rest_client.generate_request(files))["sample_bytes"].string_val
        for index, sample in enumerate(samples):
            (directory / f"{index}.png").write_bytes(sample)
    else:
        labels = send_request(rest_client.classify_request(directory, files))["label"].string_val
        for file, label in zip(files, labels, strict=True):
            print(f"{file}\t{label.decode()}")


if __name__ == "__main__":
    rest_client.run_command_line(main)
