"""The fusepy engine's order of a path's files, with no mount."""

import errno
import stat

import numpy as np
import pytest

from cachefs.attrs import Attrs
from cachefs.engines.shared_inodes import SharedInodes
from cachefs.state.columns import NODES, ROOT
from cachefs.state.editor import Editor
from cachefs.state.tables import Tables


def test_a_reader_is_not_cut_to_the_size_of_a_newer_file_with_a_lower_row():
    editor = Editor(tables := Tables(4096, 1, 1 << 12))
    editor.reset()
    editor.reindex()
    inodes = SharedInodes(tables.birth)

    def add(size):
        return editor.add_node(ROOT, Attrs(size, size, 0, 0, 0, 0, stat.S_IFREG, 1, 0, 0, 0))

    def tell(node):
        inodes.tell("/f", lambda: (node, tables.attrs(node), 0), lambda node: False, 1)

    gone, old = add(1), add(9000)
    tell(old)
    assert inodes.opened("/f", 1, old, 1)
    with editor.rows.noting_revivals():
        editor.rows.vacate(NODES, editor.withdraw_nodes(np.array([gone])))
    new = add(10)
    assert new < old
    inodes.opened("/f", 2, new, 1)  # it took the name between the lookup and the open
    tell(new)
    inodes.require_current(2, is_read=False)
    with pytest.raises(OSError) as refusal:
        inodes.require_current(1, is_read=True)
    assert refusal.value.errno == errno.ESTALE
