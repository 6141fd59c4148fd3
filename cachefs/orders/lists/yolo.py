"""YOLO's data.yaml and Darknet's .data, which name no samples but the lists or folders of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from cachefs.orders.lists.folders import Folder, expand
from cachefs.orders.lists.limits import Unreadable
from cachefs.orders.lists.reading import Reading
from cachefs.orders.lists.spelling import extension, is_absolute, is_placeholder, tidy
from cachefs.orders.lists.stream import Stream
from cachefs.orders.lists.survey import MAX_DEPTH, Hit, Survey
from cachefs.orders.lists.text import read_text
from cachefs.orders.lists.view import FOLDER, MISSING, Place

_SPLITS = ("train", "val", "valid", "test", "minival")
_LONGEST_CHARS, _MOST_SOURCES = 200_000, 64  # more are the samples themselves
_IMAGE = re.compile(r"(?i)\.(avif|bmp|dng|hei[cf]|jp2|jpe?g|mpo|pfm|png|tiff?|webp)\Z")


def sources(text: str) -> list[tuple[str, str]]:
    """The dataset's folder with each list or folder in it. Empty if `text` is something else."""
    if len(text) > _LONGEST_CHARS or not re.search(
        r"""(?m)(^|\r)(train|val) *[:=]|"train": ?"[^"]*\.txt" ?""", text
    ):
        return []
    import yaml  # type: ignore[import-untyped]

    try:  # BaseLoader builds only strings, lists and dicts
        config = yaml.load(re.sub(r"(?m)^(\w+) *= *", r"\1: ", text), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if re.search(r"(?m)^(names|nc):", text):
            raise Unreadable(f"is not valid YAML ({' '.join(str(error).split())[:200]})") from None
        return []
    values = [config.get(split, []) for split in _SPLITS] if isinstance(config, dict) else []
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    names = [tidy(n) for n in names if isinstance(n, str) and not is_placeholder(n) and n != "~"]
    are_samples = len(names) > _MOST_SOURCES or {*map(extension, names)} - {"", ".txt", ".csv"}
    if not names or (are_samples and "names" not in config):
        return []
    return [(tidy(str(config.get("path", ""))), name) for name in dict.fromkeys(names)]


def read_dataset(named: list[tuple[str, str]], reading: Reading) -> Iterator[list[str]]:
    """Each image, then its label file if it has one: a picture of no object needs none."""
    found = []
    for root, name in named:
        if hit := _locate(root, name, reading.survey):
            found.append(hit)
        else:
            reading.tally.add(MISSING, os.path.join(root, name))
    if found:
        shown = " and ".join(f"{path or '.'}{'/' * (kind == FOLDER)}" for path, kind in found)
        reading.announce(f"YOLO dataset, the images of {shown} and their labels")
    for images in (batch for hit in found for batch in _images(hit, reading)):
        labels = list(map(_label, images))
        kinds = reading.view.kinds(labels)
        pairs = zip(images, labels, kinds, strict=True)
        yield [p for a, b, kind in pairs for p in ([a] if kind == MISSING or a == b else [a, b])]


def _images(hit: Hit, reading: Reading) -> Iterator[list[str]]:
    view, tally = reading.view, reading.tally
    if hit.kind == FOLDER:  # YOLO sorts them
        files = sorted(path for batch in expand(view, [Folder(hit.path)], tally) for path in batch)
        yield list(filter(_IMAGE.search, files)) or files
        return
    name = os.fsdecode(view.local(hit.path))
    inner = Reading(view, name, reading.options, tally, lambda n: reading.say(f"{hit.path}: {n}"))
    try:
        with Stream(name) as stream:
            yield from read_text(stream, inner)
    except Unreadable as error:
        raise Unreadable(f"names {hit.path}, which {error}") from None


def _label(image: str) -> str:
    path = re.sub(r"\A(.*/)?(images|JPEGImages)/", r"\1labels/", image)
    return os.path.splitext(path)[0] + ".txt"


def _locate(root: str, name: str, survey: Survey) -> Hit | None:
    """Drops one leading folder after another, since they are often another machine's."""
    steps = os.path.join(root, name).split("/")
    own = [step for step in name.split("/") if step not in ("", ".", "..")]
    fewest = (1 if extension(name) else 2) if is_absolute(name) else max(1, len(own))
    ends = ["/".join(steps[i:]) for i in range(max(1, len(steps) - fewest + 1))]
    places = [Place(base) for base in survey.bases or [*survey.near[1:], ""]]
    looked = survey.look(ends, places)
    hits = [looked[place][end] for end in ends for place in places if end in looked[place]]
    if not hits and not (fit := survey.fit(ends[-1:], MAX_DEPTH)).rivals:
        hits = list(fit.hits.values())
    return hits[0] if hits else None
