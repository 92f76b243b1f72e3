"""Users' datasets in each form, the benchmarks' readers, and class splits."""

import gzip
import io
import itertools
import os
import shutil
import tarfile
import zipfile
from functools import partial

import numpy as np
import pytest
from scipy.io import savemat
from tiny import make_patterns, write_classes

from tfsgen import InputError
from tfsgen.data import cache, splits
from tfsgen.data.benchmark_files import read_class_list
from tfsgen.data.catalog import BENCHMARKS, load_dataset
from tfsgen.data.reader import archives
from tfsgen.preprocessing.grids import encode_png, save_png
from tfsgen.utils import downloads

ARRAY = make_patterns(8, 4)


def list_class_images(dataset):
    split = dataset.all_classes
    return [split.images[rows] for rows in split.members]


def assert_disjoint(dataset):
    for first, second in itertools.combinations(dataset.splits.values(), 2):
        assert not set(first.names) & set(second.names)
        assert not set(first.rows) & set(second.rows)


def count_classes(dataset):
    return tuple(len(split.names) for split in dataset.splits.values())


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_the_same_dataset_as_its_directory(tmp_path, form):
    directory = load_dataset(write_classes(tmp_path / "pets", ARRAY))
    packed = load_dataset(shutil.make_archive(tmp_path / "pets", form, tmp_path, "pets"))
    assert np.array_equal(list_class_images(directory), ARRAY)
    assert (packed.digest, packed.image, packed.origin) == (
        directory.digest,
        directory.image,
        "pets",
    )
    assert packed.split("test").names == directory.split("test").names
    assert count_classes(directory) == (4, 2, 2)
    assert_disjoint(directory)


@pytest.mark.parametrize(
    "array",
    [
        ARRAY,
        ARRAY[..., 0],
        ARRAY / 255,
        ARRAY.astype(np.float32),
        ARRAY.repeat(3, -1),
        ARRAY.transpose(0, 1, 4, 2, 3),
    ],
    ids=["uint8", "no channel axis", "0 to 1", "0 to 255", "grey as RGB", "channels first"],
)
def test_npy_files(tmp_path, array):
    np.save(tmp_path / "data.npy", array)
    assert np.array_equal(list_class_images(load_dataset(tmp_path / "data.npy")), ARRAY)


def test_a_directory_of_npy_splits(tmp_path):
    for name, part in zip(("train", "val", "test"), np.split(ARRAY, [3, 6]), strict=True):
        np.save(tmp_path / f"{name}.npy", part)
    test = load_dataset(tmp_path).split("test")
    assert np.array_equal(test.images[test.rows], np.concatenate(ARRAY[6:]))


@pytest.mark.parametrize("array", [np.array([[1], [1, 2]], object), ARRAY[0, 0], ARRAY[0]])
def test_other_npy_files_are_refused_without_unpickling(tmp_path, array):
    np.save(tmp_path / "data.npy", array)
    with pytest.raises(InputError, match=r"data\.npy.*\[class, sample"):
        load_dataset(tmp_path / "data.npy")


def test_split_directories_nested_classes_and_unequal_sizes(tmp_path):
    write_classes(tmp_path / "Train" / "birds", [ARRAY[i, : 2 + i % 3] for i in range(6)])
    write_classes(tmp_path / "test", ARRAY[6:], "other")
    dataset = load_dataset(tmp_path)
    assert dataset.split("test").names == ("other0", "other1")
    assert count_classes(dataset) == (4, 2, 2)
    assert set(dataset.all_classes.sizes) == {2, 3, 4}
    assert_disjoint(dataset)


def test_an_image_in_two_splits_is_reported_and_not_held_out(tmp_path):
    write_classes(tmp_path / "train", ARRAY[:6])
    write_classes(tmp_path / "test", [ARRAY[6], [*ARRAY[7], *ARRAY[:6, 0]]], "other")
    dataset = load_dataset(tmp_path)
    assert dataset.split("test").sizes.tolist() == [4, 4]
    (note,) = dataset.notes
    assert "Left out 6 images of the test split" in note
    assert "class other1" in note


@pytest.mark.parametrize(
    ("first", "second"),
    [("test", "train"), ("test_set", "training_set"), ("seg_test/seg_test", "seg_train/seg_train")],
)
def test_a_class_in_two_split_directories_is_one_class(tmp_path, first, second):
    write_classes(tmp_path / first, ARRAY[:, :1], "Class")
    write_classes(tmp_path / second, ARRAY[:, 1:])
    assert load_dataset(tmp_path).all_classes.sizes.tolist() == [ARRAY.shape[1]] * len(ARRAY)


def test_classes_of_one_name_in_different_directories_stay_in_one_split():
    parts = splits.split_automatically(
        [f"{day}/animal{x}" for day in ("monday", "tuesday") for x in range(12)]
    )
    animals = [{name.split("/")[1] for name in part} for part in parts.values()]
    assert sum(map(len, animals)) == 12
    assert min(map(len, animals)) >= 2


def test_automatic_splits_partition_any_number_of_classes():
    for count in range(3, 60):
        names = ["train", *map(str, range(count - 1))]  # A class may be called "train".
        parts = splits.split_automatically(names)
        assert sorted(itertools.chain(*parts.values())) == sorted(names)
        assert min(map(len, parts.values())) >= (5 if count >= 15 else 2 if count >= 6 else 1)
    with pytest.raises(InputError, match="Found 2 classes"):
        splits.split_automatically(["a", "b"])


def test_images_are_decoded_once_and_again_after_a_change(tmp_path, monkeypatch):
    first = load_dataset(write_classes(tmp_path, ARRAY))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "preprocess_images", None)
        assert load_dataset(tmp_path, size=20, channels=1).digest == first.digest
    save_png(tmp_path / "class0" / "0.png", ARRAY[1, 0])
    assert load_dataset(tmp_path).digest != first.digest


def test_a_failed_decode_is_not_kept_and_names_the_archive_member(tmp_path):
    directory = write_classes(tmp_path / "pets", ARRAY)
    (directory / "class7" / "3.png").write_bytes(encode_png(ARRAY[0, 0])[:100])
    archive = shutil.make_archive(tmp_path / "pets", "zip", directory)
    for _ in range(2):
        with pytest.raises(InputError, match=r"pets\.zip/class7/3\.png"):
            load_dataset(archive)


def test_an_archive_cannot_write_outside_the_cache(tmp_path):
    outside = tmp_path / "outside.png"
    escaping_path = "../" * 20 + str(outside).lstrip("/")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(escaping_path), io.BytesIO())
    with pytest.raises(InputError, match="not safe to unpack"):
        load_dataset(tmp_path / "a.tar")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(escaping_path, encode_png(ARRAY[0, 0]))
    with pytest.raises(InputError, match="Found 1 classes"):
        load_dataset(tmp_path / "a.zip")
    assert not outside.exists()


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_oversized_and_truncated_archives_are_refused(tmp_path, monkeypatch, form):
    path = shutil.make_archive(tmp_path / "a", form, write_classes(tmp_path / "pets", ARRAY))
    with monkeypatch.context() as patch:
        patch.setattr(archives, "MAX_ARCHIVE_BYTES", 1000)
        with pytest.raises(InputError, match="unpacks to more than"):
            load_dataset(path)
    os.truncate(path, os.stat(path).st_size // 2)  # noqa: PTH116
    with pytest.raises(InputError, match="Cannot unpack"):
        load_dataset(path)


def test_missing_data_says_what_to_do(tmp_path):
    with pytest.raises(InputError, match=r"Unknown dataset 'fc10'\. Did you mean fc100"):
        load_dataset("fc10")
    with pytest.raises(InputError, match=r"vggface cannot be downloaded.*--data_dir"):
        load_dataset("vggface", tmp_path)
    with pytest.raises(InputError, match="is not a directory"):
        load_dataset("fc100", tmp_path / "typo")


def list_published_classes(benchmark):
    return [
        name
        for part in ("train", "validation", "test")
        for name in read_class_list(f"{benchmark}_{part}")
    ]


@pytest.mark.parametrize(
    ("benchmark", "paths", "expected"),
    [
        (
            "mini_imagenet",
            [f"images/{n}00000005.jpg" for n in list_published_classes("mini_imagenet")],
            (64, 16, 20),
        ),
        (
            "tiered_imagenet",
            [f"train/{n}/1.png" for n in list_published_classes("tiered_imagenet")],
            (351, 97, 160),
        ),
        ("vggface", [f"faces/Person_{n}/1.jpg" for n in range(2400)], (1802, 497, 96)),
        ("figr8", [f"Data/icon {n}/1.png" for n in range(30)], (24, 3, 3)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_benchmarks_that_the_user_supplies(tmp_path, benchmark, paths, expected):
    (tmp_path / benchmark).mkdir()
    with zipfile.ZipFile(tmp_path / benchmark / "images.zip", "w") as archive:
        for path in paths:
            archive.writestr(path, encode_png(ARRAY[0, 0]))
    dataset = load_dataset(benchmark, tmp_path)
    assert count_classes(dataset) == expected
    assert dataset.all_classes.images.shape[1:] == BENCHMARKS[benchmark].image.shape
    assert_disjoint(dataset)


def write_cifar(directory):
    """One image a class in each file: its red plane holds the label, its top green row 200."""
    images = np.zeros((100, 3, 32, 32), np.uint8)
    images[:, 0], images[:, 1, 0] = np.arange(100)[:, None, None], 200
    records = np.column_stack([np.zeros(100), np.arange(100), images.reshape(100, -1)])
    inner = directory / "cifar-100-binary"
    inner.mkdir(parents=True)
    for name in ("train.bin", "test.bin"):
        records.astype(np.uint8).tofile(inner / name)
    (inner / "fine_label_names.txt").write_text("\n".join(read_class_list("cifar100_fine_labels")))
    (inner / "coarse_label_names.txt").write_text("\n".join(map(str, range(20))))
    shutil.make_archive(inner, "gztar", directory, inner.name)


@pytest.fixture
def serve_downloads(tmp_path, monkeypatch):
    """Makes TensorFlow Datasets' real builders read local files in place of their downloads."""
    import tensorflow_datasets as tfds

    builder = partial(tfds.builder, data_dir=tmp_path / "tfds")
    monkeypatch.setattr(tfds, "builder", builder)
    return partial(monkeypatch.setattr, tfds.download.DownloadManager, "download_and_extract")


def assert_same_classes(first, second):
    assert first.all_classes.names == second.all_classes.names
    for first_images, second_images in zip(
        list_class_images(first), list_class_images(second), strict=True
    ):
        assert sorted(map(bytes, first_images)) == sorted(map(bytes, second_images))


def test_cifar_from_a_local_archive_and_through_tfds_agree(tmp_path, serve_downloads):
    write_cifar(tmp_path / "cifar100")
    local = load_dataset("fc100", tmp_path)
    baby = local.split("test").select(["baby"])
    assert baby.images[baby.rows][:, :2, 5].tolist() == [[[2, 200, 0], [2, 0, 0]]] * 2
    serve_downloads(lambda *_: tmp_path / "cifar100")
    assert_same_classes(load_dataset("fc100"), local)
    by_name = load_dataset("tfds:cifar100")
    assert_same_classes(by_name, local)
    assert (by_name.name, by_name.origin) == ("tfds:cifar100", local.origin)
    for name, message in (("cifar1000", "no dataset named"), ("iris", "Expected an image")):
        with pytest.raises(InputError, match=message):
            load_dataset(f"tfds:{name}")


@pytest.mark.slow
def test_omniglot_from_local_directories_and_through_tfds_agree(tmp_path, serve_downloads):
    image = np.zeros((105, 105), np.uint8)
    for label in range(1623):
        part = "background" if label < 964 else "evaluation"
        alphabet, number = (label // 33, label % 33 + 1)
        image[:52], image[52:] = divmod(label, 256)
        path = f"images_{part}/Script{alphabet:02d}/character{number:02d}/{label + 1:04d}_01.png"
        save_png(tmp_path / part / path, image)
    (tmp_path / "omniglot").mkdir()
    for part in ("background", "evaluation"):
        (tmp_path / "omniglot" / f"images_{part}").symlink_to(tmp_path / part / f"images_{part}")
    directories = dict.fromkeys(("train", "small1", "small2"), str(tmp_path / "background"))
    serve_downloads(lambda *_: directories | {"eval": str(tmp_path / "evaluation")})
    assert_same_classes(load_dataset("omniglot"), load_dataset("omniglot", tmp_path))


def test_a_failed_download_says_where_to_put_the_files(serve_downloads, monkeypatch):
    monkeypatch.setattr(downloads.time, "sleep", lambda _: None)
    attempts = []

    def raise_connection_error(*_):
        attempts.append(1)
        raise ConnectionError

    serve_downloads(raise_connection_error)
    with pytest.raises(InputError, match=r"could not fetch emnist/balanced.*DIR/emnist/"):
        load_dataset("emnist")
    assert len(attempts) == 3


def test_cifars_python_archive_is_refused_by_name(tmp_path):
    (tmp_path / "cifar100").mkdir()
    (tmp_path / "cifar100" / "cifar-100-python.tar.gz").touch()
    with pytest.raises(InputError, match=r"python\.tar\.gz is pickled.*cifar-100-binary\.tar\.gz"):
        load_dataset("fc100", tmp_path)


def test_flowers_has_one_split_in_its_official_files_and_in_directories_of_any_numbering(tmp_path):
    labels = np.random.default_rng(0).permutation(102) + 1
    for number, label in enumerate(labels, 1):
        image = np.full((8, 8, 3), 2 * label, np.uint8)
        save_png(tmp_path / "jpg" / f"image_{number:05d}.jpg", image)
        for layout, name in (("plain", str(label)), ("padded", f"{label:03d}")):
            save_png(tmp_path / layout / "flowers102" / name / "a.png", image)
    official = tmp_path / "official" / "flowers102"
    shutil.make_archive(official / "102flowers", "gztar", tmp_path, "jpg")
    (official / "102flowers.tar.gz").rename(official / "102flowers.tgz")
    with pytest.raises(InputError, match=r"Put the official imagelabels\.mat"):
        load_dataset("flowers102", official.parent)
    savemat(official / "imagelabels.mat", {"labels": labels[None]})
    for layout in ("official", "plain", "padded"):
        test = load_dataset("flowers102", tmp_path / layout).split("test")
        assert test.images[test.rows, 0, 0, 0].tolist() == list(range(172, 206, 2))


def test_emnist_is_turned_upright_and_limited_for_generation(tmp_path):
    stored = np.zeros((47 * 101, 28, 28), np.uint8)
    stored[:, :, 0] = 255
    (tmp_path / "emnist").mkdir()
    for kind, header, data in (
        ("images-idx3", 16, stored),
        ("labels-idx1", 8, np.arange(len(stored)) % 47),
    ):
        path = tmp_path / "emnist" / f"emnist-balanced-train-{kind}-ubyte.gz"
        path.write_bytes(gzip.compress(bytes(header) + data.astype(np.uint8).tobytes()))
    dataset = load_dataset("emnist", tmp_path, for_generation=True, fit="pad")
    assert (dataset.all_classes.images[0, 0] == 255).all()
    (tmp_path / "emnist").rename(tmp_path / "gzip")
    shutil.make_archive(tmp_path / "emnist" / "gzip", "zip", tmp_path, "gzip")
    inverted = load_dataset("emnist", tmp_path)
    assert np.array_equal(inverted.all_classes.images, 255 - dataset.all_classes.images)
    assert set(dataset.all_classes.sizes) == {100}
    assert dataset.split("test").names == tuple(map(str, range(37, 47)))


def test_every_glyph_is_drawn_and_different(glyphs):
    from fontTools.ttLib import TTFont
    from matplotlib import get_data_path

    from tfsgen.data.glyphs import _FONTS, CHARACTERS

    for name in _FONTS:
        known = TTFont(f"{get_data_path()}/fonts/ttf/{name}.ttf").getBestCmap()
        assert [character for character in CHARACTERS if ord(character) not in known] == []
    assert len(np.unique(glyphs.all_classes.images, axis=0)) == len(set(CHARACTERS)) * 40
    assert_disjoint(glyphs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected", "per_class"),
    [
        ("omniglot", (1200, 212, 211), 20),
        ("omniglot_lake", (814, 150, 659), 20),
        ("emnist", (28, 9, 10), 100),
        ("flowers102", (75, 10, 17), 40),
        ("fc100", (60, 20, 20), 600),
        ("cifar_fs", (64, 16, 20), 600),
    ],
)
def test_real_benchmarks(real_data, name, expected, per_class):
    dataset = load_dataset(name, real_data, for_generation=True)
    assert count_classes(dataset) == expected
    assert set(dataset.all_classes.sizes) == {per_class}
    assert_disjoint(dataset)
