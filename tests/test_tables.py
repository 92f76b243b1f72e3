"""CSV and parquet tables as datasets."""

import json

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pyarrow import parquet
from tiny import make_patterns, write_classes

from tfsgen import InputError
from tfsgen.data.catalog import load_dataset
from tfsgen.data.reader import read_classes
from tfsgen.preprocessing.grids import encode_png, save_png

ROWS = [("café/1.png", "café"), ("café/2 b.png", "café"), ("dog/1.png", "dog; big")]


@pytest.fixture
def pets(tmp_path):
    for file, _ in ROWS:
        save_png(tmp_path / file, make_patterns()[0, 0])
    return tmp_path


def format_rows(template):
    return "".join(template.format(*row, windows=row[0].replace("/", "\\")) for row in ROWS)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (format_rows("{},{}\n"), "utf-8"),
        ("label,file\r\n" + format_rows("{1},{windows}\r\n"), "utf-8-sig"),
        (
            "sep=;\nMy pets;;\n\nNo;Photo;Class\n" + format_rows('1;{};"{}"\n') + ";;\nTotal;3;\n",
            "cp1252",
        ),
        ("Image\tNote\tCategory\n" + format_rows(" {} \tx\t {}\n") * 2, "utf-16"),
    ],
)
def test_csv_dialects_and_encodings_are_read(pets, text, encoding):
    (pets / "labels.csv").write_bytes(text.encode(encoding))
    files = [pets / file for file, _ in ROWS]
    assert read_classes(pets / "labels.csv") == {"café": files[:2], "dog; big": files[2:]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dog/1.png,dog\ndog/2.png,dog", r"Line 2 .*2\.png does not exist"),
        ("dog/1.png,dog\ncafé/1.png,", "Line 2 .* has no label"),
        ("dog/1.png,dog\ndog/1.png,cat", "is both dog and cat"),
        ("dog/1.png,dog\ncafé/1,cat", "café/1 is not the name of an image"),
        ("dog/1.png,dog\ncafé/1.png,Dog", "the labels Dog and dog"),
        ("file,kind,colour\ndog/1.png,dog,brown", "no label column among"),
        ("", "names no image files"),
    ],
)
def test_an_ambiguous_csv_raises_an_input_error(pets, text, message):
    (pets / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_classes(pets / "labels.csv")


def write_parquet(path, images, labels):
    rows = [{"bytes": encode_png(image), "path": "../same.png"} for image in images]
    info = {"info": {"features": {"label": {"names": list("abcdefgh"), "_type": "ClassLabel"}}}}
    table = pa.table({"id": range(len(rows)), "image": rows, "label": labels})
    parquet.write_table(table.replace_schema_metadata({"huggingface": json.dumps(info)}), path)
    return path


def test_tables_predict_and_train_as_directories_do(dam, unseen, tmp_path):
    directory, images = (
        write_classes(tmp_path / "x", unseen[:8, :3]),
        np.concatenate(unseen[:8, :3]),
    )
    file = write_parquet(tmp_path / "train-0.parquet", images, np.repeat(range(8), 3))
    listed = "".join(f"x/{x.parent.name}/{x.name},{x.parent.name}\n" for x in directory.glob("*/*"))
    (tmp_path / "labels.csv").write_text(listed)
    expected = dam.adapt(directory).predict(unseen[:, 5])
    for table in (file, tmp_path / "labels.csv"):
        assert_allclose(dam.adapt(table).predict(unseen[:, 5]), expected, atol=1e-4)
        assert load_dataset(table).all_classes.sizes.tolist() == [3] * 8
    assert dam.adapt(file).classes == tuple("abcdefgh")
    with pytest.raises(InputError, match=r"Row 1 .* has no label"):
        dam.adapt(write_parquet(tmp_path / "test.parquet", images[:2], [0, -1]))
    file.write_bytes(b"PAR1")
    with pytest.raises(InputError, match="as parquet"):
        dam.adapt(file)
