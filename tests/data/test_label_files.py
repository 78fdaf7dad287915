"""The labels of a flat validation folder, as programs and spreadsheets save them."""

import sys

import numpy as np
import pytest
import scipy.io

from lit_shift._errors import InputError
from lit_shift.data import ImageFolderDataModule

CLASSES = ["ash", "café", "red oak"]
TABLE = "filename,label\nv1.JPEG,red oak\nv2.JPEG,ash\nv3.JPEG,café\n"
KAGGLE = (
    "ImageId,PredictionString\nv1,red oak 1 2 3 4 \nv2,ash 1 2 3 4 ash 5 6 7 8\nv3,café 1 2 3 4"
)


@pytest.fixture
def read(tmp_path):
    def read(text, classes=CLASSES, files=("v1.JPEG", "v2.JPEG", "v3.JPEG"), encoding="utf-8"):
        for name in [*(f"train/{c}/a.png" for c in classes), *(f"val/{f}" for f in files)]:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        (source := tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return ImageFolderDataModule(tmp_path, val_labels=source).split("val").labels.tolist()

    return read


SAVED = {
    "windows": lambda t: "\ufeff" + t.replace("\n", "\r\n"),
    "old mac": lambda t: t.replace("\n", "\r"),
    "semicolons": lambda t: "sep=;\n" + t.replace(",", ";"),
    "tabs": lambda t: t.replace(",", "\t"),
    "quotes": lambda t: '"' + t.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "capitals": str.upper,
    "decomposed": lambda t: t.replace("é", "e\u0301"),
    "empty rows and cells": lambda t: t.replace("\n", ",\n\n , ,\n"),
    "title": lambda t: "Trees, 2024\n# Exported today\n,\n" + t,
    "reversed": lambda t: "\n".join(",".join(s.split(",")[::-1]) for s in t.split("\n")),
    "numbered rows": lambda t: "\n".join(f"{n or ''},{s}" for n, s in enumerate(t.split("\n"))),
    "no header": lambda t: t.partition("\n")[2],
    "folders": lambda t: t.replace("\nv", "\nC:\\data\\val\\v"),
    "all splits": lambda t: t.replace("\nv", "\ntrain/v1.JPEG,ash\nval/v"),
    "a note": lambda t: t.replace("\nv3", ",blurred; far away | in the rain, at dusk\nv3"),
    "decimal commas": lambda t: t.replace(",", ";").strip().replace("\n", ";0,5\n") + ";0,5",
    "a total": lambda t: t + "\n\n3 photos",
    "other files": lambda t: t.replace("\nv1", "\nabsent,elm\nv1"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_is_saved(read, way):
    assert read(SAVED[way](TABLE)) == read(SAVED[way](KAGGLE)) == [2, 0, 1]


@pytest.mark.parametrize(
    "text",
    [
        "red oak\nash\ncafé",
        'Trees,\n\nlabel,\n"Red Oak",\nash,\ncafé,\n,\n',
        "v3.JPEG café\nv2.JPEG  ash\nv1.JPEG red oak",
        "val/v1.JPEG\t2\nval/v2.JPEG 0\nval/v3.jpg\t1",
        "v1.JPEG\tred oak\t0\t1\nv2.JPEG\tash\t1\t1\nv3.JPEG\tcafé\t2\t1",
        "id;guess;Class ID\nv1;ash;2.0\nv2;ash;0.0\nv3;ash;1.0",
        "1\n2\n3",
    ],
)
def test_other_forms(read, tmp_path, text):
    synsets = [(1, "red oak"), (2, "ash"), (3, "café")]
    fields = [("ILSVRC2012_ID", object), ("WNID", object)]
    scipy.io.savemat(tmp_path / "meta.mat", {"synsets": np.array(synsets, fields)})
    assert read(text) == [2, 0, 1]


def test_only_the_devkit_needs_scipy(read, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    (tmp_path / "meta.mat").touch()
    assert read(TABLE) == [2, 0, 1]
    with pytest.raises(InputError, match="pip install scipy"):
        read("1\n2\n3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "0 labels for 3 images"),
        (TABLE.replace("\n", ",a;b\n"), "with ';' between its cells, has no row"),
        ("ash", "1 labels for 3 images"),
        ("v1,1\nv2,2\nv3,1", "1 is café counting from 0, and ash counting from 1"),
        ("ash\nash\ndog", "line 3, gives v3.JPEG the class dog"),
        ("v1.JPEG 0\nv2.JPEG 0", r"no label for .*v3\.JPEG"),
        ("v1,0\nv2,2\nv3,3", "gives v3.JPEG the class 3.* from 0 to 2 or from 1 to 3"),
        (TABLE.replace("ash", ""), r"no label for .*v2\.JPEG"),
        (TABLE.replace("v2", "2"), "'2.JPEG' on line 3 is no image's name"),
        (TABLE + "v2,café", r"both ash \(line 3, column 2\) and café \(line 5"),
        ("v1,ash,ash\nv2,ash,café\nv3,ash,ash", "both ash .*column 2.* and café .*column 3"),
        ("file,is_ash\nv1,0\nv2,1\nv3,0", "under is_ash could be classes or something else"),
    ],
)
def test_wrong_label_files_are_named(read, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
    with pytest.raises(InputError, match="give its label file as val_labels"):
        ImageFolderDataModule(tmp_path).split("val")


def test_a_damaged_devkit_is_named(read, tmp_path):
    (tmp_path / "meta.mat").write_bytes(b"half a file")
    with pytest.raises(InputError, match=r"meta\.mat is not the ImageNet devkit's"):
        read("1\n2\n3")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_named(read, encoding):
    with pytest.raises(InputError, match="not UTF-8 text; save it as CSV UTF-8"):
        read(TABLE, encoding=encoding)


def test_files_with_one_stem_are_told_apart(read):
    files = ["a.jpg", "a.png", "x/b.png", "y/b.png"]
    assert read("a.png,1\na.jpg,0\ny/b,0\nx/b.png,2", files=files) == [0, 1, 2, 0]
    with pytest.raises(InputError, match=r"line 1: a could be .*a\.jpg or .*a\.png"):
        read("a,1\ny/b,0\nx/b,2", files=files)


def test_row_numbers_are_not_taken_for_files(read):
    assert read(",id,label\n0,1,ash\n1,0,café", files=["0.png", "1.png"]) == [1, 0]


def test_files_that_a_spreadsheet_has_made_numbers(read):
    assert read("id,label\n10,0\n2,2\n0,1", files=["000.png", "002.png", "010.png"]) == [1, 2, 0]


def test_classes_that_a_spreadsheet_has_made_numbers(read):
    assert read("v1,3\nv2,1\nv3,2", classes=["01", "02", "03"]) == [2, 0, 1]
    with pytest.raises(InputError, match="1 is 01 as a name, and 02 counting from 0"):
        read("v1,1\nv2,1\nv3,2", classes=["01", "02", "03"])


@pytest.mark.filterwarnings("ignore:left out")
def test_numbers_that_may_count_an_empty_folder(read, tmp_path):
    (tmp_path / "train/box").mkdir(parents=True)
    assert read("v1,3\nv2,0\nv3,2") == [2, 0, 1]
    with pytest.raises(
        InputError, match="2 is red oak counting from 0, and café counting from 0 with"
    ):
        read("v1,2\nv2,0\nv3,0")


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("v1,3\nv2,1\nv3,2", [2, 0, 1]),
        ("v1,3\nv2,3\nv3,2", [2, 2, 1]),
        ("label\n3\n1\n2", [2, 0, 1]),
        ("2.0\n0.0\n1.0", [2, 0, 1]),
    ],
)
def test_numbers_count_from_the_one_start_that_fits(read, text, labels):
    assert read(text) == labels


def test_numbers_that_may_count_in_another_order(read):
    with pytest.raises(InputError, match="1 is t10 counting from 0, and t2 counting"):
        read("v1,0\nv2,1\nv3,2", classes=["t1", "t10", "t2"])


@pytest.mark.parametrize(
    "files", ["1.png 10.png 2.png", "B.png a.png c.png", "a.png z.png b/c.png"]
)
def test_a_list_needs_files_whose_order_is_beyond_doubt(read, files):
    with pytest.raises(
        InputError, match=r"in sorted order, with .* lines such as `\w+\.png,<class>`"
    ):
        read("ash\ncafé\nash", files=files.split())


def test_imagenets_numbers_need_the_devkit(read):
    synsets = ["n01440764", "n01443537", "n01484850"]
    assert read("2\n0\n1", classes=synsets) == [2, 0, 1]
    with pytest.raises(InputError, match=r"needs .*meta\.mat beside it"):
        read("1\n2\n3", classes=synsets)
