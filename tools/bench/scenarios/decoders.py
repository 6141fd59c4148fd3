"""Common kinds of loader, with their real decoders."""

from __future__ import annotations

from tools.bench import BenchError
from tools.bench.datasets import shuffled
from tools.bench.lab import Lab
from tools.bench.media import Clips, LabelledPhotos, LongVideo, Media, PngPairs
from tools.bench.readers import train
from tools.bench.results import Table
from tools.bench.systems import CACHES, NAMES, ORIGIN, RCLONE, SSD

LATENCY_S = 0.003
BATCH = 4


def crops(lab: Lab) -> Table:
    """Super-resolution crops from pairs of PNG files."""
    media = PngPairs(lab.scaled(120))
    return _decode(lab, media, 2, "Pillow crops from {} PNG pairs of 1024 × 768 and 256 × 192")


def labels(lab: Lab) -> Table:
    """JPEG files with label files."""
    media = LabelledPhotos(lab.scaled(400))
    return _decode(lab, media, 2, "OpenCV decodes {} JPEG files of 110 kB, each with a label file")


def clips(lab: Lab) -> Table:
    """Short mp4 clips listed in a SQLite table."""
    media = Clips(lab.scaled(160))
    return _decode(lab, media, 2, "PyAV takes a frame from {} clips of 2 s, looked up in SQLite")


def seeks(lab: Lab) -> Table:
    """Random seeks in one long mp4."""
    media = LongVideo(lab.scaled(600), lab.scaled(1800))
    what = f"PyAV takes {{}} frames at random from one mp4 of {media.seconds // 60} minutes"
    return _decode(lab, media, 10, what, cold_target=(0.95,))


def _decode(
    lab: Lab, media: Media, loaders: int, what: str, cold_target: tuple[float, ...] = ()
) -> Table:
    table = Table(f"{what.format(media.samples)}, from a 3 ms origin, in {loaders} workers.")
    unwarmed = table.row("Samples/s, empty cache", ORIGIN, at_least=cold_target)
    warmed = table.row("Samples/s, cached, warmed order", SSD)
    origin = lab.origin(lab.in_ram(media), LATENCY_S)
    systems = {
        name: lab.enter_context(lab.system(name, media, origin.path)) for name in lab.chosen()
    }
    everything = range(media.samples)
    expected = train(media.loader(origin.backing), everything, lambda: None, 2, BATCH).results

    def samples_per_s(name: str, order: list[int]) -> float:
        system = systems[name]
        run = train(media.loader(system.root), order, system.chill, loaders, BATCH)
        if run.results != [expected[sample] for sample in order]:
            raise BenchError(f"the decoder saw other data on {name}")
        return len(order) / run.seconds

    for name in lab.chosen((ORIGIN, *CACHES)):
        unwarmed.add(name, samples_per_s(name, shuffled(media.samples, 0)))
    for repeat, name in lab.rounds(NAMES[1:], once=(RCLONE,)):
        order = shuffled(media.samples, 1 + repeat)
        systems[name].announce(list(dict.fromkeys(f for s in order for f in media.files(s))))
        warmed.add(name, samples_per_s(name, order))
    return table
