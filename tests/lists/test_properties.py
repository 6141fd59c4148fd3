"""Any names, written by the standard library in any format and cut anywhere, are read back."""

import contextlib
import csv
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from cachefs.errors import CachefsError
from cachefs.orders.lists import document, stream
from cachefs.orders.lists.dialects import line_batches
from cachefs.orders.lists.resolve import Resolver
from cachefs.orders.lists.table import entries
from tests.lists.origins import Origin

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)

words = st.text("ab1 ,;'\"#-é\\\udce9|", min_size=0, max_size=6)
names = st.lists(
    st.tuples(st.sampled_from(["", "d/", "d e/f/"]), words), min_size=1, max_size=8
).map(lambda pairs: [f"{folder}n{word}{i}.jpg" for i, (folder, word) in enumerate(pairs)])
captions = st.text('xy ,;"\n', max_size=10)


@contextlib.contextmanager
def origin(files):
    with tempfile.TemporaryDirectory() as scratch:
        tree = Origin(Path(scratch))
        tree.add(files)
        yield tree


def cut(text, size):
    return [text[i : i + size] for i in range(0, len(text), size)]


@quick
@given(
    names, st.sampled_from(["{}\n", "{}\r\n", "{}\0", "./{}\n", "{} 7\n", "0af3  {}\n", "{}\t1\n"])
)
def test_lists(files, form):
    with origin(files) as tree:
        result = tree.read("".join(map(form.format, files)))
    assert (result.paths, result.missing) == (files, [])


@quick
@given(
    names, st.data(), st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
)
def test_csv(files, data, delimiter, quoting):
    order = data.draw(st.permutations(range(3)))
    rows = [["path", "label", "text"]] + [[file, 3, data.draw(captions)] for file in files]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        [row[i] for i in order] for row in rows
    )
    with origin(files) as tree:
        result = tree.read(text.getvalue())
    assert (result.paths, result.missing) == (files, [])


@quick
@given(names, st.sampled_from(["array", "lines", "keys", "section"]), st.booleans())
def test_json(files, shape, escaped):
    def dump(value):
        return json.dumps(value, ensure_ascii=escaped)

    records = [{"n": i, "f": file} for i, file in enumerate(files)]
    text = {
        "array": dump(records),
        "lines": "\n".join(map(dump, records)),
        "keys": dump(dict.fromkeys(files, 1)),
        "section": dump({"about": {"v": 1}, "data": {"train": records}}),
    }[shape]
    with origin(files) as tree:
        assert tree.read(text).paths == files


@quick
@given(st.text("a \r\n", max_size=30), st.integers(1, 9))
def test_lines_do_not_depend_on_where_the_text_is_cut(text, size):
    def read(pieces):
        return [line for batch in line_batches(pieces, "\n") for line in batch]

    assert read(cut(text, size)) == read([text])


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text().map("{}.jpg".format),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text("ab", max_size=2), inner),
    max_leaves=12,
)


def strings(value):
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return [text for member in inner for text in strings(member)]
    return [value] if isinstance(value, str) else []


@quick
@given(st.lists(st.fixed_dictionaries({"v": values})), st.integers(1, 40), st.integers(1, 80))
def test_json_loses_no_name_wherever_it_is_cut(records, size, window):
    value = {"count": 123456, "data": {"all": records}}
    with mock.patch.object(document, "_WINDOW_CHARS", window):
        tables = list(document.json_tables(cut(json.dumps(value, indent=1), size)))
    found = [
        e for t in tables for name in t.names for cell in t.column(name) for e in entries(cell)
    ]
    assert sorted(e for e in found if e.endswith(".jpg")) == sorted(strings(value))
    assert "123456" in found


steps = st.sampled_from(["a", "b.jpg", ".", "..", "", " ", "c.jpg "])


@quick
@given(st.sampled_from(["", "./", "../", "/", "ROOT/"]), st.lists(st.lists(steps, max_size=3)))
def test_rewriting_a_batch_whole_gives_what_entry_by_entry_would(lead, entries):
    with (
        origin(["b.jpg", "a/b.jpg", "a/a/b.jpg"]) as tree,
        mock.patch.multiple(stream, HEAD_BYTES=1, CHUNK_BYTES=40),
    ):
        late = (lead.replace("ROOT", str(tree.root)) + "/".join([*e, "b.jpg"]) for e in entries)
        text = "b.jpg\n" * 10 + "\n".join(late)
        whole = tree.read(text)
        with mock.patch.object(Resolver, "_rewrite", return_value=[]):
            singly = tree.read(text)
    assert (whole.paths, whole.counts) == (singly.paths, singly.counts)


pieces = st.sampled_from(
    [*'\n\n\0\r\t ,;|"{}[]:#/\\', "..", "a.jpg", "d", "1", "path", '{"a":', "\udcff"]
)


@settings(quick, max_examples=200)
@given(st.lists(pieces, max_size=20).map("".join), st.sampled_from([(), ["{1}"], ["{stem}.jpg"]]))
def test_any_content_is_read_or_refused_in_one_line(content, templates):
    with origin(["a.jpg", "d/1"]) as tree:
        try:
            assert set(tree.read(content, templates=templates).paths) <= {"a.jpg", "d/1"}
        except CachefsError as error:
            assert "\n" not in str(error)
