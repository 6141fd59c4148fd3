"""Lists in the shapes that datasets ship them, each in every spelling, with no flag to spare."""

import bz2
import gzip
import json
import lzma
import unicodedata
from typing import NamedTuple

import pytest
import zstandard

from tests.lists.origins import Origin


class Family(NamedTuple):
    text: str
    files: list  # in the order expected
    decoys: tuple = ()  # also at the origin
    options: dict | None = None
    at: str | None = None


def json_lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


SUM = "9e107d9d372bb6826bd81d3542a419d6"
TEXT = {
    "plain": Family(
        "b/2.jpg\na/é 1.jpg\n-rf\nb/2.jpg\n", ["b/2.jpg", "a/é 1.jpg", "-rf", "b/2.jpg"]
    ),
    "label after, base below the root": Family(
        "n1/n1_7.JPEG 0\nn2/café noir.JPEG 1\nn2/--x.JPEG 1\n",
        ["train/n1/n1_7.JPEG", "train/n2/café noir.JPEG", "train/n2/--x.JPEG"],
        ("val/n1/n1_8.JPEG", "0/x.JPEG", "1/x.JPEG"),
    ),
    "base far down": Family(
        "n1/a.JPEG 1\nn1/b.JPEG 2\n", ["I/Data/CLS/train/n1/a.JPEG", "I/Data/CLS/train/n1/b.JPEG"]
    ),
    "relative to the list": Family(
        " ./images/train/1.jpg\n./images/train/2.jpg \n",
        ["set/images/train/1.jpg", "set/images/train/2.jpg"],
        at="set/train.txt",
    ),
    "labels beside images": Family(
        " ./images/1.jpg\n./images/my 2.jpg\n",
        ["set/images/1.jpg", "set/labels/1.txt", "set/images/my 2.jpg", "set/labels/my 2.txt"],
        options={"templates": ["{0}", "labels/{stem}.txt"]},
        at="set/train.txt",
    ),
    "up from the list": Family(
        "../img/1.jpg\n../img/2.jpg\n", ["set/img/1.jpg", "set/img/2.jpg"], at="set/lists/a.txt"
    ),
    "one name in two folders": Family(
        "01_s1.png (240,240,3)\n01_s2.png (240,240,3)\n",
        ["HR/01_s1.png", "LR/X4/01_s1.png", "HR/01_s2.png", "LR/X4/01_s2.png"],
        options={"bases": ["HR", "LR/X4"]},
    ),
    "folders of frames, and a count that is a folder too": Family(
        "301 100 (360,640,3)\n302 100 (360,640,3)\n",
        ["sharp/301/0.png", "sharp/302/0.png"],
        ("sharp/100/0.png",),
    ),
    "folders with spaces": Family(
        "playing guitar/v1 30 5\nsurfing/v2 31 6\nair drumming/v3 9 1\n",
        ["playing guitar/v1/0.jpg", "surfing/v2/0.jpg", "air drumming/v3/0.jpg"],
    ),
    "ids in named fields": Family(
        'videoid,name,page_dir,contentUrl\n71,"A dog, ""Rex""\nruns",p1,https://example.com/71.mp4\n'
        "072,Cat,p2,https://example.com/072.mp4\n",
        ["videos/p1/71.mp4", "videos/p2/072.mp4"],
        ("videos/p1/9.mp4",),
        {"templates": ["{page_dir}/{videoid}.mp4"]},
    ),
    "ids alone": Family(
        "010001\n000002\n",
        ["JPEG/010001.jpg", "Ann/010001.xml", "JPEG/000002.jpg", "Ann/000002.xml"],
        options={"templates": ["JPEG/{0}.jpg", "Ann/{0}.xml"]},
    ),
    "ids to pad": Family(
        "7  1\n12 -1\n",
        ["img/000007.jpg", "img/000012.jpg"],
        options={"templates": ["{0:06d}.jpg"]},
    ),
    "another machine's base in line 1": Family(
        "/data/speech\n19-1.flac\t64000\n19-2.flac\t32000\n",
        ["speech/19-1.flac", "speech/19-2.flac"],
        ("speech/unlisted.flac",),
    ),
    "utterances, archives and commands": Family(
        "u1 wavs/u1.wav\nu2 feats.ark:1234\nu3 flac -cds a.flac |\nu4 sox b.wav -t wav - |\n",
        ["wavs/u1.wav", "feats.ark", "a.flac", "b.wav"],
    ),
    "offsets into archives": Family(
        "u1 a.ark:12\nu2 a.ark:340\nu3 b.ark:12[0:9]\n", ["a.ark", "b.ark"]
    ),
    "pairs": Family(
        "img/a.jpg mask/a.png\nimg/b.jpg mask/b.png\n",
        ["img/a.jpg", "mask/a.png", "img/b.jpg", "mask/b.png"],
    ),
    "pairs from one set": Family(
        "1 s/a.wav s/b.wav\n0 s/b.wav s/a.wav\n", ["s/a.wav", "s/b.wav", "s/b.wav", "s/a.wav"]
    ),
    "pairs under two bases": Family(
        "image;mask\na.jpg;a.png\nb.jpg;NA\n", ["img/a.jpg", "gt/a.png", "img/b.jpg"]
    ),
    "checksums": Family(f"{SUM}  ./a b.jpg\n{SUM} *c.jpg\n", ["a b.jpg", "c.jpg"]),
    "checksums of bare names": Family(f"{SUM}  ./a b\n{SUM}  ./c\n", ["a b", "c"]),
    "tagged checksums": Family(
        f"MD5 (a b.jpg) = {SUM}\nMD5 (c.jpg) = {SUM}\n", ["a b.jpg", "c.jpg"]
    ),
    "a label that is a folder too": Family(
        "label,path\ncat,cat/1.jpg\ndog,dog/2.jpg\n", ["cat/1.jpg", "dog/2.jpg"], ("cat/3.jpg",)
    ),
    "the folder in another field": Family(
        "file,class\n1.jpg,cat\n1.jpg,dog\n2.jpg,dog\n",
        ["train/cat/1.jpg", "train/dog/1.jpg", "train/dog/2.jpg"],
        ("train/cat/2.jpg",),
    ),
    "names spread over parts": Family(
        "a.jpg\nb.jpg\nc.jpg\nd.jpg\n", ["part1/a.jpg", "part2/b.jpg", "part1/c.jpg", "part3/d.jpg"]
    ),
    "name and path of one file": Family(
        "name,path\n1.jpg,a/1.jpg\n2.jpg,a/2.jpg\n", ["a/1.jpg", "a/2.jpg"], ("b/1.jpg", "b/2.jpg")
    ),
    "stray quotes in captions": Family(
        'id\tpath\tsentence\n1\ta.mp3\t"Hello\n2\tb.mp3\tbye"\n3\tc.mp3\tso\n',
        ["clips/a.mp3", "clips/b.mp3", "clips/c.mp3"],
    ),
    "a caption that names a file": Family(
        "a.jpg,a dog\nb.jpg,x.jpg\nc.jpg,a cat\nd.jpg,rain\n",
        ["a.jpg", "b.jpg", "c.jpg", "d.jpg"],
        ("x.jpg",),
    ),
    "numbered captions": Family(
        "a.jpg#0\tA dog .\nb.jpg#0\tA cat, sat\n", ["im/a.jpg", "im/b.jpg"]
    ),
    "bars and a stand-in folder": Family(
        "DUMMY/s1/a.wav|1|Hi, you\nDUMMY/s2/b.wav|2|Yes\n", ["s1/a.wav", "s2/b.wav"]
    ),
    "boxes between the paths": Family(
        "p/a.jpg\n2\n1 2 3 4\n5 6 7 8\np/b.jpg\n1\n1 2 3 4\n", ["p/a.jpg", "p/b.jpg"]
    ),
    "a leading slash that means the base": Family(
        "/a/abbey/1.jpg 0\n/b/bar/2.jpg 1\n", ["data/a/abbey/1.jpg", "data/b/bar/2.jpg"]
    ),
    "any number of files a line": Family(
        "0 a.jpg b.jpg c.jpg\n1 d.jpg\n1 e.jpg f.jpg\n", [f"{c}.jpg" for c in "abcdef"]
    ),
    "several files in a field": Family(
        'id,frames\n1,"a.jpg;b.jpg"\n2,"c.jpg;d.jpg"\n', [f"{c}.jpg" for c in "abcd"]
    ),
    "a label that is a file too": Family("f0 1\nf1 0\n", ["f0", "f1"], ("0", "1")),
    "decimal commas": Family("sep=;\npath;y\na/1.jpg;1,5\na/2.jpg;2,5\n", ["a/1.jpg", "a/2.jpg"]),
    "one pair from another machine": Family("/old/a.jpg /old/b.png\n", ["a.jpg", "b.png"]),
    "made on Windows": Family(
        "D:\\sets\\pets\\cat\\1.jpg,0\nD:\\sets\\pets\\dog\\2.jpg,1\n", ["cat/1.jpg", "dog/2.jpg"]
    ),
    "file URLs": Family("file:///old/a%20b.jpg\nfile:///old/c.jpg\n", ["a b.jpg", "c.jpg"]),
    "markup": Family(
        '<set>\n<image id="0" name="a b.jpg"/>\n<image id="1" name="c.jpg"/>\n</set>\n',
        ["a b.jpg", "c.jpg"],
    ),
}
JSON = {
    "one long line": Family(
        '[{"video": "42.mp4", "caption": "a dog"}, {"video": "é.mp4", "caption": ["x", "y"]}]',
        ["videos/42.mp4", "videos/é.mp4"],
    ),
    "lines from another machine": Family(
        json_lines(
            {"audio_filepath": "/old/box/wav/a.wav", "text": "yes", "snr": float("nan")},
            {"audio_filepath": "/old/box/wav/b.wav", "text": "no"},
        ),
        ["wav/a.wav", "wav/b.wav"],
    ),
    "lines with a prefix to replace": Family(
        json_lines({"audio": {"path": "/old/box/a.wav"}}),
        ["new/a.wav"],
        ("a.wav",),
        {"prefixes": ["/old/box=new"]},
    ),
    "sections": Family(
        json.dumps(
            {
                "info": {"url": "http://example.com/a.jpg", "version": "1.0"},
                "annotations": [{"id": 1, "image_id": 2, "bbox": [1.5, 2]}],
                "images": [
                    {"file_name": f"{c}.jpg", "url": f"http://example.com/val/{c}.jpg"}
                    for c in "ba"
                ],
                "categories": [{"name": "cat"}],
            },
            indent=1,
        ),
        ["val/b.jpg", "val/a.jpg"],
        ("cat/1.jpg",),
        at="annotations/val.json",
    ),
    "ids in one section": Family(
        '{"info": {"year": 1}, "annotations": [{"image_id": 9}, {"image_id": 25}]}',
        ["im/0009.jpg", "im/0025.jpg"],
        options={"templates": ["im/{image_id:04d}.jpg"]},
    ),
    "splits of different shapes": Family(
        '{"classes": ["im", "gt"], "train": [{"image": "./im/1.nii.gz", "label": "./gt/1.nii.gz"}],'
        ' "test": ["./im/2.nii.gz"]}',
        ["im/1.nii.gz", "gt/1.nii.gz", "im/2.nii.gz"],
        ("im/3.nii.gz",),
    ),
    "paths as keys": Family(
        '{"a/1.jpg": 3, "a/2.jpg": {"w": 1}, "a/3.jpg": []}', ["a/1.jpg", "a/2.jpg", "a/3.jpg"]
    ),
    "ids as keys": Family(
        '{"database": {"v_1": {"subset": "train"}, "v_2": {"subset": "val"}}}',
        ["train/v_1.mp4", "val/v_2.mp4"],
        options={"templates": ["{subset}/{key}.mp4"]},
    ),
    "classes as keys": Family(
        '{"cat": ["1.jpg"], "dog": ["1.jpg", "2.jpg"]}',
        ["cat/1.jpg", "dog/1.jpg", "dog/2.jpg"],
        ("cat/2.jpg",),
    ),
    "rows as arrays": Family(
        '{"labels": [["0/a.png", 0], ["1/b.png", 1]]}', ["0/a.png", "1/b.png"]
    ),
    "columns": Family(
        '{"path": {"0": "a.jpg", "1": "b.jpg"}, "y": {"0": 1, "1": 0}}', ["a.jpg", "b.jpg"]
    ),
    "folder and name apart": Family(
        '{"images": [{"filepath": "val", "filename": "a.jpg"}, '
        '{"filepath": "train", "filename": "b.jpg"}]}',
        ["val/a.jpg", "train/b.jpg"],
        ("train/a.jpg",),
    ),
    "lists inside records": Family(
        json_lines(
            {"id": "r1", "sources": [{"source": "a.wav"}, {"source": "b.wav"}]},
            {"id": "r2"},
            {"id": "r3", "sources": [{"source": "c.wav"}]},
        ),
        ["a.wav", "b.wav", "c.wav"],
    ),
    "a root beside the names": Family(
        '{"root": "set/a", "files": ["1.jpg", "2.jpg"]}',
        ["set/a/1.jpg", "set/a/2.jpg"],
        ("set/a/3.jpg",),
    ),
    "bare names": Family('["b", "a"]', ["b", "a"]),
}

BYTE_SPELLINGS = {
    "as it is": lambda text: text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without BOM": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank lines and comments": lambda text: f"# made by hand, v1.0\n\n{text}\n \n# end\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstandard.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


def check(scratch, family, spellings):
    tree = Origin(scratch)
    tree.add([*family.files, *family.decoys])
    for name, spell in spellings.items():
        result = tree.read(spell(family.text), family.at, **family.options or {})
        assert (result.paths, result.missing) == (family.files, []), (name, result.notes)
        assert len(result.notes) == 1, name


@pytest.mark.parametrize("name", TEXT)
def test_text(tmp_path, name):
    titled = {"title": lambda text: f"Training set (exported 2021)\n\n{text}".encode()}
    check(tmp_path, TEXT[name], BYTE_SPELLINGS | titled)


@pytest.mark.parametrize("name", JSON)
def test_json(tmp_path, name):
    check(tmp_path, JSON[name], BYTE_SPELLINGS)
