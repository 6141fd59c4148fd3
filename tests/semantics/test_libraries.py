"""Real libraries give the same results on the mount as on the origin: cold, warm and undersized.

Each format writes its files through the mount, then reads them from both sides.
"""

import hashlib
import io
import os
import sqlite3
import subprocess
import tarfile

import lmdb
import numpy as np
import pytest

from tests.semantics.sites import noise

ARRAY = np.random.default_rng(0).integers(0, 256, (16, 256, 256, 3), np.uint8)  # 3 MiB
SHUFFLED = [11, 0, 15, 7, 3]


def digest(array):
    return hashlib.sha256(np.ascontiguousarray(array)).hexdigest()


def pillow(root):
    from PIL import Image

    names = [f"{number}.{'png' if number % 4 else 'jpg'}" for number in range(len(ARRAY))]
    for name, frame in zip(names, ARRAY, strict=True):
        Image.fromarray(frame).save(root / name)
    return lambda root: [digest(Image.open(root / name)) for name in names]


def numpy(root):
    mapped = np.lib.format.open_memmap(root / "a.npy", "w+", ARRAY.dtype, ARRAY.shape)
    mapped[:] = ARRAY
    mapped.flush()
    np.savez(root / "b.npz", *ARRAY[:4])

    def read(root):
        with np.load(root / "b.npz") as archive:
            return digest(np.load(root / "a.npy", mmap_mode="r")), digest(archive["arr_2"])

    return read


def sqlite(root, journal="delete"):
    with sqlite3.connect(root / "db") as database:
        database.execute(f"pragma journal_mode = {journal}")
        database.execute("create table frames (n integer primary key, pixels)")
        database.executemany("insert into frames values (?, ?)", enumerate(map(bytes, ARRAY)))
    database.close()

    def read(root):
        database = sqlite3.connect(root / "db")
        rows = database.execute("select * from frames order by n desc").fetchall()
        database.close()
        return [(number, digest(pixels)) for number, pixels in rows]

    return read


def sqlite_wal(root):
    return sqlite(root, "wal")


def lmdb_dataset(root):
    with lmdb.open(str(root), map_size=32 << 20) as database, database.begin(write=True) as writing:
        for number, frame in enumerate(ARRAY):
            writing.put(b"%d" % number, bytes(frame))

    def read(root):
        with lmdb.open(str(root), readonly=True) as database, database.begin() as reading:
            return [digest(value) for _, value in reading.cursor()]

    return read


def tar(root):
    with tarfile.open(root / "shard.tar", "w") as archive:
        for number, frame in enumerate(ARRAY):
            member = tarfile.TarInfo(f"{number}.raw")
            member.size = frame.nbytes
            archive.addfile(member, io.BytesIO(bytes(frame)))

    def read(root):
        with tarfile.open(root / "shard.tar") as archive:
            return [digest(archive.extractfile(member).read()) for member in list(archive)[::-1]]

    return read


def torch_checkpoint(root):
    import torch

    torch.save({"weights": torch.from_numpy(ARRAY)}, root / "last.pth")
    return lambda root: [
        digest(torch.load(root / "last.pth", mmap=mmap)["weights"].numpy())
        for mmap in (True, False)
    ]


def git(root):
    def run(folder, *arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        command = ["git", *identity, "-C", folder, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    run(root, "init", "source")
    for number in range(10):
        (root / "source" / str(number)).write_bytes(noise(70_000, number))
    run(root / "source", "add", ".")
    run(root / "source", "commit", "-m", "Add files")
    run(root, "clone", "source", "linked")
    run(root, "clone", "--no-local", "linked", "packed")
    return lambda root: [
        run(root / clone, *command)
        for clone in ("linked", "packed")
        for command in (["fsck", "--full"], ["status", "--short"], ["ls-files", "--stage"])
    ]


def write_video(path):
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 8, width=256, height=256, bit_rate=50_000_000)
        for frame in [*ARRAY] * 4:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def opencv(root):
    import cv2

    for number, frame in enumerate(ARRAY):
        assert cv2.imwrite(str(root / f"{number}.png"), frame)
    return lambda root: [digest(cv2.imread(str(root / f"{n}.png"))) for n in range(len(ARRAY))]


def pyav(root):
    import av

    write_video(root / "clip.mp4")

    def read(root):
        with av.open(str(root / "clip.mp4")) as container:
            container.seek(container.duration // 2)
            return [digest(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]

    return read


def decord_video(root):
    import cv2  # noqa: F401 (after decord, it cannot read PNG)
    import decord

    write_video(root / "clip.mp4")
    return lambda root: digest(
        decord.VideoReader(str(root / "clip.mp4")).get_batch(SHUFFLED).asnumpy()
    )


def hdf5(root):
    import h5py

    with h5py.File(root / "a.h5", "w") as file:
        file.create_dataset("frames", data=ARRAY, chunks=(1, 64, 64, 3))

    def read(root):
        with h5py.File(root / "a.h5") as file:
            return [digest(file["frames"][number]) for number in SHUFFLED]

    return read


def parquet(root):
    import pyarrow
    from pyarrow.parquet import read_table, write_table

    table = pyarrow.table({"pixels": list(map(bytes, ARRAY))})
    write_table(table, root / "a.parquet", row_group_size=2)
    return lambda root: [
        digest(pixels.as_py())
        for mmap in (True, False)
        for pixels in read_table(root / "a.parquet", memory_map=mmap)["pixels"]
    ]


def safetensors(root):
    from safetensors.numpy import load_file, save_file

    save_file({"weights": ARRAY}, root / "a.safetensors")
    return lambda root: digest(load_file(root / "a.safetensors")["weights"])


LIGHT = [pillow, numpy, sqlite, sqlite_wal, lmdb_dataset, tar, torch_checkpoint, git]
HEAVY = [opencv, pyav, decord_video, hdf5, parquet, safetensors]


@pytest.mark.parametrize("write", LIGHT + [pytest.param(f, marks=pytest.mark.heavy) for f in HEAVY])
@pytest.mark.parametrize("size", ["1G", "2M"])
def test_a_library_gives_the_origins_results(engine, shared_site, size, write):
    site = shared_site(engine, "--size", size)
    read = write(site.fast)
    expected = read(site.data)
    assert any(expected)

    def files():
        return [os.path.relpath(p, site.data) for p in site.data.rglob("*") if p.is_file()]

    for prepare in lambda: site.command("evict"), lambda: site.warm(files()):
        site.command("refresh")  # some readers write, and this one did so at the origin
        site.mount.forget_pages(map(site.relative, files()))
        prepare()
        before = site.origin_bytes()
        assert read(site.fast) == expected
    if size == "1G":  # lock files and shared memory are written, so they come from the origin
        assert site.origin_bytes() - before < 200_000
