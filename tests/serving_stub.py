"""A loopback substitute for tensorflow_model_server, which no package registry provides.

It implements the Predict method of the gRPC API and the columnar format of the REST API.
"""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


@contextmanager
def serve_grpc(predict):
    """Yields the address of a server. `predict` maps a PredictRequest to arrays by name."""

    class Servicer(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            outputs = {name: tf.make_tensor_proto(x) for name, x in predict(request).items()}
            return predict_pb2.PredictResponse(outputs=outputs)

    # As in TensorFlow Serving, requests have no size limit.
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.max_receive_message_length", -1)])
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None)


@contextmanager
def serve_rest(predict):
    """Yields the URL of a server. `predict` maps a parsed JSON request to arrays by name."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            outputs = {name: _encode_output(name, x) for name, x in predict(request).items()}
            self.send_response(200)
            self.end_headers()
            unnamed_if_single = outputs if len(outputs) > 1 else next(iter(outputs.values()))
            self.wfile.write(json.dumps({"outputs": unnamed_if_single}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever, 0.05)
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/models/tfsgen:predict"
        finally:
            server.shutdown()


def _encode_output(name, values):
    if isinstance(values, np.ndarray):
        return values.tolist()
    if name.endswith("_bytes"):
        return [{"b64": base64.b64encode(value).decode()} for value in values]
    return [value.decode() for value in values]
