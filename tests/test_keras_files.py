"""The .keras files of 0.5.0 open with all of their weights and optimizer variables.

expected.json has the result of `compute_digest` on each model's variables at the time of saving.
"""

import hashlib
import json
from pathlib import Path

import keras
import numpy as np
import pytest

import tfsgen

DIRECTORY = Path(__file__).parent / "stored" / "keras_0.5.0"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
MODEL_CLASSES = {"dam": tfsgen.DAM, "protonet": tfsgen.ProtoNet, "matchinggan": tfsgen.MatchingGAN}


def compute_digest(model):
    variables = model.get_named_state() if model.compiled else model.get_named_weights()
    digest = hashlib.sha256()
    for name in sorted(variables):
        digest.update(name.encode() + np.asarray(variables[name].numpy(), np.float32).tobytes())
    return digest.hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_stored_file_restores_every_variable(name):
    model = keras.saving.load_model(DIRECTORY / f"{name}.keras")
    assert isinstance(model, MODEL_CLASSES[name.split("_")[0]])
    assert compute_digest(model) == EXPECTED[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dam_quick", "dam_retired"])
def test_stored_model_saves_and_loads_in_current_layout(name, tmp_path):
    model = keras.saving.load_model(DIRECTORY / f"{name}.keras")
    model.save(tmp_path / "model.keras")
    assert compute_digest(keras.saving.load_model(tmp_path / "model.keras")) == EXPECTED[name]
    for weight in model.weights:
        weight.assign(weight + 1)
    model.load_weights(tmp_path / "model.keras")
    assert compute_digest(model) == EXPECTED[name]
