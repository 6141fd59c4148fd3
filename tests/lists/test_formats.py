"""Tables through pyarrow, YOLO's data.yaml, and files that are data rather than lists."""

import gzip
import io
import os
import pickle
import struct
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from tests.lists.test_choices import lines, refusal


def written(write, value):
    out = io.BytesIO()
    write(value, out)
    return out.getvalue()


def write_stream(table, out):
    with pa.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table, 2)


WRITERS = [pa.parquet.write_table, pa.feather.write_feather, write_stream]
NAMES = ["b.jpg", "é.jpg", "a.jpg"]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "column",
    [
        pa.array([*NAMES, None]),
        pa.array(NAMES, pa.large_string()),
        pa.array(NAMES).dictionary_encode(),
        pa.array([{"bytes": None, "path": name} for name in NAMES]),
        pa.array([NAMES[:2], None, NAMES[2:]]),
        pa.array([[{"path": name, "bytes": b"x"}] for name in NAMES]),
    ],
    ids=lambda column: str(column.type),
)
def test_a_table_with_a_path_column(tree, write, column):
    files = tree.add([f"images/{name}" for name in NAMES])
    rows = len(column)
    table = pa.table({"y": range(rows), "image": column, "box": [[0.5] * 4] * rows})
    for pack in (bytes, gzip.compress):
        result = tree.read(pack(written(write, table)))
        assert (result.paths, result.missing) == (files, [])


@pytest.mark.parametrize("write", WRITERS)
def test_a_table_is_cached_itself_only_if_it_holds_the_samples(tree, write):
    files = tree.add(["v/007.mp4", "v/008.mp4"])
    ids = written(write, pa.table({"videoid": [7, 8]}))
    assert "--template 'v/{videoid:03d}.mp4'" in refusal(tree, ids, at="ids")
    assert tree.read(ids, templates=["v/{videoid:03d}.mp4"]).paths == files
    lost = pa.table({"path": NAMES, "embedding": np.random.rand(3, 300).tolist()})
    assert "none was found" in refusal(tree, written(write, lost), at="lost")
    shard = pa.table({"image": [{"bytes": os.urandom(900), "path": name} for name in NAMES]})
    assert tree.read(written(write, shard), at="shard").paths == ["shard"]
    assert "cannot be read as" in refusal(tree, ids[:-30])


def test_without_pyarrow_the_remedy_is_named(tree, monkeypatch):
    content = written(pa.parquet.write_table, pa.table({"path": NAMES}))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in refusal(tree, content)


YOLO = [
    "set/images/train/1.jpg",
    "set/labels/train/1.txt",
    "set/images/train/background.png",
    "set/images/val/2.jpg",
    "set/labels/val/2.txt",
]


@pytest.mark.parametrize(
    ("config", "at"),
    [
        ("path: .\ntrain: train.txt\nval: val.txt\n", "set/data.yaml"),
        ("path: .\r\ntrain: images/train\r\nval: images/val\r\ntest:\r\n", "set/data.yaml"),
        ("train: ../images/train\nval: ../images/val\nnc: 1\nnames: ['a']\n", "set/data.yaml"),
        ("path: ../datasets/set # root\ntrain: [train.txt, images/val]\nnames:\n  0: a\n", None),
        ("path: D:\\old\\set\ntrain: images\\train\nval: val.txt\ndownload: |\n  x = 1\n", None),
        ("train: /content/ds/images/train\nval: /content/ds/val.txt\n", None),
        ('{"train": "train.txt", "val": "val.txt"}', "set/data.json"),
        ("classes= 1\ntrain  = set/train.txt\nvalid = set/val.txt\nnames = obj.names\n", None),
    ],
)
def test_yolo_gives_the_images_and_their_labels(tree, config, at):
    tree.add([*YOLO, "set/images/train/Thumbs.db", "set/images/test/3.jpg", "other/4.jpg"])
    tree.write("./images/train/1.jpg\n./images/train/background.png\n", "set/train.txt")
    tree.write("./images/val/2.jpg\n", "set/val.txt")
    result = tree.read(config, at)
    assert (result.paths, result.missing) == (YOLO, [])
    assert result.notes[0].startswith("YOLO dataset")


def test_yolo_says_what_is_wrong(tree):
    tree.add(YOLO)
    assert tree.read("path: set\ntrain: images/train\nval: gone\n").missing == ["set/gone"]
    assert "not valid YAML" in refusal(tree, "train: [images/train\nnames: a\n")


def archive():
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("a.jpg"))
    return out.getvalue()


def saved(array):
    return written(lambda value, out: np.save(out, value), array)


@pytest.mark.parametrize(
    "content",
    [
        archive(),
        gzip.compress(archive()),
        saved(np.arange(9.0)),
        b"\x89HDF\r\n\x1a\n" + bytes(40),
        b"\0\0\0\x18ftypisom" + bytes(range(256)),
        np.random.default_rng(0).integers(0, 50_000, 4000, np.uint16).tobytes(),
    ],
    ids=["tar", "tar.gz", "npy", "HDF5", "mp4", "tokens"],
)
def test_a_data_file_in_the_origin_is_cached_itself(tree, content):
    tree.add(["a.jpg"])
    assert tree.read(content, at="set/x").paths == ["set/x"]
    assert "is binary" in refusal(tree, content)


def test_a_list_that_cannot_be_read_is_not_cached_in_place_of_its_files(tree):
    assert "a pickle" in refusal(tree, pickle.dumps(NAMES), at="train.pkl")
    assert "array of strings" in refusal(tree, saved(np.array(NAMES)), at="train.npy")


def test_compression_is_told_by_the_content(tree):
    files = tree.add(NAMES)
    text = lines(files).encode()
    skippable = struct.pack("<III", 0x184D2A50, 4, 0)  # as pzstd begins
    for at, content in {
        "plain.gz": text,
        "twice.gz": gzip.compress(zstandard.compress(text)),
        "parts": gzip.compress(text[:4]) + gzip.compress(text[4:]),
        "parallel": skippable + zstandard.compress(text),
    }.items():
        assert tree.read(content, at).paths == files, at


def test_a_first_name_that_begins_like_bzip2_is_text(tree):
    files = tree.add(["BZh91xQv0aE.mp4", "b.mp4"])
    assert tree.read(lines(files)).paths == files


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_mark_and_no_latin_start(tree, encoding):
    files = tree.add(["猫猫/0001.jpg", "犬/0002.jpg"])
    assert tree.read(lines(files).encode(encoding)).paths == files


def test_a_nul_ended_list_is_not_taken_for_utf_16(tree):
    files = tree.add(["a", "b", "c.jpg"])
    assert tree.read(".\0./a\0./b\0./c.jpg\0").paths == files
    assert tree.read("a\0b\0").paths == files[:2]
