"""What is refused, reported or left alone, where a guess could be wrong."""

import gzip
import json
import os
import pickle
import pprint
import sqlite3
import threading

import pytest
import zstandard

from cachefs.channel import Mount
from cachefs.errors import CachefsError, UsageError
from cachefs.orders.lists import limits, stream
from cachefs.orders.lists.reader import Index
from cachefs.orders.lists.reading import Options
from cachefs.orders.lists.view import View


def refusal(tree, content, **options):
    with pytest.raises(CachefsError) as caught:
        tree.read(content, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def lines(entries):
    return "".join(f"{entry}\n" for entry in entries)


@pytest.fixture
def small_head(monkeypatch):
    """Puts most of a short list beyond the sample."""
    monkeypatch.setattr(stream, "HEAD_BYTES", 512)
    monkeypatch.setattr(stream, "CHUNK_BYTES", 200)


def test_absolute_entries_may_lie_under_the_origin_the_mount_or_a_link_to_either(tree):
    files = tree.add(["a/1.jpg", "a/2.jpg", "a/3.jpg", "a/4.jpg"])
    (tree.scratch / "alias").symlink_to(tree.root / "a")
    entries = [tree.root / files[0], tree.mountpoint / files[1], tree.scratch / "alias/3.jpg"]
    result = tree.read(lines([*entries, "a//./4.jpg", f"{tree.root}2/a/1.jpg"]))
    assert (result.paths, result.missing) == (files, [f"{tree.root}2/a/1.jpg"])


def test_a_bind_mount_shows_a_subfolder(tree):
    files = tree.add(["sub/a/1.jpg", "2.jpg"])
    bind = tree.scratch / "bind"
    bind.symlink_to(tree.root / "sub")
    tree.view = View(Mount(str(bind), str(tree.root), "sub", 1), tree.probe)
    assert tree.read(f"{bind}/a/1.jpg\n{tree.root}/2.jpg\n").paths == files
    assert tree.read_file(bind / "a").paths == files[:1]


def test_a_name_as_written_wins_over_its_repair(tree):
    odd = [
        " a.jpg",
        "a.jpg ",
        "x\\a.jpg",
        '"a.jpg"',
        "#a.jpg",
        "a.jpg:12",
        "e\u0301.jpg",
        "a.jpg 0",
    ]
    tree.add([*odd, "a.jpg", "x/a.jpg", "\xe9.jpg"])
    assert tree.read(lines(odd)).paths == odd


def test_names_are_bytes(tree):
    files = tree.add(["caf\udce9.jpg", "line\nbreak", "-dash", "x" * 200 + "/" + "y" * 250, "a\r"])
    assert tree.read("\0".join(files) + "\0").paths == files
    assert tree.read(json.dumps(files)).paths == files


def test_a_stray_nul_does_not_make_a_list_nul_separated(tree):
    files = tree.add(["a.jpg", "b.jpg", "a\nb\nc"])
    assert tree.read("a.jpg,x\0y\nb.jpg,z\n").paths == files[:2]
    assert tree.read("a\nb\nc\0").paths == files[2:]


def test_missing_entries_are_counted_wherever_they_stand(tree):
    tree.add(["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
    for form in ("{}", "{} 0", "{},x", '{{"p": "{}"}}'):
        names = ["no.jpg", "a.jpg", "b.jpg", "gone", "c.jpg", "d.jpg", "z/z.png"]
        result = tree.read(lines(map(form.format, names)))
        assert sorted(result.missing) == ["gone", "no.jpg", "z/z.png"], form


def test_a_missing_name_is_not_taken_for_its_last_word(tree):
    tree.add(["a.jpg", "b.jpg", "c.jpg"])
    result = tree.read("a.jpg\nb.jpg\nold c.jpg\n")
    assert (result.paths, result.missing) == (["a.jpg", "b.jpg"], ["old c.jpg"])


def test_a_missing_split_is_not_taken_for_another(tree):
    tree.add(["train/1.jpg", "train/2.jpg", "1.jpg", "2.jpg"])
    assert tree.read("val/1.jpg\nval/2.jpg\n").paths == []


def test_a_field_that_is_constant_in_the_sample_is_not_taken_for_a_prefix(tree, small_head):
    files = tree.add([f"img/{i}.jpg" for i in range(100)])
    assert tree.read(lines(f"{i // 90} /old/img/{i}.jpg" for i in range(100))).paths == files


def test_a_plain_list_is_read_to_its_end_though_its_start_is_missing(tree, small_head):
    tree.add(["last.jpg"])
    result = tree.read(lines(f"gone/{i}.jpg" for i in range(200)) + "last.jpg\n")
    assert (result.paths, result.counts) == (["last.jpg"], {"missing": 200})


@pytest.mark.parametrize(
    ("usual", "late", "files"),
    [
        ("{} 0", "my late.jpg 1", ["my late.jpg"]),
        ("{} a dog", "my late.jpg rain", ["my late.jpg"]),
        ("u {}", "u flac -cds late.flac |", ["late.flac"]),
        ("{},0", "late, really.jpg,1", ["late, really.jpg"]),
        ("{},x", 'late.jpg,"one\n' + "more, text\n" * 50 + 'end"', ["late.jpg"]),
        ("{}", "late.jpg  # blurred", ["late.jpg"]),
        ("{}", "dir\\e\u0301.jpg ", ["dir/\xe9.jpg"]),
        ("{}", "folder", ["folder/1.jpg"]),
        ('{{"a": "{}"}}', '{"other": "late.png"}', ["masks/late.png"]),
    ],
)
def test_a_line_of_another_shape_beyond_the_sample(tree, small_head, usual, late, files):
    first = tree.add([f"img/{i}.jpg" for i in range(100)])
    tree.add([*files, "late.jpg"])
    result = tree.read(lines([*map(usual.format, first), late, usual.format(first[0])]))
    assert (result.paths, result.missing) == (first + files + first[:1], [])


@pytest.mark.parametrize("form", ["img/{}.jpg", " .\\img\\{}.jpg 1", "/old/img/{}.jpg,x", "{}.jpg"])
def test_only_a_sample_is_probed(tree, form):
    files = tree.add([f"img/{i}.jpg" for i in range(20)]) * 500
    with Index(str(tree.write(lines(form.format(i % 20) for i in range(10_000))))) as index:
        assert [p for batch in index.paths(tree.view, Options(), print) for p in batch] == files
    assert len(tree.probed) < 1000


def test_the_first_paths_come_before_the_list_ends(tree):
    files = tree.add(["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
    pipe = tree.scratch / "pipe"
    os.mkfifo(pipe)
    seen = threading.Event()

    def produce():
        with open(pipe, "w") as out:
            print(lines(files[:3]), end="", file=out, flush=True)
            seen.wait(20)
            out.write(files[3])

    threading.Thread(target=produce).start()
    with Index(str(pipe)) as index:
        batches = index.paths(tree.view, Options(), print)
        assert next(batches) == files[:3]
        seen.set()
        assert list(batches) == [files[3:]]


def test_two_bases_that_fit_are_both_named(tree):
    tree.add([f"{base}/{i}.png" for base in ("HR", "LR/X4") for i in (1, 2)])
    for content in ("1.png (2,2,3)\n2.png (2,2,3)\n", '["1.png", "2.png"]'):
        assert "--base HR or --base LR/X4" in refusal(tree, content)
    assert tree.read("1.png\n", bases=[str(tree.mountpoint / "HR")]).paths == ["HR/1.png"]


def test_the_root_and_the_lists_own_folder_may_both_fit(tree):
    tree.add(["1.png", "set/1.png"])
    assert "--base . or --base set" in refusal(tree, "1.png\n", at="set/list.txt")


def test_the_base_that_has_far_more_is_chosen_and_named(tree):
    files = tree.add([f"train/{i}.png" for i in range(9)])
    tree.add(["val/0.png", "val/1.png"])
    result = tree.read(lines(f"{i}.png" for i in range(9)))
    assert result.paths == files
    assert result.notes == ["one entry a line, paths under train/, such as 'train/0.png'"]


def test_several_bases_share_out_the_names_or_each_have_them(tree):
    tree.add(
        ["a/1.jpg", "b/2.jpg", *(f"{base}/{i}.png" for base in "ab" for i in (1, 2)), "a/3.png"]
    )
    shared = tree.read("1.jpg\n2.jpg\n", bases=["a", "b"])
    assert (shared.paths, shared.missing) == (["a/1.jpg", "b/2.jpg"], [])
    assert tree.read("1.png\n2.png\n3.png\n", bases=["a", "b"]).missing == ["b/3.png"]


@pytest.mark.parametrize(
    ("content", "template"),
    [
        ("71\n72\n", "videos/p1/{0}.mp4"),
        ("videoid,name,page_dir\n71,a dog,p1\n72,a cat,p1\n", "videos/{page_dir}/{videoid}.mp4"),
        ("videoid,page_dir\n71,p1\n81,p2\n", "videos/{page_dir}/{videoid}.mp4"),
        ('[{"vid": 71, "text": "a"}, {"vid": 72}]', "videos/p1/{vid}.mp4"),
    ],
)
def test_ids_are_refused_with_the_template_that_would_do(tree, content, template):
    tree.add(["videos/p1/71.mp4", "videos/p1/72.mp4", "videos/p2/81.mp4"])
    assert f"--template '{template}'" in refusal(tree, content)
    assert len(tree.read(content, templates=[template]).paths) == 2


def test_class_labels_are_not_taken_for_folders_to_warm(tree):
    tree.add(["cat/1.jpg", "dog/2.jpg"])
    assert "none was found" in refusal(tree, "x.jpg,cat\ny.jpg,dog\n")
    assert "--template" in refusal(tree, "x,cat\ny,dog\nz,dog\n")


def test_a_field_of_paths_that_is_not_found_is_named(tree):
    tree.add(["a.jpg", "b.jpg"])
    assert "not field {mask}" in tree.read("image,mask\na.jpg,a.png\nb.jpg,b.png\n").notes[0]


def test_a_base_in_the_first_line_decides_and_is_not_warmed(tree):
    tree.add(["a/1.flac", "a/2.flac", "b/1.flac", "c/3.flac", "c/4.flac", "c/5.flac"])
    assert tree.read(f"{tree.root}/a\n1.flac\t640\n").paths == ["a/1.flac"]
    assert tree.read(f"{tree.root}\na/1.flac\t640\n").paths == ["a/1.flac"]
    assert tree.read(f"{tree.root}/c\n3.flac\n4.flac\n").paths == ["c/3.flac", "c/4.flac"]


def test_a_prefix_is_replaced_only_at_a_folders_end(tree):
    tree.add(["a.wav", "2/b.wav"])
    for new in ("", ".", str(tree.root), f"{tree.mountpoint}/"):
        result = tree.read("/old/box/a.wav\n/old/box2/b.wav\n", prefixes=[f"/old/box={new}"])
        assert (result.paths, len(result.missing)) == (["a.wav"], 1)
    assert tree.read("s3://b/a.wav\n", prefixes=["s3://b/="]).paths == ["a.wav"]


def test_no_entry_leaves_the_origin_or_is_run(tree):
    tree.add(["a.jpg", "b.jpg", "c.jpg", "d.jpg", "secret.jpg"])
    (tree.scratch / "secret.jpg").touch()
    outside = ["../secret.jpg", "x/../../secret.jpg", f"{tree.root}/../secret.jpg"]
    result = tree.read(lines(["a.jpg", "b.jpg", "c.jpg", "d.jpg", *outside]))
    assert (len(result.paths), result.missing) == (4, outside)
    assert tree.read("secret\n", templates=["../{0}.jpg"]).paths == []
    assert tree.read("../secret.jpg\n").paths == []
    assert tree.read(f"u1 a.jpg\nu2 b.jpg\nu3 touch {tree.scratch}/ran |\n").paths[1] == "b.jpg"
    assert not (tree.scratch / "ran").exists()
    assert "outside" in refusal(tree, "secret.jpg\n", bases=[".."])


@pytest.mark.parametrize(
    "options",
    [{"templates": [t]} for t in ("{", "{}", "a.jpg", "{0!r}", "{0:q}", "{0:99999999}")]
    + [{"prefixes": [p]} for p in ("old", "=new")],
)
def test_malformed_options_are_wrong_usage(options):
    with pytest.raises(UsageError):
        Options.parse(**options)


def test_an_unknown_field_is_refused_with_the_known_ones(tree):
    assert "{videoid}, {dir}" in refusal(tree, "videoid,dir\n1,a\n", templates=["{vid}.mp4"])
    assert "{videoid}" in refusal(tree, '[{"videoid": 1}]', templates=["{0.__class__}.mp4"])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_sqlite(tree, pack):
    files = tree.add(["videos/b.mp4", "videos/a.mp4", "images/c.jpg"])
    database = sqlite3.connect(tree.scratch / "source.db")
    database.executescript("""
        CREATE TABLE meta (name, value); INSERT INTO meta VALUES ('version', 2);
        CREATE TABLE annos (id INTEGER PRIMARY KEY, video TEXT, feature BLOB);
        CREATE INDEX by_video ON annos (video, feature);
        INSERT INTO annos VALUES (1, 'b.mp4', zeroblob(9000)), (2, NULL, x'ff'), (3, 'a.mp4', 0);
        CREATE TABLE "odd "" name" (image); INSERT INTO "odd "" name" VALUES ('c.jpg');
        CREATE VIEW endless AS WITH RECURSIVE r(x) AS (SELECT 1 UNION ALL SELECT x FROM r)
            SELECT x FROM r;
    """)
    database.close()
    content = (tree.scratch / "source.db").read_bytes()
    result = tree.read(pack(content), at="odd?#%.db")
    assert (result.paths, result.missing) == (files, [])
    assert sorted(os.listdir(tree.root)) == ["images", "odd?#%.db", "videos"]
    assert "SQLite" in refusal(tree, pack(content[:100] + b"\xff" * 5000))


def test_paths_after_a_long_section_without_any(tree):
    files = tree.add(["a.jpg", "b.jpg"])
    boxes = [{"id": i, "segmentation": [[1.5] * 20]} for i in range(21_000)]
    content = json.dumps({"annotations": boxes, "images": [{"file_name": f} for f in files]})
    assert tree.read(content).paths == files


def test_hundreds_of_names_for_fields_lose_no_path(tree):
    files = tree.add([f"{i}.jpg" for i in range(300)])
    assert tree.read(lines(f'{{"clip_{i}": "{i}.jpg"}}' for i in range(300))).paths == files


BAD = {
    "binary": [
        bytes(range(256)) * 4,
        b"\0" * 100,
        b"PK\x03\x04zip",
        b"\xff\xd8\xff\xe0\0\x10\1\1\1",
    ],
    "damaged": [
        gzip.compress(os.urandom(500).hex().encode())[:-20],
        zstandard.compress(os.urandom(500).hex().encode())[:-20],
    ],
    "pickle": [pickle.dumps(["a.jpg"], protocol) for protocol in (2, 3, 4, 5)],
    "not valid JSON": [b'[{"a": "a.jpg"}, {"a": "b', b'{"a": "a.jpg"}\n{"a" 1}\n'],
    "nested more than": [b"[" * 100_000, b'{"a":' * 150 + b"1" + b"}" * 150],
}


@pytest.mark.parametrize("cause", BAD)
def test_unreadable_content_is_refused_with_its_cause(tree, cause):
    tree.add(["a.jpg"])
    for content in BAD[cause]:
        assert cause in refusal(tree, content)


def test_limits_on_size(tree, monkeypatch):
    tree.add(["a.jpg"])
    monkeypatch.setattr(limits, "LINE_CHARS", 1 << 20)
    monkeypatch.setattr(limits, "EXPANSION_GRACE", 2 << 20)
    assert "line longer than 1 MiB" in refusal(tree, b"a.jpg\n" + b"x" * (2 << 20))
    assert "record longer than 1 MiB" in refusal(tree, b'["' + b"x" * (4 << 20))
    for pack in (gzip.compress, zstandard.compress):
        assert "expands more than" in refusal(tree, pack(b"b.jpg\n" * (2 << 20)))
        assert b"b.jpg" not in tree.probed
    monkeypatch.setattr(limits, "DECOMPRESSED_BYTES", 100)
    assert "or beyond 0 GiB" in refusal(tree, gzip.compress(b"a.jpg\n" * 100))


@pytest.mark.parametrize("content", ["", "\n \n", "# nothing\n", "\ufeff", "[]", "\0"])
def test_an_empty_index_lists_nothing(tree, content):
    result = tree.read(content)
    assert (result.paths, result.counts) == ([], {})


def find(root, folder):
    for entry in os.scandir(root / folder):
        path = os.path.join(folder, entry.name)
        yield from find(root, path) if entry.is_dir() else [path]


def test_a_folder_is_everything_below_it_in_listing_order(tree):
    tree.add([f"set/{a}/{b}" for a in range(40) for b in ("x", "y/z", "w")] + ["set/top", "other"])
    os.mkfifo(tree.root / "pipe")
    expected = list(find(tree.root, "set"))
    assert tree.read_file(tree.mountpoint / "set").paths == expected
    assert tree.read("other\nset/\nother\n").paths == ["other", *expected, "other"]
    assert tree.read(lines(["./set", *expected])).paths == expected
    assert tree.read(lines(["./set", "./set/0", "./set/0/y"])).paths == expected
    assert "pipe" not in tree.read_file(tree.root).paths


def test_links_in_a_folder_are_followed_once_and_never_out(tree):
    tree.add(["set/a", "other/b"])
    (tree.root / "set/loop").symlink_to(".")
    (tree.root / "set/more").symlink_to("../other")
    (tree.root / "set/away").symlink_to(tree.scratch)
    result = tree.read_file(tree.root / "set")
    assert (sorted(result.paths), result.counts) == (["set/a", "set/more/b"], {"outside": 1})


@pytest.mark.parametrize("count", [3, 12, 700])
@pytest.mark.parametrize(
    "spell",
    [
        " ".join,
        ",".join,
        repr,
        pprint.pformat,
        lambda names: repr([(name, 7) for name in names]),
        lambda names: repr([[name, 7] for name in names]),
        lambda names: f"INSERT INTO t VALUES {str(list(enumerate(names)))[1:-1]};",
        lambda names: lines(f"| `{name}` | cat |" for name in names),
    ],
)
def test_a_printed_list_loses_no_name(tree, spell, count):
    names = tree.add([f"images/{n:04}.jpg" for n in range(count)])
    result = tree.read(spell(names))
    assert (result.paths, result.counts) == (names, {})
    assert len(result.notes[0]) < 200


@pytest.mark.parametrize("blank", ["", "NA"])
def test_a_column_that_is_blank_in_the_sample_is_taken_when_it_fills(tree, small_head, blank):
    images = tree.add([f"images/{n}.jpg" for n in range(100)])
    videos = tree.add([f"videos/{n}.mp4" for n in range(20)])
    rows = [f"{name},{blank},a cat" for name in images]
    rows += [f"{blank},{os.path.basename(name)},see cat.org" for name in videos]
    result = tree.read(lines(["image,video,caption", *rows]))
    assert (result.paths, result.counts) == (images + videos, {})
    assert result.notes[1:] == [
        "further down, also field {video} under videos/, such as 'videos/0.mp4'"
    ]


def test_a_folder_above_its_own_files_leaves_their_order_and_choice_alone(tree):
    names = tree.add([f"set/{folder}/{n:02}.jpg" for folder in "ab" for n in range(12)])
    (whole,) = tree.add(["set/0/only.jpg"])
    listed = [".", "set/", "set/0/", "set/a/", *names[:6], "set/b/", *names[12:]]
    assert tree.read(lines(listed)).paths == [whole, *names[:6], *names[12:]]


def test_a_template_is_suggested_for_ids_that_hold_a_folder(tree):
    ids = [f"{dish}/{n}" for dish in ("pie", "soup") for n in range(100, 110)]
    tree.add([f"images/{each}.jpg" for each in ids])
    assert "--template 'images/{0}.jpg'" in refusal(tree, lines(ids))
    frames = json.dumps({"frames": [{"file": f"./images/{each}"} for each in ids]})
    assert "--template '{file}.jpg'" in refusal(tree, frames)
