"""Datasets in real formats, each with the loader that goes with it, using the real decoder.

A loader returns a checksum of what it decoded, so that systems can be compared with each other.
"""

from __future__ import annotations

import io
import random
import shutil
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tools.bench.datasets import Photos, noise, picture

FRAMES_PER_S = 25
KEYFRAME_EVERY = 10
_DISTINCT = 4  # encoding is slow, so a few encodings are written many times


class Media(Protocol):
    @property
    def samples(self) -> int: ...

    def write(self, root: Path) -> None: ...

    def files(self, sample: int) -> list[str]:
        """What the sample's loader opens."""

    def loader(self, root: Path) -> Callable[[int], int]: ...


def _put(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)


@dataclass(frozen=True)
class PngPairs:
    samples: int

    def files(self, sample: int) -> list[str]:
        return [f"high/{sample:04}.png", f"low/{sample:04}.png"]

    def write(self, root: Path) -> None:
        for seed in range(_DISTINCT):
            high = picture(seed, 1024, 768)
            for side, image in enumerate((high, high.reduce(4))):
                encoded = io.BytesIO()
                image.save(encoded, "PNG")
                for sample in range(seed, self.samples, _DISTINCT):
                    _put(root / self.files(sample)[side], encoded.getvalue())

    def loader(self, root: Path) -> Callable[[int], int]:
        from PIL import Image

        def load(sample: int) -> int:
            corner, checksum = random.Random(sample).randrange(128), 0
            for path, scale in zip(self.files(sample), (4, 1), strict=True):
                with Image.open(root / path) as image:
                    near, far = corner * scale, (corner + 48) * scale
                    checksum = zlib.crc32(image.crop((near, near, far, far)).tobytes(), checksum)
            return checksum

        return load


@dataclass(frozen=True)
class LabelledPhotos:
    samples: int

    def files(self, sample: int) -> list[str]:
        return [f"images/{sample:05}.jpg", f"labels/{sample:05}.txt"]

    def write(self, root: Path) -> None:
        photos = Photos(self.samples, 110_000)
        for sample in range(self.samples):
            image, label = self.files(sample)
            _put(root / image, photos.content(sample))
            _put(root / label, f"{sample} {' '.join(map(str, noise(sample, 40)))}\n".encode())

    def loader(self, root: Path) -> Callable[[int], int]:
        import cv2

        cv2.setNumThreads(0)

        def load(sample: int) -> int:
            image, label = self.files(sample)
            pixels = cv2.imread(str(root / image))
            if pixels is None:
                raise OSError(f"OpenCV cannot read {image}")
            return zlib.crc32(pixels[::8].tobytes() + (root / label).read_bytes())

        return load


@dataclass(frozen=True)
class Clips:
    samples: int

    def files(self, sample: int) -> list[str]:
        return [f"clips/{sample:05}.mp4"]

    def write(self, root: Path) -> None:
        for seed in range(_DISTINCT):
            clip = _encode(seed, seconds=2)
            for sample in range(seed, self.samples, _DISTINCT):
                _put(root / self.files(sample)[0], clip)
        with closing(sqlite3.connect(root / "annos.db")) as database, database:
            database.execute("CREATE TABLE annos (id INTEGER PRIMARY KEY, video, caption)")
            rows = [(n, self.files(n)[0], noise(n, 40).hex()) for n in range(self.samples)]
            database.executemany("INSERT INTO annos VALUES (?, ?, ?)", rows)

    def loader(self, root: Path) -> Callable[[int], int]:
        import av

        connections: list[sqlite3.Connection] = []  # opened in the worker, after the fork

        def load(sample: int) -> int:
            if not connections:
                connections.append(sqlite3.connect(root / "annos.db"))
            query = "SELECT video, caption FROM annos WHERE id = ?"
            video, caption = connections[0].execute(query, [sample]).fetchone()
            with av.open(str(root / video)) as clip:
                clip.seek(sample % 2 * av.time_base)
                frame = next(clip.decode(video=0))
            return zlib.crc32(frame.to_ndarray().tobytes() + caption.encode())

        return load


@dataclass(frozen=True)
class LongVideo:
    samples: int
    seconds: int

    def files(self, sample: int) -> list[str]:
        return ["long.mp4"]

    def write(self, root: Path) -> None:
        import av

        with av.open(io.BytesIO(_encode(0, seconds=2)), "r") as clip:
            source = clip.streams.video[0]
            packets = [(bytes(p), p.is_keyframe) for p in clip.demux(source) if p.size]
            with av.open(str(root / "long.mp4"), "w") as video:
                stream = video.add_stream_from_template(source)
                for frame in range(self.seconds * FRAMES_PER_S):
                    data, is_keyframe = packets[frame % len(packets)]
                    packet = av.Packet(data)
                    packet.stream, packet.is_keyframe = stream, is_keyframe
                    packet.time_base, packet.pts, packet.dts = (
                        Fraction(1, FRAMES_PER_S),
                        frame,
                        frame,
                    )
                    video.mux(packet)

    def loader(self, root: Path) -> Callable[[int], int]:
        import av

        videos: list[Any] = []  # opened once in each worker

        def load(sample: int) -> int:
            if not videos:
                videos.append(av.open(str(root / "long.mp4")))
            videos[0].seek(int(random.Random(sample).uniform(0, self.seconds - 1) * av.time_base))
            frame = next(videos[0].decode(video=0))
            return zlib.crc32(frame.to_ndarray().tobytes(), frame.pts or 0)

        return load


@dataclass(frozen=True)
class Videos:
    samples: int
    seconds: int

    def files(self, sample: int) -> list[str]:
        return [f"{sample}.mp4"]

    def write(self, root: Path) -> None:
        LongVideo(1, self.seconds).write(root)
        for sample in range(self.samples):
            shutil.copy(root / "long.mp4", root / f"{sample}.mp4")
        (root / "long.mp4").unlink()

    def loader(self, root: Path) -> Callable[[int], int]:
        import av

        def load(sample: int) -> int:
            with av.open(str(root / f"{sample}.mp4")) as video:
                video.seek(int(random.Random(sample).uniform(0, self.seconds - 1) * av.time_base))
                return zlib.crc32(next(video.decode(video=0)).to_ndarray().tobytes())

        return load


def _encode(seed: int, seconds: int) -> bytes:
    """H.264 at about 2 Mbit/s: a camera that pans over a picture."""
    import av

    frames = seconds * FRAMES_PER_S
    scene, encoded = np.asarray(picture(seed, 640 + 3 * frames, 360)), io.BytesIO()
    with av.open(encoded, "w", format="mp4") as video:
        options = {"g": str(KEYFRAME_EVERY), "bf": "0", "preset": "veryfast", "threads": "1"}
        stream = video.add_stream("libx264", FRAMES_PER_S, options)
        stream.width, stream.height, stream.bit_rate = 640, 360, 2_000_000
        for frame in range(frames):
            pixels = np.ascontiguousarray(scene[:, 3 * frame :][:, :640])
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())
    return encoded.getvalue()
