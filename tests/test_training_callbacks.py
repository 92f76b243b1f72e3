"""Keras callbacks in `tfsgen.train`."""

import csv

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny import (
    TINY_GENERATOR,
    copy_values,
    find_changed,
    make_patterns,
    make_tiny_fields,
    write_classes,
)

import tfsgen

# The validations are after steps 3 and 6 of the pretraining, and after steps 9 and 12.
TWO_PHASE_FIELDS = make_tiny_fields("protonet", "quick") | {
    "preset": "quick",
    "steps": 12,
    "pretrain_fraction": 0.5,
    "validations": 2,
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data") / "shapes", make_patterns(8, 4))


class Recorder(keras.callbacks.Callback):
    """Records every event, and the weights after each epoch."""

    def __init__(self):
        super().__init__()
        self.events, self.epoch_logs, self.epoch_weights = [], [], []

    def on_train_begin(self, logs=None):
        self.events.append("begin")

    def on_epoch_begin(self, epoch, logs=None):
        self.events.append(f"epoch {epoch}")

    def on_train_batch_end(self, batch, logs=None):
        self.events.append(batch)

    def on_epoch_end(self, epoch, logs=None):
        self.epoch_logs.append(dict(logs))
        self.epoch_weights.append(copy_values(self.model.get_named_weights()))

    def on_train_end(self, logs=None):
        self.events.append("end")


def make_scripted_metric(scores):
    """Returns a callback that adds each epoch's entry of `scores` to its logs as `scripted`."""
    return keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(scripted=scores[epoch])
    )


@pytest.mark.slow
def test_callbacks_receive_batches_epochs_and_logs_without_changing_the_run(dataset, tmp_path):
    recorder = Recorder()
    callbacks = [
        recorder,
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(tmp_path / "epoch{epoch}.keras"),
        keras.callbacks.EarlyStopping(patience=10),
    ]
    model = tfsgen.train(
        "protonet", dataset, tmp_path / "run", callbacks=callbacks, **TWO_PHASE_FIELDS
    )
    epoch_events = [event for epoch in range(4) for event in (f"epoch {epoch}", 0, 1, 2)]
    assert recorder.events == ["begin", *epoch_events, "end"]
    assert recorder.params["epochs"] == 4

    history = model.stored.run.read_progress().history
    with (tmp_path / "log.csv").open() as stream:
        csv_rows = list(csv.DictReader(stream))
    assert len(csv_rows) == 4
    for epoch, csv_row in enumerate(csv_rows):
        rows = history[3 * epoch : 3 * epoch + 3]
        assert float(csv_row["loss"]) == pytest.approx(np.mean([row["loss"] for row in rows]))
        assert float(csv_row["val_loss"]) == pytest.approx(rows[-1]["validation_loss"])
        assert 100 * float(csv_row["val_accuracy"]) == pytest.approx(
            rows[-1]["validation_accuracy"]
        )
    saved_weights = tfsgen.load(tmp_path / "epoch4.keras").stored.weights
    assert not find_changed(recorder.epoch_weights[3], saved_weights)

    without_callbacks = tfsgen.train("protonet", dataset, tmp_path / "plain", **TWO_PHASE_FIELDS)
    assert model.stored.weights_id == without_callbacks.stored.weights_id


@pytest.mark.slow
def test_early_stopping_restores_the_best_weights_and_finishes_the_run(dataset, tmp_path, capsys):
    recorder = Recorder()
    stopping = keras.callbacks.EarlyStopping(
        "scripted", patience=1, mode="min", restore_best_weights=True
    )
    callbacks = [make_scripted_metric([3, 1, 2, 0]), recorder, stopping]
    fields = TINY_GENERATOR | {"preset": "paper", "steps": 8, "block_layers": 0, "validations": 4}
    model = tfsgen.train("matchinggan", dataset, tmp_path, callbacks=callbacks, **fields)
    progress = model.stored.run.read_progress()
    assert (progress.step, progress.best_step) == (6, 4)
    assert not find_changed(recorder.epoch_weights[1], model.stored.weights)
    assert find_changed(recorder.epoch_weights[2], model.stored.weights)

    again = tfsgen.train("matchinggan", dataset, tmp_path, **fields)
    assert "already trained" in capsys.readouterr().err
    assert again.stored.weights_id == model.stored.weights_id


@pytest.mark.slow
def test_stop_during_pretraining_of_a_user_backbone_gives_a_complete_model(dataset, tmp_path):
    layers = keras.layers.Conv2D(8, 5, 3, name="conv"), keras.layers.Flatten()
    backbone = keras.Sequential([keras.Input((20, 20, 1)), *layers], name="mine")
    recorder = Recorder()

    def stop_at_second_batch(batch, logs):
        recorder.model.stop_training = batch == 1

    callbacks = [recorder, keras.callbacks.LambdaCallback(on_train_batch_end=stop_at_second_batch)]
    fields = {"preset": "quick", "steps": 12, "validations": 1, "validation_episodes": 10}
    model = tfsgen.train("dam", dataset, tmp_path, backbone=backbone, callbacks=callbacks, **fields)
    assert recorder.events == ["begin", "epoch 0", 0, 1, "end"]
    weights, kernel_name = model.stored.weights, "embedding/backbone/mine/conv/kernel"
    assert np.array_equal(weights[kernel_name], recorder.epoch_weights[0][kernel_name])
    assert_allclose(np.linalg.norm(weights["memory/means"][:4], axis=1), 1, atol=1e-2)
    images = make_patterns(3, 2, seed=5)
    probabilities = model.adapt(images[:, 0], range(3)).predict(images[:, 1])
    assert probabilities.argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_resumed_run_continues_the_epoch_numbers(dataset, tmp_path, monkeypatch):
    def raise_in_second_epoch(epoch, logs):
        if epoch == 1:
            raise RuntimeError("from a callback")

    monkeypatch.setattr("tfsgen.training.loop.CHECKPOINT_SECONDS", -1)
    fields = make_tiny_fields("protonet", "paper", ways=2, steps=6, validations=2) | {
        "preset": "paper"
    }
    failing, recorder = (
        keras.callbacks.LambdaCallback(on_epoch_end=raise_in_second_epoch),
        Recorder(),
    )
    with pytest.raises(RuntimeError, match="from a callback"):
        tfsgen.train("protonet", dataset, tmp_path, callbacks=[failing], **fields)
    tfsgen.train("protonet", dataset, tmp_path, callbacks=[recorder], **fields)
    assert recorder.events == ["begin", "epoch 1", 2, "end"]


def test_non_callback_is_rejected_before_any_file_is_written(dataset, tmp_path):
    with pytest.raises(tfsgen.InputError, match=r"callbacks must be .* got <built-in function"):
        tfsgen.train("protonet", dataset, tmp_path / "run", callbacks=[print], **TWO_PHASE_FIELDS)
    assert not (tmp_path / "run").exists()
