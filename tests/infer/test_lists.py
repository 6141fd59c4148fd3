"""The dataset's list, as scripts really make it, on a real mount."""

import os
import random
import re
import time
from pathlib import Path

import pytest

from cachefs.infer.samples import Layout, passing
from tests.infer.readers import assert_found, walk, write

# "cat-big/" sorts before "cat/" as a string, and after it as a path.
PHOTOS = [f"train/{kind}/{n}.jpg" for kind in ("cat", "cat-big", "n10", "n9") for n in range(60)]
STRAYS = ["train/README", "train/cat/notes.txt", "train/cat/.DS_Store", "train/preview.jpg"]


def image_folder(listed):
    images = [name for name in listed if name.count("/") == 2 and name.endswith((".jpg", ".PNG"))]
    return sorted(images, key=Path)


def jpegs(listed):
    return [name for name in listed if name.count("/") == 2 and name.endswith(".jpg")]


def by_number(name):
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


WAYS = {
    "ImageFolder": image_folder,
    "sorted glob": lambda listed: sorted(jpegs(listed)),
    "unsorted glob": jpegs,
    "sorted classes": lambda listed: sorted(jpegs(listed), key=os.path.dirname),
    "natural order": lambda listed: sorted(image_folder(listed), key=by_number),
}


def test_walks_are_found_in_spite_of_stray_files(data, mount):
    for way in WAYS:
        write(data / way, [*PHOTOS, *STRAYS, "train/n9/odd.PNG", "val/cat/0.jpg"])
    fast = mount(data)
    for seed, (way, make) in enumerate(WAYS.items()):
        listed = make(walk(fast / way))
        samples = [f"{way}/{name}" for name in listed if name.startswith("train/")]
        assert_found(fast, samples, 10 * seed)


def test_a_warmed_list_needs_no_listing_and_gives_up_its_hold_on_the_cache(data, mount):
    names = random.Random(0).sample(write(data, PHOTOS), 200)
    fast = mount(data)
    fast.warm(names)
    assert_found(fast, names)
    assert fast.status()["plans"][0]["state"] == "dormant"


@pytest.mark.parametrize("warmed", ["nothing", "images", "both"])
def test_each_samples_label_is_planned_with_its_image(data, mount, warmed):
    samples = [(f"images/{n:04}.jpg", f"labels/{n:04}.txt") for n in range(200)]
    names = write(data, [name for sample in samples for name in sample])
    fast = mount(data)
    if warmed == "nothing":
        os.listdir(fast / "images")
    else:
        fast.warm(names if warmed == "both" else names[::2])
    assert_found(fast, samples)


def test_names_of_every_length_are_read_from_a_listing(data, mount):
    names = sorted(write(data, [f"all/{'n' * length}.wav" for length in range(1, 252)]))
    (data / "all/empty").mkdir()
    fast = mount(data)
    walk(fast.path)
    assert_found(fast, names)


def test_a_dataset_that_has_grown_is_walked_again(data, mount):
    names = sorted(write(data, [f"clips/{n:03}.wav" for n in range(200)]))
    fast = mount(data)
    walk(fast.path)
    assert_found(fast, names)
    write(fast.path, ["clips/more/1.wav", "clips/zz.txt"])
    time.sleep(0.05)  # the listing of a folder that has only just changed is not kept
    walk(fast.path)
    assert_found(fast, [*names, "clips/more/1.wav"], seed=7)


@pytest.mark.parametrize(
    "pattern",
    [
        ["images/train/{:06}.jpg", "labels/train/{:06}.txt"],
        ["all/{}.png", "all/{}_mask.png"],
        ["all/img_{}.png", "all/mask_{}.png", "all/depth_{}.npy"],
        ["case_{:03}/image.nii.gz", "case_{:03}/segmentation.nii.gz"],
        ["leftImg8bit/a/{}_leftImg8bit.png", "gtFine/a/{}_gtFine_labelIds.png"],
        ["alone/{}.flac"],
    ],
)
def test_a_samples_files_are_learned_from_a_few(pattern):
    def sample(number):
        return [each.format(number).encode() for each in pattern]

    opened = [b"annotations.json", *(p for n in (17, 4, 92, 55, 8, 61) for p in sample(n) * 2)]
    layout = Layout.of([*opened, sample(3)[0]])
    assert passing(layout.tests()[0], sample(700)) == sample(700)[:1]
    assert layout.paths(sample(700)[0]) == sample(700)
