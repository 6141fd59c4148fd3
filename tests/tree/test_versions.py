"""What the origin's word on a name means for its node and its content, with no origin at all."""

import math
import stat
import time
from types import SimpleNamespace

import numpy as np
import pytest

from cachefs.attrs import Attrs
from cachefs.config import MountConfig
from cachefs.origin.folder import Seen
from cachefs.origin.traits import Traits
from cachefs.state.columns import RETIRED, ROOT, UNPROVEN
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.store.label import Label
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.versions import Versions, trust_s

NFS = Traits(0, is_local=False, is_fuse=False, has_stable_inodes=True, numbers_names=False)
DISK = NFS._replace(is_local=True)
SSHFS = Traits(0, is_local=False, is_fuse=True, has_stable_inodes=False, numbers_names=True)
SAMBA = NFS._replace(has_stable_inodes=False)
FILE = Attrs(7, 100, 1, 0, 10**18 + 1, 10**18 + 1, stat.S_IFREG | 0o644, 1, 0, 0, 0)
CHMOD = {"ctime_ns": FILE.ctime_ns + 1, "mode": stat.S_IFREG | 0o600}


class Known:
    """Tables that know one cached file, "f"."""

    def __init__(self, traits):
        state = MountState(MountConfig("/o", "/m"), Label("/o", "", 4096, False), lanes=2)
        self.tables, self.editor = state.tables, state.editor
        self.editor.reset()
        self.editor.reindex()
        origin = SimpleNamespace(traits=traits, is_stable=lambda ino: traits.has_stable_inodes)
        self.root = origin.root = SimpleNamespace(server_inodes_until=-math.inf)
        cache = SimpleNamespace(drop=self.editor.clear_stamp)
        self.versions = Versions(state, origin, cache, NameLocks(), Invalidations(state), None)
        self.node = self.see()
        self.stamp = self.editor.ensure_stamp(self.node)

    def see(self, name=b"f", identity=1, **changes):
        self.entry = self.editor.ensure_entry(ROOT, name)
        seen = Seen(FILE._replace(**changes), identity)
        return self.versions.observe(self.entry, seen, time.monotonic())

    def content(self):
        if self.tables.node_stamp[self.node] != self.stamp:
            return "dropped"
        return "set aside" if self.tables.has(self.node, UNPROVEN) else "kept"


@pytest.mark.parametrize(
    ("traits", "changes", "is_same_node", "content"),
    [
        (NFS, {}, True, "kept"),
        (NFS, {"atime_ns": 5}, True, "kept"),
        (NFS, CHMOD, True, "set aside"),
        (NFS, {"mtime_ns": 5, "ctime_ns": 5}, True, "set aside"),
        (NFS, {"size": 200}, True, "dropped"),
        (NFS, {"ino": 8}, False, "dropped"),
        (NFS, {"identity": 2}, False, "dropped"),  # the number was used again
        (NFS, {"mode": stat.S_IFDIR | 0o755}, False, "dropped"),
        (SSHFS, {"ino": 8, "identity": 2}, True, "kept"),  # it was only renumbered
        (SSHFS, {"ino": 8, "size": 200}, False, "dropped"),
        (SAMBA, {"ino": 8}, True, "kept"),  # with `noserverino`
    ],
)
def test_a_node_lasts_while_it_is_the_same_file(traits, changes, is_same_node, content):
    known = Known(traits)
    assert (known.see(**changes) == known.node) == is_same_node
    assert known.tables.has(known.node, RETIRED) != is_same_node
    assert known.content() == content
    assert (known.tables.node_asked[known.node] != 0) == bool(changes.keys() - {"atime_ns"})


@pytest.mark.parametrize(
    ("traits", "was_written", "content"),
    [(DISK, False, "kept"), (DISK, True, "set aside"), (NFS, False, "set aside")],
)
def test_only_a_local_disks_inotify_vouches_for_content(traits, was_written, content):
    known = Known(traits)
    known.versions.vouch(known.entry)
    if was_written:
        known.versions.suspect(known.node)
    known.see(**CHMOD)
    assert known.content() == content


def test_without_a_ctime_only_a_number_of_the_servers_tells_files_apart():
    known = Known(SAMBA)
    known.root.server_inodes_until = time.monotonic()
    numbered_by_the_client = known.see(ino=8)
    assert numbered_by_the_client != known.node
    assert known.see(ino=9) == numbered_by_the_client


def test_a_comparison_that_a_change_overtakes_proves_nothing():
    known = Known(NFS)
    known.see(**CHMOD)
    known.versions.begin_proof(known.node)
    known.see(ctime_ns=5)
    assert not known.versions.end_proof(known.node, is_equal=True, is_racy=False)
    assert known.content() == "set aside"
    known.versions.begin_proof(known.node)
    assert known.versions.end_proof(known.node, is_equal=True, is_racy=False)
    assert known.content() == "kept"


def test_a_comparison_says_nothing_of_content_that_has_another_size():
    known = Known(NFS)
    known.see(**CHMOD)
    known.versions.begin_proof(known.node)
    known.see(size=200)
    assert not known.versions.end_proof(known.node, is_equal=False, is_racy=False)


@pytest.mark.parametrize(("identity", "is_shared"), [(1, True), (2, False), (0, False)])
def test_two_names_share_a_node_only_on_proof(identity, is_shared):
    known = Known(NFS)
    assert (known.see(b"other", identity) == known.node) == is_shared
    assert known.content() == "kept"


@pytest.mark.parametrize(
    ("age_s", "ttl_s", "trusted_s"),
    [(0, 3600, 2), (-99, 3600, 2), (100, 3600, 10), (1e7, 3600, 3600), (100, 1, 1), (0, 0, 0)],
)
def test_a_file_is_trusted_for_a_tenth_of_its_age(age_s, ttl_s, trusted_s):
    attrs = FILE._replace(mtime_ns=time.time_ns() - int(age_s * 1e9))
    assert np.isclose(trust_s(attrs, ttl_s), trusted_s, rtol=0.05)
    assert trust_s(attrs, math.inf) == math.inf
