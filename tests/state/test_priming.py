"""What servers note for the feeder, without a mount."""

import struct

from cachefs.engines.direct import priming
from cachefs.state.tables import Tables


def test_both_forms_of_forget_are_noted():
    tables = Tables(1 << 20, 3, 1 << 12)
    for node in range(1, 10):
        tables.told_until[node] = 5.0
    priming.note_forgotten(tables, 2, memoryview(struct.pack("<Q", 7)))
    priming.note_forgotten(tables, 0, memoryview(struct.pack("<I4x4Q", 2, 4, 1, 6, 3)))
    assert [node for node in range(1, 10) if not tables.told_until[node]] == [2, 4, 6]
