"""The training loop on miniature models: the files of a run, resuming, and fine-tuning."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import (
    TINY_CLASSIFIER,
    TINY_GENERATOR,
    build,
    find_changed,
    make_patterns,
    make_split,
    make_stored_model,
    make_tiny_config,
    make_tiny_fields,
    randomize_weights,
    write_classes,
)

import tfsgen
from tfsgen import InputError
from tfsgen.evaluation.episodic import EmbeddedSplit
from tfsgen.inference.classifier import Classifier
from tfsgen.models.classifier.validation import Validator
from tfsgen.models.dam import presets
from tfsgen.preprocessing.grids import save_png
from tfsgen.serialization.run_directory import RunDirectory
from tfsgen.training import loop
from tfsgen.utils.arrays import load_arrays

RUNS = {
    "dam": TINY_CLASSIFIER
    | {"preset": "quick", "steps": 12, "pretrain_fraction": 0.5, "validations": 2},
    "matchinggan": TINY_GENERATOR | {"preset": "paper", "steps": 12, "block_layers": 0},
}
NEGLIGIBLE_RATE = 1e-9


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data") / "shapes", make_patterns(8, 4))


@pytest.fixture(scope="module")
def reference_runs(dataset, tmp_path_factory):
    """The directory of an uninterrupted run of each of `RUNS`."""
    root = tmp_path_factory.mktemp("reference")
    return {
        method: tfsgen.train(method, dataset, root / method, **RUNS[method]).path for method in RUNS
    }


def write_photos(directory, seed=0):
    """Writes 8 classes of 4 smooth colour images with sensor noise."""
    rng = np.random.default_rng(seed)
    colours = rng.integers(40, 216, (8, 1, 5, 5, 3)) + rng.integers(-30, 30, (8, 4, 5, 5, 3))
    images = [
        [Image.fromarray(image).resize((32, 32), Image.Resampling.BICUBIC) for image in group]
        for group in colours.astype(np.uint8)
    ]
    noisy = np.array(images) + rng.normal(0, 4, (8, 4, 32, 32, 3))
    return write_classes(directory, noisy.clip(0, 255).astype(np.uint8))


def assert_same_run(first, second):
    for name in ("weights.npz", "checkpoint.npz"):
        arrays = [load_arrays(run / name) for run in (first, second)]
        assert find_changed(*arrays) <= {"progress.json"}
    histories = [
        [row | {"seconds": 0} for row in RunDirectory(run).read_progress().history]
        for run in (first, second)
    ]
    assert histories[0] == histories[1]


def assert_same_kernels(source_run, tuned_run):
    before, after = (load_arrays(run / "weights.npz") for run in (source_run, tuned_run))
    names = [name for name in before if name.endswith("kernel") and "class_head" not in name]
    assert len(names) > 3
    for name in names:
        np.testing.assert_allclose(after[name], before[name], atol=1e-6)


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True
    )


def test_run_directory_has_logs_curves_and_sample_grids(reference_runs):
    for run in reference_runs.values():
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        assert [row["step"] for row in rows] == list(range(1, 13))
        assert (run / "curves.png").stat().st_size > 1000
        assert list(run.glob("tensorboard/events*"))
    assert list(reference_runs["matchinggan"].glob("samples/step_*12.png"))
    progress = RunDirectory(reference_runs["dam"]).read_progress()
    scores = {row["step"]: row.get("validation_accuracy") for row in progress.history}
    assert progress.best_step in (9, 12)
    assert progress.best_score == max(scores[9], scores[12]) == scores[progress.best_step]


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_batched_validation_matches_inference_on_single_tasks(preset):
    split = make_split(
        [images[: 4 + index] for index, images in enumerate(make_patterns(samples=12))]
    )
    model = randomize_weights(
        build(make_tiny_config("dam", preset, shots=3, vary_shots=False, validation_episodes=60))
    )
    validator = Validator(model, split, model.create_embedder(lambda key, embed: embed))
    validator.embed()
    (batched,) = validator.run_trials()
    single = EmbeddedSplit(Classifier(make_stored_model(model)), split).run(5, 3, 60, 1)
    assert np.ptp(single.probabilities) > 0.01
    np.testing.assert_allclose(batched.probabilities, single.probabilities, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "step", "failure"),
    [
        ("dam", 4, KeyboardInterrupt()),
        ("dam", 10, OSError(errno.ENOSPC, "No space left on device")),
        ("matchinggan", 5, KeyboardInterrupt()),
    ],
)
def test_resumed_run_matches_uninterrupted_run(
    dataset, reference_runs, tmp_path, monkeypatch, method, step, failure
):
    savez = np.savez

    def write_partial_checkpoint(stream, **arrays):
        if json.loads(bytes(arrays.get("progress.json", b'{"step": 0}')))["step"] == step:
            stream.write(b"half a checkpoint")
            raise failure
        savez(stream, **arrays)

    with monkeypatch.context() as patch, pytest.raises(type(failure)):
        patch.setattr(loop, "CHECKPOINT_SECONDS", -1)
        patch.setattr(np, "savez", write_partial_checkpoint)
        tfsgen.train(method, dataset, tmp_path, **RUNS[method])
    assert RunDirectory(tmp_path).read_progress().step == step - 1
    tfsgen.train(method, dataset, tmp_path, **RUNS[method])
    assert_same_run(tmp_path, reference_runs[method])


@pytest.mark.slow
@pytest.mark.parametrize("design", ["splicing", "morphing"])
def test_default_generator_resumes_exactly_and_initializes_a_new_run(design, tmp_path, monkeypatch):
    if design == "splicing":
        first_dataset, second_dataset = (write_photos(tmp_path / f"photos{x}", x) for x in (0, 1))
    else:
        first_dataset = second_dataset = "glyphs"
    complete, interrupted = tmp_path / "complete", tmp_path / "interrupted"
    fields, save_checkpoint = TINY_GENERATOR | {"steps": 8}, RunDirectory.save_checkpoint

    def save_and_copy_checkpoint(run, state, progress):
        save_checkpoint(run, state, progress)
        if progress.step == 3:
            shutil.copytree(complete, interrupted)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", -1)
        patch.setattr(RunDirectory, "save_checkpoint", save_and_copy_checkpoint)
        model = tfsgen.train("matchinggan", first_dataset, complete, **fields)
    assert model.config.design == design
    assert RunDirectory(interrupted).read_progress().step == 3
    tfsgen.train("matchinggan", first_dataset, interrupted, **fields)
    assert_same_run(interrupted, complete)

    tuning = {"init": complete, "steps": 1, "seed": 1, "learning_rate": NEGLIGIBLE_RATE}
    tuned = tfsgen.train(dataset=second_dataset, run_dir=tmp_path / "tuned", **tuning)
    assert tuned.config.design == design
    assert_same_kernels(complete, tuned.path)


@pytest.mark.slow
def test_ctrl_c_saves_a_checkpoint(dataset, reference_runs, tmp_path, monkeypatch, request):
    # A shell starts a background job with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def send_interrupt(monitor, row):
        if row["step"] == 4:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Monitor, "record", send_interrupt)
        tfsgen.train("dam", dataset, tmp_path, **RUNS["dam"])
    assert RunDirectory(tmp_path).read_progress().step == 4
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    tfsgen.train("dam", dataset, tmp_path, **RUNS["dam"])
    assert_same_run(tmp_path, reference_runs["dam"])


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"cached_images": 0}, {"pretrain_fraction": 0}], ids=str)
def test_memory_is_filled_without_cached_features_or_pretraining(dataset, tmp_path, fields):
    weights = tfsgen.train("dam", dataset, tmp_path, **RUNS["dam"] | fields).stored.weights
    np.testing.assert_allclose(np.linalg.norm(weights["memory/means"][:4], axis=1), 1, atol=1e-2)


def test_user_photos_are_not_cropped_flipped_or_recoloured(tmp_path):
    photos, run = write_photos(tmp_path / "data"), tmp_path / "run"
    for arguments in ({"method": "dam"}, {"method": "matchinggan"}, {"init": "dam-fc100"}):
        config = tfsgen.train(dataset=photos, run_dir=run, dry_run=True, **arguments)["config"]
        assert config["fit"] == "stretch"
        assert {"flip", "colour"}.isdisjoint(config["augment"])
        assert not config.get("mirror")
    drawings = tfsgen.train(init="dam-omniglot", run_dir=run, dry_run=True)
    assert drawings["config"]["fit"] == tfsgen.configure("matchinggan").fit == "ink"
    assert not run.exists()


@pytest.mark.slow
def test_killed_run_resumes(dataset, reference_runs, tmp_path):
    killed = run_python(f"""
        import os, signal, tfsgen
        from tfsgen.training import loop
        loop.CHECKPOINT_SECONDS, loop.plot_curves = -1, lambda *_: None
        write_weights = loop.RunDirectory.write_weights
        def kill_between_weights_and_checkpoint(*arguments):
            write_weights(*arguments)
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        loop.RunDirectory.write_weights = kill_between_weights_and_checkpoint
        tfsgen.train("dam", {str(dataset)!r}, {str(tmp_path)!r}, **{RUNS["dam"]!r})
    """)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert list(tmp_path.glob(".*.partial"))
    tfsgen.train("dam", dataset, tmp_path, **RUNS["dam"])
    assert not list(tmp_path.glob(".tfsgen*"))
    assert_same_run(tmp_path, reference_runs["dam"])


def test_finished_run_is_not_retrained_after_its_dataset_moves(dataset, reference_runs, tmp_path):
    run = Path(shutil.copytree(reference_runs["dam"], tmp_path / "run"))
    modified_time = (run / "checkpoint.npz").stat().st_mtime_ns
    tfsgen.train("dam", shutil.copytree(dataset, tmp_path / "renamed"), run, **RUNS["dam"])
    assert (run / "checkpoint.npz").stat().st_mtime_ns == modified_time


def test_resume_error_names_the_changed_fields_or_dataset(dataset, reference_runs, tmp_path):
    run = reference_runs["dam"]
    with pytest.raises(InputError, match="seed was 0, now 3; steps was 12, now 20"):
        tfsgen.train("dam", dataset, run, **RUNS["dam"] | {"steps": 20, "seed": 3})
    with pytest.raises(InputError, match="method was dam, now matchinggan"):
        tfsgen.train("matchinggan", dataset, run, **RUNS["matchinggan"])
    edited = Path(shutil.copytree(dataset, tmp_path / "shapes"))
    save_png(edited / "class0" / "0.png", make_patterns(seed=1)[0, 0])
    with pytest.raises(InputError, match="the images differ"):
        tfsgen.train("dam", edited, run, **RUNS["dam"])


@pytest.mark.slow
def test_resume_keeps_the_stored_config_after_the_preset_changes(
    dataset, reference_runs, tmp_path, monkeypatch
):
    def raise_interrupt(trainer):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Trainer, "train", raise_interrupt)
        tfsgen.train("dam", dataset, tmp_path, **RUNS["dam"])
    monkeypatch.setitem(presets.PRESETS, "quick", presets.PRESETS["paper"])
    tfsgen.train("dam", dataset, tmp_path, **RUNS["dam"])
    assert_same_run(tmp_path, reference_runs["dam"])
    without_steps = {name: value for name, value in RUNS["dam"].items() if name != "steps"}
    with pytest.raises(InputError, match="steps was 12"):
        tfsgen.train("dam", dataset, tmp_path, **without_steps)


def test_locked_or_unrelated_run_directory_is_rejected(dataset, tmp_path):
    with RunDirectory(tmp_path).lock(), pytest.raises(InputError, match="Another process"):
        tfsgen.train("dam", dataset, tmp_path, **RUNS["dam"])
    with pytest.raises(InputError, match="exists and is not a run"):
        tfsgen.train("dam", dataset, dataset, **RUNS["dam"])
    (tmp_path / "run.json").write_text('{"format_version": 1, "owner": "another tool"}')
    with pytest.raises(InputError, match="was not written by tfsgen"):
        tfsgen.train("dam", dataset, tmp_path, **RUNS["dam"])
    assert "another tool" in (tmp_path / "run.json").read_text()


def test_too_few_classes_are_rejected_before_any_file_is_written(dataset, tmp_path):
    with pytest.raises(InputError, match="5-way task needs 5 classes"):
        tfsgen.train("dam", dataset, tmp_path / "run", preset="paper")
    assert not (tmp_path / "run").exists()


def test_divergence_stops_the_run_and_keeps_a_finite_checkpoint(dataset, tmp_path):
    with pytest.raises(InputError, match="Training diverged"):
        tfsgen.train("dam", dataset, tmp_path, **RUNS["dam"] | {"pretrain_learning_rate": 1e30})
    assert all(np.isfinite(x).all() for x in load_arrays(tmp_path / "checkpoint.npz").values())
    with pytest.raises(InputError, match="no validated weights yet"):
        tfsgen.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("method", RUNS)
def test_init_transfers_weights_and_training_class_records(reference_runs, tmp_path, method):
    other_dataset = write_classes(tmp_path / "other", make_patterns(10, 3, seed=1))
    rate_names = ["learning_rate"]
    if method == "dam":
        rate_names += ["pretrain_learning_rate", "muon_learning_rate"]
    rates, source = dict.fromkeys(rate_names, NEGLIGIBLE_RATE), reference_runs[method]
    tuned = tfsgen.train(
        dataset=other_dataset, run_dir=tmp_path / "run", init=source, steps=2, **rates
    )
    assert_same_kernels(source, tuned.path)
    # The runs train on 4 and 6 classes. Each has an ID from its name and one from its content.
    assert len(tuned.stored.seen.trained.ids) == 2 * (4 + 6)


@pytest.mark.slow
@pytest.mark.parametrize("method", RUNS)
def test_default_preset_has_a_finite_loss_at_full_size(method):
    config = tfsgen.configure(method, "glyphs")
    model = build(config)
    model.compile()
    for phase in config.spec.phases:
        logs = model.train_step(next(iter(tfsgen.episodes(config, phase=phase.name))))
        assert np.isfinite(logs["loss"])


def test_damaged_weights_and_newer_format_are_reported(reference_runs, tmp_path):
    run = Path(shutil.copytree(reference_runs["dam"], tmp_path / "run"))
    np.savez(run / "weights.npz", gate=np.array([print], object))
    with pytest.raises(InputError, match=r"weights\.npz is damaged"):
        tfsgen.load(run)
    (run / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        tfsgen.load(run)


@pytest.mark.slow
@pytest.mark.parametrize("method", RUNS)
def test_xla_step_matches_the_uncompiled_step(
    dataset, reference_runs, tmp_path, monkeypatch, method
):
    import tensorflow as tf

    from tfsgen.training import hardware, job

    with_xla = hardware.Hardware(tf.distribute.get_strategy(), "float32", xla=True)
    monkeypatch.setattr(job, "choose_hardware", lambda _: with_xla)
    tfsgen.train(method, dataset, tmp_path, **RUNS[method])
    actual, expected = (
        RunDirectory(run).read_progress().history[0]["loss"]
        for run in (tmp_path, reference_runs[method])
    )
    # The reference run computes in bfloat16 where the CPU has those instructions.
    assert actual == pytest.approx(expected, rel=0.1)


def test_arrays_and_tf_data_give_the_same_config_episodes_and_run(tmp_path, monkeypatch):
    import tensorflow as tf

    monkeypatch.chdir(tmp_path)
    images, labels = make_patterns(8, 4).reshape(32, 20, 20, 1), np.repeat(np.arange(8), 4)
    pairs = tf.data.Dataset.from_tensor_slices((images, labels))
    fields = make_tiny_fields("protonet", "quick", steps=2, pretrain_fraction=0)
    configs = [tfsgen.configure("protonet", x, **fields) for x in ((images, labels), pairs)]
    assert [(config.seen_classes, config.channels) for config in configs] == [(4, 1)] * 2
    batches = [next(iter(tfsgen.episodes(config))) for config in configs]
    batches.append(next(iter(tfsgen.episodes(configs[0].replace(dataset="glyphs"), dataset=pairs))))
    assert all(np.array_equal(batch.support, batches[0].support) for batch in batches)
    assert np.all(batches[0].classes >= 0)
    validation_classes = next(iter(tfsgen.episodes(configs[0], "validation"))).classes
    assert validation_classes.numpy().tolist() == [[-1, -1]] * configs[0].batch_size

    model = tfsgen.train("protonet", (images, labels), **fields)
    assert model.config == configs[0]
    assert model.path.parent == Path("runs")
    resumed = tfsgen.train("protonet", pairs, model.path, dry_run=True, **fields)
    assert resumed["resumes_at"] == 2


def test_tfds_name_gives_a_portable_default_run_directory(dataset, monkeypatch):
    from tfsgen.data.catalog import load_dataset
    from tfsgen.training import configuration

    names = []

    def load_shapes(name, *arguments, **options):
        names.append(name)
        return load_dataset(dataset, *arguments, **options)

    monkeypatch.setattr(configuration, "load_dataset", load_shapes)
    description = tfsgen.train("dam", "tfds:emnist/letters:3.0.0", dry_run=True)
    assert names == ["tfds:emnist/letters:3.0.0"]
    assert Path(description["run_dir"]) == Path("runs", "dam-emnist_letters_3.0.0-default")


def test_run_stores_the_white_level_of_its_dataset(tmp_path):
    images = make_patterns(8, 4).astype(np.uint16) * 16  # 12 bits.
    for class_index, group in enumerate(images):
        (tmp_path / f"class{class_index}").mkdir()
        for index, image in enumerate(group):
            Image.fromarray(image[..., 0]).save(tmp_path / f"class{class_index}" / f"{index}.png")
    for arguments in ({"method": "dam"}, {"init": "dam-fc100"}):
        config = tfsgen.train(dataset=tmp_path, dry_run=True, **arguments)["config"]
        assert config["white_levels"][0] == 4095
    assert tfsgen.configure("dam", tmp_path, white_levels="65535").white_levels[0] == 65535
