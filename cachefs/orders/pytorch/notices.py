"""Tells the user why a loader gets no look-ahead, as far as what was seen shows it."""

from __future__ import annotations

from cachefs.orders.pytorch.mounts import Mounts
from cachefs.orders.pytorch.samples import SampleFiles

_LEARNED = "its files are learned in the first epoch, and fetched ahead from the second"
_ADVICE = "cachefs.announce() can give the order"


def about_files(dataset: str, files: SampleFiles) -> str | None:
    """For a dataset whose samples open files on a mount."""
    if files.erratic:
        return f"{dataset} opens other files for an index each time: no plan"
    if files.guesses_refuted:
        return f"{dataset} does not open the paths that it holds; {_LEARNED}"
    if not files.some_guess and not files.refitted:
        return f"{dataset} holds nothing that tells a sample's path; {_LEARNED}"
    return None


def about_parts(dataset: str, place: bytes, mounts: Mounts) -> str:
    return (
        f"{dataset} reads parts of {mounts.locator.path(place)}, but which part an index needs "
        "could not be learned; they are cached, and cachefs.announce() can give their order"
    )


def about_stream(dataset: str) -> str:
    return f"{dataset} is an IterableDataset in which no list of files was found; {_ADVICE}"


def about_symlinks(dataset: str, files: SampleFiles, mounts: Mounts) -> str | None:
    """For a dataset whose samples open nothing on a mount."""
    if files.some_guess and mounts.leaves_by_symlink(files.some_guess):
        return (
            f"{dataset} reads through symlinks that leave the mount, such as "
            f"{mounts.locator.path(files.some_guess)}; mount with --follow-symlinks to cache them"
        )
    return None


def about_no_opens(dataset: str, held: bytes | None, mounts: Mounts) -> str:
    """For a script none of whose samples opened a file on a mount."""
    traffic = mounts.traffic
    if held:
        return (
            f"{dataset} opens no files, but keeps {mounts.locator.path(held)} open or mapped; "
            "no sample was seen to read a part of it that RAM lacked, so nothing is fetched ahead"
        )
    if traffic and traffic.opens:
        return (
            f"{dataset} has no sample to which any of the mount's {traffic.opens:,} opens could "
            f"be traced, so nothing is fetched ahead; {_ADVICE}"
        )
    where = " or ".join(sorted(mounts.watched))
    return f"{dataset} was not seen to open a file on {where}, so nothing is fetched ahead"
