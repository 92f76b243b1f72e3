#!/bin/sh
# Usage: generate.sh a.jpg b.jpg ... Prints the server's response, with each sample in base64.
# The request goes through a pipe, because a command-line argument is limited to 128 KB.
set -eu
for file; do
  [ -r "$file" ] || { echo "Cannot read $file." >&2 && exit 1; }
done
{
  printf '{"inputs": {"count": 4, "seed": 0, "image_bytes": ['
  separator=
  for file; do
    printf '%s{"b64": "' "$separator"
    base64 <"$file" | tr -d '\n'
    printf '"}'
    separator=,
  done
  printf ']}}'
} | curl --silent --show-error --fail-with-body --data-binary @- \
  "${TFSGEN_URL:-http://127.0.0.1:8501/v1/models/tfsgen:predict}"
