"""The metadata environment, the snapshots in it, and the label beside it."""

import errno
import json
import os
import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import zstandard

from cachefs.errors import CachefsError
from cachefs.store import snapshot
from cachefs.store.label import FORMAT, Label, read_label, write_label
from cachefs.store.metadata import Metadata, seal
from cachefs.store.record import DamagedError
from tools.soak.disk import Disk, unwritable


@pytest.fixture
def metadata(tmp_path):
    made = Metadata(str(tmp_path), lambda inside: None)
    yield made
    made.close()


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "ssd", 8 << 20) as ssd:
        yield ssd


def commit(metadata, values):
    compressor = zstandard.ZstdCompressor()
    metadata.commit({key: value and seal(key, value, compressor) for key, value in values.items()})


def save(metadata, arrays, saved):
    draft = snapshot.Draft(saved)
    for name, array in arrays.items():
        draft.add(name, snapshot.pages_of(array))
    draft.delete_the_rest()
    metadata.commit(draft.values)
    return draft.values, draft.hashes


def test_values_of_any_length_grow_shrink_and_go(metadata):
    assert metadata.get(b"key") is None
    for length in (1, 300_000, 65_536, 70_000, 10):
        value = random.Random(length).randbytes(length)
        commit(metadata, {b"key": value, b"key2": b"neighbour"})
        metadata.close()
        assert (metadata.get(b"key"), metadata.get(b"key2")) == (value, b"neighbour")
    commit(metadata, {b"key": b""})
    assert metadata.keys() == {b"key2"}


def test_a_value_under_another_key_is_damage(metadata):
    metadata.commit({b"this": seal(b"that", b"value", zstandard.ZstdCompressor())})
    with pytest.raises(DamagedError):
        metadata.get(b"this")


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 8192)])
def test_a_file_that_was_deleted_or_cut_is_not_entered_again(metadata, tmp_path, damage):
    commit(metadata, {b"key": b"value"})
    damage(tmp_path / "metadata.mdb")
    with pytest.raises(DamagedError):
        commit(metadata, {b"key": b"other"})
    metadata.discard()
    commit(metadata, {b"key": b"anew"})
    assert metadata.get(b"key") == b"anew"


def test_a_disk_that_refuses_is_not_taken_for_damage(disk):
    metadata = Metadata(str(disk.path), lambda inside: None)
    commit(metadata, {b"key": b"value"})
    metadata.close()
    with unwritable(disk.path), pytest.raises(PermissionError):
        commit(metadata, {b"key": b"other"})
    assert metadata.get(b"key") == b"value"
    metadata.close()


def test_a_lack_of_memory_is_not_taken_for_damage(metadata):
    commit(metadata, {b"key": b"value"})
    with mock.patch.object(metadata, "_decompressor") as decompressor:
        decompressor.decompress.side_effect = MemoryError
        with pytest.raises(OSError, match=os.strerror(errno.ENOMEM)):
            metadata.get(b"key")
    assert metadata.get(b"key") == b"value"


def test_a_chunk_that_is_too_long_is_damage_and_is_not_copied(metadata, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("cachefs.store.metadata._CHUNK_BYTES", 1 << 20)
        commit(metadata, {b"key": random.Random(0).randbytes(500_000)})
    tracemalloc.start()
    try:
        with pytest.raises(DamagedError):
            metadata.get(b"key")
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


def test_a_snapshot_writes_only_what_differs(metadata):
    array = np.arange(snapshot.PAGE_BYTES, dtype=np.uint32)  # four pages
    pages, hashes = save(metadata, {"a": array, "b": array[:5]}, {})
    assert len(pages) == 5
    array[snapshot.PAGE_BYTES // 4] = 0
    pages, hashes = save(metadata, {"a": array[: len(array) * 3 // 4]}, hashes)
    written = {key: bool(value) for key, value in pages.items()}
    assert written == {
        b"page/a/00000001": True,
        b"page/a/00000003": False,
        b"page/b/00000000": False,
    }
    loaded = np.zeros(len(array) * 3 // 4, np.uint32)
    snapshot.load_array(metadata, "a", hashes, loaded)
    assert (loaded == array[: len(loaded)]).all()


def test_a_page_of_another_save_or_another_length_is_damage(metadata):
    _, old = save(metadata, {"a": np.arange(10)}, {})
    _, new = save(metadata, {"a": np.arange(1, 11)}, old)
    for hashes, rows in [(old, 10), (new, 9), (new, 100_000)]:
        with pytest.raises(DamagedError):
            snapshot.load_array(metadata, "a", hashes, np.empty(rows, int))


def test_a_label_comes_back_or_is_known_to_be_damaged(tmp_path):
    label, path = Label("/data/\udcff", "ef53:2", 1 << 20, False), tmp_path / "cachefs.json"
    assert read_label(str(tmp_path)) is None
    write_label(str(tmp_path), label)
    assert read_label(str(tmp_path)) == label
    for damaged in (path.read_text().replace("1048576", "1048577"), "", "[]", "{}"):
        path.write_text(damaged)
        assert read_label(str(tmp_path)) is None
    path.write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(CachefsError, match="upgrade cachefs"):
        read_label(str(tmp_path))
