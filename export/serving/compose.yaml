# MODEL_DIR=$PWD/dist/serving docker compose -f export/serving/compose.yaml up
#
# The export batches concurrent requests itself, where that is valid. Do not add --enable_batching:
# it applies to every signature, and the warm-up requests of the others then fail the load.
services:
  tfsgen:
    image: tensorflow/serving:${SERVING_VERSION:-2.22.0}
    environment:
      MODEL_NAME: tfsgen
    command:
      # As in the clients. A dozen large photos can take longer than the default of 30 s.
      - --rest_api_timeout_in_ms=600000
    volumes:
      - ${MODEL_DIR:?Set MODEL_DIR to the absolute path of dist/serving}:/models/tfsgen:ro
    # The server has no authentication, so it listens only on the loopback interface.
    ports:
      - "127.0.0.1:8500:8500" # gRPC
      - "127.0.0.1:8501:8501" # REST
