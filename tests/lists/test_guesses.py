"""A guess gives the files that the rows mean, or is refused with a hint that gives them."""

import json
import re
import shlex
import sqlite3

import pytest

from cachefs.errors import CachefsError
from tests.lists.test_choices import lines, refusal
from tests.lists.test_families import Family

IDS = [f"{letter * 5}-{n}_x{letter * 2}" for n, letter in enumerate("abcdefghijkl")]
CLASSES = ["rowing", "air drumming", "judo"]
CLIPS = [(CLASSES[n % 3], each, 5 + n, 15 + n) for n, each in enumerate(IDS)]
KINETICS = "label,youtube_id,time_start,time_end,split\n" + lines(
    f"{label},{each},{start},{end},train" for label, each, start, end in CLIPS
)
VIDEOS = [f"videos/{each}.mp4" for each in IDS]
FRAMES = [(drive, n) for drive in ("drive_a", "drive_b") for n in range(20)]


def clips(form, rows=CLIPS):
    return [form.format(*row) for row in rows]


def strays(folder):
    return tuple(f"{folder}/{label}/unlisted_000001_000011.mp4" for label in CLASSES)


HINTED = {
    "clips named by id and times": Family(
        KINETICS, clips("train/{1}_{2:06}_{3:06}.mp4"), ("train/x.mp4",), at="annotations/train.csv"
    ),
    "the same in class folders": Family(
        KINETICS,
        clips("train/{0}/{1}_{2:06}_{3:06}.mp4"),
        strays("train"),
        at="annotations/train.csv",
    ),
    "one row for each class": Family(
        lines(f"{label},{each}" for label, each, *_ in CLIPS[:3]),
        clips("{0}/{1}.avi", CLIPS[:3]),
        strays("."),
    ),
    "class folders spelled otherwise": Family(
        KINETICS, clips("train/c{2}x/{1}_{2:06}_{3:06}.mp4"), at="annotations/train.csv"
    ),
    "numeric ids in class folders": Family(
        lines(f"{CLASSES[n % 3]},{100 + n}" for n in range(9)),
        [f"{CLASSES[n % 3]}/{100 + n}.jpg" for n in range(9)],
        strays("."),
    ),
    "frames deep below a drive": Family(
        lines(f"day/{drive} {n} l" for drive, n in FRAMES),
        [f"day/{drive}/image_02/data/{n:010}.png" for drive, n in FRAMES],
        tuple(f"day/{drive}/velodyne/{n}.x/scan.bin" for drive, n in FRAMES),
    ),
    "a prefix and a suffix": Family(
        lines(f'{each}, 30.000, 40.000, "/m/09x0r,/m/1"' for each in IDS),
        [f"audio/Y{each}_30.000.wav" for each in IDS],
    ),
    "a suffix after an id with a folder": Family(
        lines(f"ulm/ulm_{n:06}" for n in range(9)),
        [f"leftImg8bit/train/ulm/ulm_{n:06}_leftImg8bit.png" for n in range(9)],
    ),
    "numbered folders": Family(
        "id,fold\n" + lines(f"{each},{n % 3}" for n, each in enumerate(IDS)),
        [f"audio/fold{n % 3}/{each}.wav" for n, each in enumerate(IDS)],
    ),
    "a source named in every row": Family(
        "id,source\n" + lines(f"{each},batch1.csv" for each in IDS), VIDEOS, ("batch1.csv",)
    ),
    "one thumbnail for every row": Family(
        "id,thumb\n" + lines(f"{each},none.png" for each in IDS), VIDEOS, ("none.png",)
    ),
    "a calibration beside numeric ids": Family(
        lines(f"{n} calib.txt" for n in range(9)), [f"im/{n}.png" for n in range(9)], ("calib.txt",)
    ),
    "a file named in the title": Family("made from all.txt\n" + lines(IDS), VIDEOS, ("all.txt",)),
    "a file above numeric ids": Family(
        "all.txt\n" + lines(range(100, 110)), [f"{n}.jpg" for n in range(100, 110)], ("all.txt",)
    ),
    "a licence beside the records": Family(
        json.dumps({"info": {"terms": "TERMS.md"}, "clips": [{"id": each} for each in IDS]}),
        VIDEOS,
        ("TERMS.md",),
    ),
    "a root beside the records": Family(
        json.dumps({"root": "videos", "clips": [{"id": each} for each in IDS]}),
        VIDEOS,
        ("videos/unlisted.mp4",),
    ),
    "classes beside the records": Family(
        json.dumps({"classes": CLASSES, "clips": [{"y": c[0], "vid": c[1]} for c in CLIPS]}),
        clips("{0}/{1}.mp4"),
        strays("."),
    ),
    "ids as keys": Family(
        json.dumps({"database": {each: {"subset": "val"} for each in IDS}}),
        [f"val/v_{each}.mp4" for each in IDS],
    ),
    "row numbers that are folders too": Family(
        lines(f"{n},{each}" for n, each in enumerate(IDS)), VIDEOS, ("0/a.png", "1/a.png")
    ),
    "boxes by frame number": Family(
        lines(f"{n // 2 + 1},{n % 2 + 1},912,484,97,109" for n in range(20)),
        [f"seq/img1/{n // 2 + 1:06}.jpg" for n in range(20)],
        at="seq/gt/gt.txt",
    ),
    "times that are names too": Family(
        lines(f"{each},{n}" for n, each in enumerate(IDS)),
        VIDEOS,
        tuple(f"{n}.png" for n in range(12)),
    ),
    "transcripts": Family(
        lines(f"LJ001-{n:04}|Printing, in the only sense|printing" for n in range(9)),
        [f"wavs/LJ001-{n:04}.wav" for n in range(9)],
    ),
}
BOXES = [f"street/shot_{n}.jpg" for n in range(3)]
READ = {
    "a folder again for each of its frames": Family(
        lines(f"{drive} 0 l" for drive, _ in FRAMES[:1] * 3 + FRAMES[-1:] * 3),
        ["drive_a/0.png", "drive_b/0.png"],
    ),
    "names after #, then boxes": Family(
        lines(f"# {name}\n449 330 122 149 0.0 -1.0\n1 2 3 4 0.5 1" for name in BOXES),
        [f"images/{name}" for name in BOXES],
        ("images/449.jpg",),
    ),
    "names and sizes after #": Family(
        lines(f"# {name} 1024 768\n449 330 122 149" for name in BOXES), BOXES
    ),
    "many boxes for each image": Family(
        "name,box_id,x\n" + lines(f"{BOXES[n // 10]},b{n},7" for n in range(30)),
        [BOXES[n // 10] for n in range(30)],
    ),
    "annotation ids that are images' names too": Family(
        json.dumps(
            {
                "images": [{"id": n, "file_name": f"{n:04}.jpg"} for n in (1, 2)],
                "annotations": [{"id": n, "image_id": 1} for n in range(1, 12)],
            }
        ),
        ["im/0001.jpg", "im/0002.jpg"],
        tuple(f"im/{n:04}.jpg" for n in range(12)),
    ),
    "segments of one recording": Family(
        lines(f"utt_{n} talk.wav {n}.0 {n}.9" for n in range(9)), ["talk.wav"] * 9
    ),
    "a frame count that is a frame's name too": Family(
        "v1 2 0\nv2 3 1\n", ["v1/img_00002.jpg", "v2/img_00003.jpg"]
    ),
    "text files as samples": Family(
        lines(f"docs/{n}.txt,pos" for n in range(4)), [f"docs/{n}.txt" for n in range(4)]
    ),
    "a brace range": Family(
        "shard-{0008..0011}.tar\n", [f"wds/shard-{n:04}.tar" for n in range(8, 12)]
    ),
    "ranges as OpenCLIP joins them": Family(
        "a/{0..1}.tar::{b,c}/0.tar\n", ["a/0.tar", "a/1.tar", "b/0.tar", "c/0.tar"]
    ),
    "a range as NeMo spells it": Family(
        '{"tarred": "/old/audio__OP_0..2_CL_.tar"}', [f"audio_{n}.tar" for n in range(3)]
    ),
    "a range in a configuration": Family(
        'urls: "s-{0..2}.tar"\nworkers: 4\n', [f"s-{n}.tar" for n in range(3)]
    ),
    "braces in a real name": Family("a{1..2}.jpg\nb.jpg\n", ["a{1..2}.jpg", "b.jpg"], ("a1.jpg",)),
    "YAML that lists the samples": Family("train:\n- a.jpg\n- b.jpg\n", ["a.jpg", "b.jpg"]),
}


def hinted_options(message):
    return {"templates": shlex.split(re.search(r"give --template ('[^']*')", message)[1])}


@pytest.mark.parametrize("name", HINTED)
def test_a_refusal_has_a_hint_that_gives_the_listed_files(tree, name):
    text, files, decoys, _, at = HINTED[name]
    tree.add([*files, *decoys])
    options = hinted_options(refusal(tree, text, at=at))
    assert tree.read(text, at, **options).paths == files


@pytest.mark.parametrize("name", READ)
def test_a_sound_reading_is_taken_and_said(tree, name):
    text, files, decoys, _, at = READ[name]
    tree.add([*files, *decoys])
    result = tree.read(text, at)
    assert (result.paths, result.missing, len(result.notes)) == (files, [], 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (KINETICS, "only folders (train/air drumming and train/judo and train/rowing) for 12 rows"),
        ("id,source\n" + lines(f"{each},all.csv" for each in IDS), "only all.csv for 12 rows"),
        (lines(f"{each}.mp4,logo.png" for each in IDS), "but none was found"),
        ("path: .\nepochs: 3\nlr: 0.1\n", "with --template"),
        ("data:\n  list: all.csv\n  size: 3\nlr: 0.1\n", "only all.csv"),
        (lines(f"train,{n}" for n in range(2)), "only folders (train)"),
        ("path,label\n", "no rows"),
        ("# a.jpg\n# b.jpg\n", "remove the #"),
    ],
)
def test_without_the_files_there_is_a_cause_and_no_hint(tree, text, cause):
    tree.add([*strays("train"), "all.csv", "logo.png"])
    message = refusal(tree, text, at="annotations/train.csv")
    assert cause in message and "give --template" not in message


def test_a_folder_that_holds_few_of_the_names_must_be_confirmed(tree):
    files = tree.add(["other/0.png", "other/1.png"])
    text = lines(f"{n}.png" for n in range(10))
    assert "only 2 of 10 sampled entries are under other/" in refusal(tree, text)
    assert "give --base other" in refusal(tree, text)
    assert tree.read(text, bases=["other"]).paths == files


def test_a_hint_starts_from_the_base_that_was_given(tree):
    tree.add(VIDEOS)
    options = hinted_options(refusal(tree, lines(IDS), bases=["videos"]))
    assert tree.read(lines(IDS), bases=["videos"], **options).paths == VIDEOS


def test_a_small_table_does_not_speak_for_a_database(tree):
    tree.add([*VIDEOS, "README.md"])
    with sqlite3.connect(tree.scratch / "db") as database:
        database.executescript("CREATE TABLE about (doc); CREATE TABLE clips (id);")
        database.execute("INSERT INTO about VALUES ('README.md')")
        database.executemany("INSERT INTO clips VALUES (?)", zip(IDS))
    with pytest.raises(CachefsError, match=re.escape("--template 'videos/{id}.mp4'")):
        tree.read_file(tree.scratch / "db")


def test_the_missing_part_of_a_range_is_counted(tree):
    files = tree.add(["s-0.tar", "s-1.tar"])
    result = tree.read("s-{0..3}.tar\nt-{0..99999999999}.tar\n")
    assert (result.paths, result.counts) == (files, {"missing": 3})
