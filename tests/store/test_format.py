"""Format 2, as docs/format.md gives it. What it stored must open whole in every later release.

If a test here fails, leave it as it is: raise the format's number, and go on reading this one.
"""

import json
import os
import struct

import pytest
import zstandard
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_digest, xxh32_intdigest

from cachefs.state import columns
from cachefs.store.environment import open_environment
from cachefs.store.label import FORMAT, Label, write_label
from cachefs.store.record import Codec
from tests.cli.namespace import namespace
from tests.store.sample import (
    EXTRA,
    FILES,
    IN_PART,
    MTIME_NS,
    PARTS,
    Sample,
    archive,
    read_parts,
    write_sample,
)

COLUMNS = {  # the place of its row count in the manifest's `counts`, and its row
    "entry_parent": (0, "<I"),
    "entry_name": (0, "<I"),
    "entry_hash": (0, "<I"),
    "entry_node": (0, "<I"),
    "entry_pinned": (0, "<I"),
    "node_attrs": (1, "<QQqqqII"),
    "node_entry": (1, "<I"),
    "node_flags": (1, "B"),
    "node_stamp": (1, "<Q"),
    "node_data": (1, "<I"),
    "block_node": (2, "<I"),
    "block_start": (2, "<Q"),
    "block_size": (2, "<I"),
    "block_segment": (2, "<I"),
    "block_offset": (2, "<I"),
    "block_length": (2, "<I"),
    "text": (3, "B"),
    "profiles": (4, "<QIIII"),
}


@pytest.fixture
def sample():
    with namespace() as space:
        yield Sample(space)


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_cache_that_was_written_earlier_opens_whole(sample, number):
    sample.space.run("tar", "-xzf", archive(number), "-C", "/mnt")
    (sample.root / "origin/not the data").touch()  # so all that is shown comes from the cache
    for _ in ("as it was written", "as this release has saved it"):
        assert_opens_whole(sample, number)
    assert json.loads((sample.root / "cache/cachefs.json").read_text())["format"] == FORMAT


def assert_opens_whole(sample, number):
    with sample.mounted("--ttl", "inf", *EXTRA * (number > 1)) as fast:
        found = {str(path.relative_to(fast)) for path in fast.rglob("*")}
        assert found == {*FILES, "folder", "symlink", "hard link", *["in part"] * (number > 1)}
        for name, content in FILES.items():
            assert (fast / name).read_bytes() == content
            attrs = (fast / name).stat()
            assert (attrs.st_mode, attrs.st_mtime_ns) == (0o100640, MTIME_NS)
            assert attrs.st_nlink == 1 + (name == "small")
            assert attrs.st_blocks == -(-len(content) // 4096) * 8
        assert os.readlink(fast / "symlink") == "small"
        assert (fast / "hard link").samefile(fast / "small")
        if number > 1:
            read_parts(fast)
        status = sample.status()
    assert (status["origin_bytes"], sum(status["errors"].values())) == (0, 0)
    assert status["pinned_bytes"] > 0
    assert [plan["files"] >= len(FILES) for plan in status["plans"]] == [True]


def test_the_bytes_of_a_record_and_of_a_label(tmp_path):
    assert (
        Codec().encode(b"abc", 0x1122334455667789, 1 << 20).hex()
        == "030000001d8c2a6384ac568a616263"
    )
    flags = (
        columns.RETIRED,
        columns.DIRTY,
        columns.RACY,
        columns.NO_XATTRS,
        columns.HELD,
        columns.UNSURE,
        columns.UNPROVEN,
        columns.PRIVATE,
    )
    assert flags == (1, 2, 4, 8, 16, 32, 64, 128)
    write_label(str(tmp_path), Label("/data", "ef53:2", 1 << 20, False))
    assert json.loads((tmp_path / "cachefs.json").read_text()) == {
        "origin": "/data",
        "root": "ef53:2",
        "block_bytes": 1048576,
        "follow_symlinks": False,
        "format": 2,
        "checksum": "c34bd14759c6aaea",
    }


def test_what_is_written_today_can_be_read_from_the_description_alone(sample, tmp_path):
    write_sample(sample, tmp_path / "sample.tar.gz")
    cache = Described(sample.root / "cache")
    assert set(cache.manifest) == {
        "format",
        "label",
        "counts",
        "extra_caches",
        "pages",
        "plans",
        "clean",
        "mutated",
    }
    (plan,) = cache.manifest["plans"]
    assert set(plan) == {"number", "name", "group", "uid", "files", "state", "position"}
    assert set(cache.manifest["pages"]) == {*COLUMNS, f"plan-{plan['number']}"}
    for name, content in FILES.items():
        assert b"".join(cache.blocks(os.fsencode(name)).values()) == content
    attrs, real = (
        cache.columns["node_attrs"][cache.node(b"small")],
        (sample.root / "origin/small").stat(),
    )
    more_blocks, *rest = cache.columns["profiles"][attrs[6]]
    assert (attrs[1] // 512 + more_blocks, attrs[5], *rest) == (
        real.st_blocks,
        0o100640,
        2,
        0,
        0,
        0,
    )
    assert cache.blocks(b"in part") == {part.start: IN_PART[part] for part in PARTS}
    assert all(list((sample.root / name).glob("content-*")) for name in ("cache", "extra"))
    assert cache.text(cache.columns["node_data"][cache.node(b"symlink")]) == b"small"
    assert cache.listing(b"folder") == [
        b".",
        b"..",
        *os.listdir(bytes(sample.root / "origin/folder")),
    ]


class Described:
    """A reader of format 2 that shares no code with the product's."""

    def __init__(self, folder):
        self.folder, self.values = folder, {}
        path = str(folder / "metadata.mdb")
        with open_environment(path, 1 << 24, readonly=True) as lmdb, lmdb.begin() as transaction:
            for key, chunk in transaction.cursor():
                self.values[key[:-4]] = self.values.get(key[:-4], b"") + chunk
        self.manifest = json.loads(self.value(b"manifest"))
        self.columns = {}
        for name, (kind, row) in COLUMNS.items():
            hashes = self.manifest["pages"][name]
            pages = [self.value(b"page/%s/%08x" % (name.encode(), n)) for n in range(len(hashes))]
            assert list(map(xxh3_64_hexdigest, pages)) == hashes
            rows = [r if len(r) > 1 else r[0] for r in struct.iter_unpack(row, b"".join(pages))]
            assert len(rows) == self.manifest["counts"][kind]
            self.columns[name] = rows

    def value(self, key):
        checksum, frame = self.values[key][:8], self.values[key][8:]
        assert checksum == struct.pack("<Q", xxh3_64_intdigest(frame, xxh3_64_intdigest(key)))
        return zstandard.decompress(frame)

    def text(self, place):
        text = bytes(self.columns["text"])
        return text[place + 2 :][: struct.unpack_from("<H", text, place)[0]]

    def node(self, path):
        columns, entry = self.columns, 1
        places = list(
            zip(columns["entry_parent"], map(self.text, columns["entry_name"]), strict=True)
        )
        for name in path.split(b"/"):
            entry = places.index((entry, name))
            assert columns["entry_hash"][entry] == xxh32_intdigest(name)
        return columns["entry_node"][entry]

    def blocks(self, path):
        """The stored ones, by where they start."""
        columns, node, blocks = self.columns, self.node(path), {}
        for row, owner in enumerate(columns["block_node"]):
            if owner != node or not columns["block_segment"][row]:
                continue
            start, size, content = columns["block_start"][row], columns["block_size"][row], b""
            assert (start == 0) == (row == columns["node_data"][node])
            record = self.segment(columns["block_segment"][row])[columns["block_offset"][row] :]
            record = record[: columns["block_length"][row]]
            while record:
                stored, checksum = struct.unpack_from("<IQ", record)
                piece, record = record[12 : 12 + stored], record[12 + stored :]
                seed = columns["node_stamp"][node] + start + len(content)
                assert checksum == xxh3_64_intdigest(piece, seed % 2**64)
                whole = min(65536, size - len(content))
                content += piece if stored == whole else zstandard.decompress(piece)
            blocks[start] = content
        return dict(sorted(blocks.items()))

    def segment(self, number):
        extras = [self.folder.with_name(os.path.basename(f)) for f in self.manifest["extra_caches"]]
        paths = [folder / f"content-{number:08x}.mdb" for folder in [self.folder, *extras]]
        return next(path for path in paths if path.exists()).read_bytes()

    def listing(self, path):
        value, names, place = self.value(b"listing/" + xxh3_128_digest(path, 0)), [], 0
        attrs = self.columns["node_attrs"][self.node(path)]
        assert struct.unpack_from("<QQqq", value) == (*attrs[:2], *attrs[3:5])
        records = value[32:]
        while place < len(records):
            _, cookie, length, _ = struct.unpack_from("<QQII", records, place)
            names.append(records[place + 24 :][:length])
            place = cookie % 2**40
        return names
