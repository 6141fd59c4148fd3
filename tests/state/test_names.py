import random
from unittest import mock

import numpy as np
import pytest
from xxhash import xxh32_intdigest

from cachefs.state.columns import ROOT
from cachefs.state.editor import Editor
from cachefs.state.tables import Tables


@pytest.mark.parametrize("hash_bits", [32, 9], ids=["as it is", "with many collisions"])
def test_names_in_bulk_get_the_entries_that_they_would_one_by_one(hash_bits):
    def digest(name):
        return xxh32_intdigest(name) >> 32 - hash_bits

    tables = Tables(block_bytes=4096, lanes=2, rows=1 << 15)
    editor, rng, model = Editor(tables), random.Random(0), {}
    modules = (f"cachefs.state.{name}.xxh32_intdigest" for name in ("editor", "names", "tables"))
    with (
        mock.patch(next(modules), digest),
        mock.patch(next(modules), digest),
        mock.patch(next(modules), digest),
    ):
        editor.reset()
        editor.reindex()
        folders = [editor.ensure_entry(ROOT, b"%d" % number) for number in range(5)]
        for count in (1, 700, 3000, 700, 5000, 700):
            places = [(rng.choice(folders), b"%d" % rng.randrange(3000)) for _ in range(count)]
            places.append((ROOT, b"x" * 255))
            parents, names = zip(*places, strict=True)
            entries = editor.ensure_entries(np.array(parents, np.uint32), list(names)).tolist()
            for place, entry in zip(places, entries, strict=True):
                assert model.setdefault(place, entry) == entry
            assert {place: tables.find(*place) for place in model} == model
    assert sorted(model.values()) == list(range(folders[-1] + 1, folders[-1] + 1 + len(model)))
