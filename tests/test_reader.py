"""Datasets as other tools write them give the right records, in every verb."""

import gc
import json
import shlex
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from tiny import make_patterns

import tfsgen
from tfsgen import InputError
from tfsgen.cli.main import run
from tfsgen.data.catalog import load_dataset, resolve_dataset
from tfsgen.data.reader import list_image_files, read_classes, read_dataset, read_support_and_test
from tfsgen.preprocessing.grids import encode_png

EXAMPLES = Path(__file__).parents[1] / "examples"
PNG = encode_png(make_patterns()[0, 0])
NFD_CAFE = unicodedata.normalize("NFD", "café")


def write_tree(root, entries):
    """`entries` maps a path to its content, or lists paths. One that ends in / is a directory."""
    entries = dict.fromkeys(entries.split(), PNG) if isinstance(entries, str) else entries
    for name, content in entries.items():
        (root / f"{name}x").parent.mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def read_pairs(path):
    return sorted(f"{x.split or ''}:{x.label or ''}" for x in read_dataset(path).records)


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ("a/1.png b/c/1.png __MACOSX/a/1.png a/._1.png", ":a :b/c"),
        ("train/a/1.png test/1.png", "test: train:a"),
        ("train/a/1.png test1/test1/1.png", "test: train:a"),
        ("train/a/1.png test/unknown/1.png", "test: train:a"),
        ("train/a/1.png Test_public/1.png", "test: train:a"),
        ("train/a/1.png eval/a/1.png", "train:a validation:a"),
        ("support/a/1.png query/a/1.png", "test:a train:a"),
        ("data/train/a/1.png data/train/b/1.png", "train:a train:b"),
        ("train/train/1.png train/a/1.png test/train/1.png", "test:train train:a train:train"),
        (
            "train/bullet_train/1.png train/test/1.png test/bullet_train/1.png",
            "test:bullet_train train:bullet_train train:test",
        ),
        (
            "seg_train/seg_train/a/1.png seg_test/seg_test/a/1.png seg_pred/seg_pred/1.png",
            "test:a train:a unlabelled:",
        ),
        (
            "train/a/1.png test/a/1.png extra/a/1.png one/1.png",
            "extra:a test:a train:a unlabelled:",
        ),
        ("a/train/1.png a/test/1.png b/train/1.png b/test/1.png", "test:a test:b train:a train:b"),
        ("train/1.png bus/1.png", ":bus :train"),
        ("bullet_train/1.png blood_test/1.png", ":blood_test :bullet_train"),
        ("vehicles/train/1.png animals/cat/1.png", ":animals/cat :vehicles/train"),
        ("toy_train/red/1.png toy_car/red/1.png", ":toy_car/red :toy_train/red"),
        ("toy_train/a/1.png blood_test/b/1.png", ":blood_test/b :toy_train/a"),
        ("train/steam/1.png car/van/1.png", ":car/van :train/steam"),
        (f"café/1.png {NFD_CAFE}/2.png", ":café :café"),
    ],
)
def test_directories_give_labels_and_splits(tmp_path, tree, expected):
    directory = write_tree(tmp_path / "dataset", tree)
    assert read_pairs(directory) == expected.split()
    for base_dir in (".", "dataset"):
        root_dir = directory if base_dir == "." else tmp_path
        archive = shutil.make_archive(tmp_path / "packed", "zip", root_dir, base_dir)
        assert read_pairs(archive) == expected.split()


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ("a/1.png b/1.png loose.png", r"loose\.png is not in a class directory"),
        ("a/1.png a/thumbs/1.png b/1.png", "holds both images and thumbs/"),
        ("train/1.png test/1.png", r"1\.png is not in a class directory"),
        ("train/a/1.png other/a/1.png", "rename other to test"),
        ("train/a/1.png other/1.png", "rename other to test"),
        ({"a/1.png": PNG, "notes/a.txt": "text"}, r"notes holds no images, only .* such as a\.txt"),
        ({"1.png": PNG, "labels.xlsx": "PK"}, r"the \.xlsx format is not supported"),
        (
            {"1.png": PNG, "a.csv": "file,width\n1.png,20"},
            r"no label column among \['file', 'width",
        ),
        ({"1.png": PNG, "metadata.csv": "file_name,text\n1.png,a cat"}, "no label column"),
        ({"1.png": PNG, "_classes.csv": "file,a,b\n1.png,1,1"}, r"the labels \['a', 'b'\]"),
        ({"1.png": PNG, "a.csv": "1.png,a", "b.csv": "1.png,b"}, "both a and b"),
        ({"1.png": PNG, "a.csv": "file,color,label\n1.png,red,"}, "column 'label' is empty"),
        ({"classes.zip": "PK"}, r"For the archive in it, pass .*classes\.zip"),
        ({"1.png": PNG, "metadata.jsonl": "[1]"}, "Line 1 .* is not a JSON object"),
        ({"x/1.png": PNG, "x/1.jpg": PNG, "a.csv": "id,label\n1,a"}, r"may be .*1\.jpg or"),
    ],
)
def test_an_ambiguous_dataset_gets_a_message(tmp_path, tree, message):
    with pytest.raises(InputError, match=message):
        read_classes(write_tree(tmp_path, tree))


def test_an_unreadable_class_is_reported_and_sidecar_files_are_not(tmp_path):
    tree = {"cat/a.png": PNG, "dog/a.png": PNG, "dog/a.cr2": "raw", "dog/labels/a.txt": "text"}
    model = tfsgen.load("dam-fc100")
    assert model.adapt(write_tree(tmp_path, tree)).classes == ("cat", "dog")
    with pytest.raises(InputError, match=r"Cannot read the image .*a\.jxl"):
        model.adapt(write_tree(tmp_path, {"modern/a.jxl": "something else"}))


def test_an_empty_class_is_named_and_the_rest_is_used(tmp_path, capsys):
    write_tree(tmp_path / "x", "train/a/1.png train/b/1.png test/a/1.png test/b/ test/c/.gitkeep")
    for path in (tmp_path / "x", shutil.make_archive(tmp_path / "x", "zip", tmp_path / "x")):
        support, test = read_support_and_test([path], [])
        assert (list(support), list(test)) == (["a", "b"], ["a"])
        assert f"{path}/test/b: it is empty" in capsys.readouterr().err


def test_symbolic_links_that_loop_are_skipped(tmp_path):
    write_tree(tmp_path, "a/1.png b/1.png")
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "a/self").symlink_to("self")
    assert read_pairs(tmp_path) == [":a", ":b"]
    assert len(list_image_files(tmp_path)) == 2


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("file,label,split\n1.png,a,train\n2.png,b,Train", "train:a train:b"),
        ("file,label,split\n1.png,a,0\n2.png,a,1", "0:a 1:a"),
        ("file,label,split\n1.png,a,train\n2.png,,test", "test: train:a"),
        (",id,class_id,class_name\n0,1,7,a\n1,2,8,b", ":a :b"),
        ("image_id;target\n1;0\n2;1", ":0 :1"),
        ("file,width,label\n1.png,20,3\n2.png,20,4", ":3 :4"),
        ("file,animal\nimages/1.png,a\nimages\\2.png,b", ":a :b"),
        ("filename, a, b\n1.png, 0, 1\n2.png, 1, 0", ":a :b"),
        ("1.png,0\n2.png,1", ":0 :1"),
        (f"file,label\n1.png,café\n2.png,{NFD_CAFE}", ":café :café"),
    ],
)
def test_a_table_gives_labels_and_splits(tmp_path, table, expected):
    write_tree(tmp_path, {"images/1.png": PNG, "images/2.png": PNG, "labels.csv": table})
    assert read_pairs(tmp_path / "labels.csv") == read_pairs(tmp_path) == expected.split()


def test_kaggles_tables_label_only_the_train_split(tmp_path):
    tables = {"train.csv": "id,label\n1,a\n2,b", "test.csv": "id\n1"}
    write_tree(tmp_path, tables | {"sample_submission.csv": "id,label\n1,a"})
    write_tree(tmp_path, "train_images/1.png train_images/2.png test_images/1.png")
    assert read_pairs(tmp_path) == ["test:", "train:a", "train:b"]
    assert list_image_files(tmp_path / "test.csv") == [tmp_path / "test_images/1.png"]


@pytest.mark.parametrize(
    ("labels", "encoding", "is_readable"),
    [
        ("стрелка рыба звезда", "cp1251", True),
        ("кот пёс", "cp1251", True),
        ("strzałka ryba gwiazda", "cp1250", True),
        ("箭头 鱼 星星", "gbk", True),
        ("flèche poisson étoile", "cp1252", True),
        ("pêche mûre", "cp1252", True),
        ("niño árbol", "cp1252", True),
        ("猫 狗", "utf-8", True),
        ("猫 狗", "utf-16", True),
        ("šipka ryba hvězda", "cp1250", False),
        ("猫 狗 鸟", "gbk", False),
        ("合格 不合格", "gbk", False),
    ],
)
def test_a_code_page_gives_the_right_labels_or_a_message(tmp_path, labels, encoding, is_readable):
    rows = {f"img_{i}_{j}.png": x for j, x in enumerate(labels.split()) for i in range(3)}
    text = "file,label\r\n" + "".join(f"{file},{label}\r\n" for file, label in rows.items())
    write_tree(tmp_path, dict.fromkeys(rows, PNG) | {"labels.csv": text.encode(encoding)})
    if is_readable:
        assert set(read_classes(tmp_path / "labels.csv")) == set(labels.split())
    else:
        with pytest.raises(InputError, match="text encoding"):
            read_classes(tmp_path / "labels.csv")


def test_only_a_label_column_overrides_class_directories(tmp_path):
    write_tree(tmp_path, "a/1.png b/2.png")
    for heading, expected in (("photographer", [":a", ":b"]), ("label", [":x", ":y"])):
        write_tree(tmp_path, {"metadata.csv": f"file_name,{heading}\na/1.png,x\nb/2.png,y"})
        assert read_pairs(tmp_path) == expected


def test_a_labelled_id_that_is_in_two_splits_is_the_train_image(tmp_path):
    write_tree(tmp_path, {"train/1.png": PNG, "test/1.png": PNG, "labels.csv": "id,label\n1,a"})
    assert read_classes(tmp_path / "labels.csv") == {"a": [tmp_path / "train/1.png"]}


def test_json_lines_may_escape_their_text(tmp_path):
    line = json.dumps({"file_name": "1.png", "label": "猫"})
    assert read_pairs(write_tree(tmp_path, {"1.png": PNG, "metadata.jsonl": line})) == [":猫"]


def test_parquet_shards_are_splits(tmp_path):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["a", "b"]}}}})}
    for split, labels in (("train", [0, 1]), ("validation", [1]), ("test", [-1])):
        table = pa.table({"image": [{"bytes": PNG, "path": None}] * len(labels), "label": labels})
        path = write_tree(tmp_path, "data/") / f"data/{split}-00000-of-00001.parquet"
        parquet.write_table(table.replace_schema_metadata(metadata), path)
    assert read_pairs(tmp_path) == ["train:a", "train:b", "validation:b"]
    assert len(list_image_files(tmp_path)) == 4


@pytest.mark.parametrize("suffix", [".tbz", ".tbz2"])
def test_a_tar_with_a_short_suffix_is_an_archive(tmp_path, suffix):
    archive = shutil.make_archive(tmp_path / "a", "bztar", write_tree(tmp_path / "x", "a/1.png"))
    assert read_pairs(Path(archive).rename(tmp_path / f"a{suffix}")) == [":a"]


def test_an_archive_stays_extracted_only_while_its_files_are_in_use(tmp_path):
    archive = shutil.make_archive(tmp_path / "a", "gztar", write_tree(tmp_path / "x", "a/1.png"))
    (file,) = list_image_files(archive)
    path = Path(file)
    assert (str(file), path.read_bytes()) == (f"{archive}/a/1.png", PNG)
    del file
    gc.collect()
    assert not path.exists()


def write_layout(root, layout, classes):
    """Writes each class's last image to the held-out split, and returns the path to pass."""
    rows = [
        (label, "test" if index == len(images) - 1 else "train", f"img_{label}{index}", content)
        for label, images in classes.items()
        for index, content in enumerate(images)
    ]
    tree, headers = {}, {}
    for label, split, name, content in rows:
        one_hot = ",".join(str(int(label == other)) for other in classes)
        image, table, header, row = {
            "zip": (f"{split}/{label}/{name}.png", "", "", ""),
            "unlabelled_test": (
                f"{split}/{label if split == 'train' else '.'}/{name}.png",
                "",
                "",
                "",
            ),
            "metadata_csv": (
                f"{split}/{name}.png",
                f"{split}/metadata.csv",
                "file_name,label",
                f"{name}.png,{label}",
            ),
            "metadata_jsonl": (
                f"{split}/{name}.png",
                f"{split}/metadata.jsonl",
                "",
                json.dumps({"file_name": f"{name}.png", "label": label}),
            ),
            "one_hot": (
                f"{split}/{name}.png",
                f"{split}/_classes.csv",
                ",".join(["filename", *classes]),
                f"{name}.png,{one_hot}",
            ),
            "ids": (f"{split}/{name}.png", f"{split}.csv", "id,label", f"{name},{label}"),
        }[layout]
        tree[image] = content
        if table:
            headers[table] = f"{headers.get(table, header)}\n{row}"
    write_tree(root, tree | headers)
    return shutil.make_archive(root, "zip", root) if layout == "zip" else root


LAYOUTS = ["zip", "unlabelled_test", "metadata_csv", "metadata_jsonl", "one_hot", "ids"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_verb_reads_every_layout(tmp_path, capsys, layout):
    def run_json(line):
        assert run(shlex.split(f"{line} --json")) == 0
        return json.loads(capsys.readouterr().out)

    shapes = {"arrow": "arrow", "star": "star", "train": "fish"}
    classes = {
        label: [file.read_bytes() for file in sorted((EXAMPLES / "labelled" / shape).iterdir())]
        for label, shape in shapes.items()
    }
    path = write_layout(tmp_path / "dataset", layout, classes)
    queries = shutil.make_archive(tmp_path / "queries", "zip", EXAMPLES / "unlabelled")
    predictions = run_json(f"classify --model=dam-omniglot --support={path} --query={queries}")
    labels = {prediction["file"]: prediction["label"] for prediction in predictions}
    assert [labels[f"{queries}/{shape}.png"] for shape in shapes.values()] == list(shapes)
    result = run_json(f"evaluate --model=dam-omniglot --support={path}")
    assert (list(result["per_class"]), result["examples"]) == (list(shapes), 6)
    files = run_json(f"generate --images={path} --count=1 --out={tmp_path}/out")
    assert [Path(file).parent.name for file in files] == list(shapes)
    assert len(list((tmp_path / "out").glob("*/real_*"))) == 6
    assert load_dataset(path).all_classes.names == tuple(shapes)


def test_arrays_and_tf_datasets_are_datasets():
    import tensorflow as tf

    images, labels = np.concatenate(make_patterns(6, 3)), np.repeat(range(6), 3)
    pairs = tf.data.Dataset.from_tensor_slices((images, labels))
    one_hot = tf.data.Dataset.from_tensor_slices((images / 255, np.eye(6)[labels])).batch(4)
    for dataset in ((images, labels), (list(images[..., 0]), labels), pairs, one_hot):
        classes = load_dataset(resolve_dataset(dataset)).all_classes
        assert classes.names == tuple("012345")
        assert np.array_equal(classes.images[classes.rows], images)
    assert resolve_dataset(pairs) == resolve_dataset((images, labels))
    for dataset in (pairs.repeat(), images, tf.data.Dataset.from_tensor_slices(images)):
        with pytest.raises(InputError, match="dataset must be"):
            resolve_dataset(dataset)
