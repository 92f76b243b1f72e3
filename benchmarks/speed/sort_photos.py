"""From a cold start to predictions for 1,000 JPEGs of 2 megapixels: enlarged grocery photos."""

import json
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

SHOTS, QUERIES, SIZE = 3, 1000, (1632, 1224)


def write_photos(archive: Path, directory: Path) -> None:
    """With a sensor's noise, without which such a file would decode unrealistically fast."""
    noise = np.random.default_rng(0).integers(-5, 6, (SIZE[1], SIZE[0], 3), np.int16)
    with zipfile.ZipFile(archive) as photos:
        files = sorted(Path(x) for x in photos.namelist() if x.endswith(".jpg"))
        index_in_class = {
            file: [x for x in files if x.parent == file.parent].index(file) for file in files
        }
        examples = [x for x in files if "train" in x.parts and index_in_class[x] < SHOTS]
        others = sorted(
            set(files) - set(examples), key=lambda x: ("train" in x.parts, index_in_class[x], x)
        )
        for part, selected_files in (("support", examples), ("query", others[:QUERIES])):
            for index, file in enumerate(selected_files):
                image = Image.open(photos.open(file.as_posix())).resize(
                    SIZE, Image.Resampling.BICUBIC
                )
                (target := directory / part / file.parent.name).mkdir(parents=True, exist_ok=True)
                pixels = np.clip(np.asarray(image) + noise, 0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(target / f"{index}.jpg", quality=90)


def list_commands(backbone: str, torch_python: Path) -> list[list[object]]:
    ours = ["-m", "tfsgen", "classify", "--support=support", "--query=query", "--json"]
    peer = Path(__file__).with_name("sort_peer.py")
    return [[sys.executable, *ours, f"--backbone={backbone}"], [torch_python, peer, backbone]]


def time_command(command: list[object], directory: Path) -> tuple[float, float]:
    """Seconds, and accuracy in percent."""
    start = time.perf_counter()
    output = subprocess.check_output([*map(str, command)], cwd=directory, stderr=subprocess.DEVNULL)
    seconds, predictions = time.perf_counter() - start, json.loads(output)
    return seconds, 100 * float(
        np.mean([Path(x["file"]).parent.name == x["label"] for x in predictions])
    )
