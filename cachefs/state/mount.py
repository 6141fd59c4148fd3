"""Everything that the supervisor makes once and each child inherits."""

from __future__ import annotations

import resource
import time

from cachefs.config import MountConfig
from cachefs.state.board import Board
from cachefs.state.editor import Editor
from cachefs.state.health import Health
from cachefs.state.tables import Tables, rows_that_fit
from cachefs.store.label import Label


class MountState:
    def __init__(self, config: MountConfig, label: Label, lanes: int) -> None:
        self.config, self.label = config, label
        self.tables = Tables(label.block_bytes, lanes, rows_that_fit(lanes))
        self.editor = Editor(self.tables)  # for the keeper alone
        self.board = Board(lanes)
        self.health = Health(self.board)  # each keeper starts from this blank one
        self.started_at = time.monotonic()
        self.descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.inotify_fd: int | None = None
        self.roles: dict[int, str] = {}  # by lane, for each child that this engine has
        self.supervisor_pid = 0
