"""Calls a served tfsgen model over REST, with only the standard library.

python rest_client.py generate OUTPUT_DIRECTORY a.png b.png c.png
python rest_client.py classify SUPPORT_DIRECTORY query.jpg ...

The files must be PNG or JPEG. TFSGEN_URL overrides the address.
"""

import base64
import json
import os
import sys
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

URL = os.environ.get("TFSGEN_URL", "http://127.0.0.1:8501/v1/models/tfsgen:predict")
TIMEOUT_SECONDS = 600


def encode_files(files: Iterable[Path]) -> list[dict[str, str]]:
    """Returns the content of each file in the REST API's form for binary values."""
    return [{"b64": base64.b64encode(file.read_bytes()).decode()} for file in files]


# Requests use the columnar format, "inputs". The row format needs one length for every input.
def generate_request(files: Sequence[Path], count: int = 16, seed: int = 0) -> dict[str, Any]:
    """Builds a request for `count` new images of the class that `files` show."""
    inputs = {"image_bytes": encode_files(files), "count": count, "seed": seed}
    return {"signature_name": "generate_encoded", "inputs": inputs}


def classify_request(support_directory: Path, queries: Sequence[Path]) -> dict[str, Any]:
    """Builds a request that assigns each query to a subdirectory of `support_directory`."""
    files = sorted(support_directory.glob("*/*"))
    support = [file for file in files if file.suffix.lower() in (".png", ".jpg", ".jpeg")]
    inputs = {
        "support_bytes": encode_files(support),
        "labels": [file.parent.name for file in support],
        "query_bytes": encode_files(queries),
    }
    return {"signature_name": "predict_encoded", "inputs": inputs}


def send_request(request: dict[str, Any]) -> Any:
    """Returns the response's `outputs`, or exits with the server's error message."""
    body = json.dumps(request).encode()
    try:
        with urllib.request.urlopen(URL, body, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)["outputs"]
    except urllib.error.HTTPError as error:
        sys.exit(error.read().decode())


def main(verb: str, directory: Path, files: Sequence[Path]) -> None:
    if verb == "generate":
        directory.mkdir()
        # For a signature with one output, `outputs` is that tensor and not a dict.
        for index, sample in enumerate(send_request(generate_request(files))):
            (directory / f"{index}.png").write_bytes(base64.b64decode(sample["b64"]))
    else:
        outputs = send_request(classify_request(directory, files))
        rows = zip(files, outputs["label"], outputs["probabilities"], strict=True)
        for file, label, probabilities in rows:
            print(f"{file}\t{label}\t{max(probabilities):.3f}")


def run_command_line(client_main: Callable[[str, Path, Sequence[Path]], None]) -> None:
    """Passes the parsed arguments to `client_main`, or exits with the usage."""
    if len(sys.argv) < 4 or sys.argv[1] not in ("generate", "classify"):
        sys.exit(__doc__)
    client_main(sys.argv[1], Path(sys.argv[2]), [Path(name) for name in sys.argv[3:]])


if __name__ == "__main__":
    run_command_line(main)
