"""The `cachefs` command, with a watch on all that feeding can wait for: `stalls.py FOLDER ...`.

Each wait of some length adds a line with its seconds to a file in FOLDER, named for the process.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cachefs.cli.main import main
from cachefs.daemon.keeper import Keeper
from cachefs.engines.direct.priming import Primer

_LOOK_S = 0.005
_WORTH_NOTING_S = 0.002


def watch(folder: Path) -> None:
    def timed(kind: str, call: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: Any) -> None:
            began = time.monotonic()
            call(*arguments)
            if (took_s := time.monotonic() - began) > _WORTH_NOTING_S:
                with (folder / kind).open("a") as file:
                    print(took_s, file=file)

        return run

    def start_watched(keeper: Keeper, start: Callable[[Keeper], None] = Keeper.start) -> None:
        def look() -> None:
            """The queue's own ticks hold the first lock, so a slow one shows too."""
            with keeper.usage.lock, keeper.state.tables.lock:
                pass

        def keep_looking() -> None:
            step = timed("keeper", look)
            while True:
                time.sleep(_LOOK_S)
                step()

        start(keeper)
        threading.Thread(target=keep_looking, daemon=True).start()

    Keeper.start = start_watched  # type: ignore[method-assign, assignment]
    Primer._search = timed("feeder", Primer._search)  # type: ignore[method-assign]


if __name__ == "__main__":
    watch(Path(sys.argv.pop(1)))
    main()
