"""What a scenario works with: the run's settings, and things that last until the scenario ends."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tools.bench.datasets import Dataset, backdate
from tools.bench.systems import (
    BASELINE,
    CACHEFS,
    DIRECT,
    NAMES,
    ORIGIN,
    RCLONE,
    SSD,
    Cache,
    Cachefs,
    Rclone,
    System,
)
from tools.slow_origin import SlowOrigin

RAM_FOLDER = "/dev/shm"
QUICK_DIVISOR = 10


@dataclass(frozen=True)
class Settings:
    data: Path  # on the SSD; keeps the generated datasets between runs
    quick: bool = False
    only: Sequence[str] = NAMES
    repeats: int = 3
    mount_options: Sequence[str] = ()
    baseline: Path | None = None  # another `cachefs` command


class Lab(ExitStack):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def scaled(self, count: int) -> int:
        return max(count // QUICK_DIVISOR, 1) if self.settings.quick else count

    def chosen(self, names: Sequence[str] = NAMES) -> list[str]:
        """Those of `names` that this run measures. A baseline goes wherever `direct` does."""
        chosen = [name for name in names if name in self.settings.only]
        wanted = self.settings.baseline and DIRECT in chosen and BASELINE not in chosen
        return [*chosen, BASELINE] if wanted else chosen

    def rounds(
        self, names: Sequence[str], once: Sequence[str] = (ORIGIN,)
    ) -> Iterator[tuple[int, str]]:
        """Interleaves repeats, so that drift hits all alike. Slow systems can be run just once."""
        for repeat in range(self.settings.repeats):
            for name in self.chosen(names):
                if repeat == 0 or name not in once:
                    yield repeat, name

    def scratch(self, parent: Path | str | None = None) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="bench-", dir=parent or self.settings.data)
        return Path(self.enter_context(folder))

    def on_ssd(self, dataset: Dataset) -> Path:
        digest = hashlib.sha256(repr(dataset).encode()).hexdigest()[:10]
        folder = self.settings.data / f"{type(dataset).__name__.lower()}-{digest}"
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            dataset.write(partial)
            backdate(partial)
            partial.rename(folder)
        return folder

    def in_ram(self, *datasets: Dataset) -> Path:
        """A backing that `drop_caches` leaves alone, so the origin costs only what is modelled."""
        folder = self.scratch(RAM_FOLDER)
        for dataset in datasets:
            dataset.write(folder)
        backdate(folder)
        return folder

    def origin(
        self,
        backing: Path,
        latency_s: float | None = None,
        bandwidth: float | None = None,
        disk: bool = False,
    ) -> SlowOrigin:
        mountpoint = self.scratch() / "origin"
        return self.enter_context(SlowOrigin(backing, mountpoint, latency_s, bandwidth, disk))

    def cachefs(
        self, name: str, origin: Path, size_bytes: int | None = None, *options: str
    ) -> Cachefs:
        """A mount with an empty cache, not yet started."""
        options = (*self.settings.mount_options, *options)
        command = [str(self.settings.baseline)] if name == BASELINE else CACHEFS
        return Cachefs(name, origin, self.scratch(), size_bytes, options, command)

    def cache(self, name: str, origin: Path, size_bytes: int | None = None) -> Cache:
        if name == RCLONE:
            return Rclone(name, origin, self.scratch(), size_bytes)
        return self.cachefs(name, origin, size_bytes)

    def system(
        self, name: str, dataset: Dataset, origin: Path, size_bytes: int | None = None
    ) -> System:
        """Not yet started."""
        if name in (ORIGIN, SSD):
            return System(name, origin if name == ORIGIN else self.on_ssd(dataset))
        return self.cache(name, origin, size_bytes)

    def filled(
        self,
        dataset: Dataset,
        origin: SlowOrigin,
        paths: Sequence[str],
        names: Sequence[str] = NAMES,
    ) -> dict[str, System]:
        """Every chosen system, started, with `paths` in its cache."""
        systems = {
            name: self.enter_context(self.system(name, dataset, origin.path))
            for name in self.chosen(names)
        }
        for system in systems.values():
            system.fill(paths)
        return systems
