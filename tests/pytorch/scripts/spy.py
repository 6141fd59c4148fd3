"""`spy.py LOG ARGS...` is `cachefs ARGS...`, and logs each plan command that the daemon accepts."""

import json
import sys
import time

from cachefs.channel import Channel, unpack_paths
from cachefs.cli.main import main

exchange = Channel.exchange


def logged_exchange(self, command, blob=b"", **arguments):
    reply, data = exchange(self, command, blob, **arguments)
    if command.startswith("plan."):
        paths = [path.decode() for path in unpack_paths(blob)]
        entry = {"command": command, "paths": paths, "time": time.monotonic()}
        print(json.dumps({**reply, **arguments, **entry}), file=log)
    return reply, data


if __name__ == "__main__":
    Channel.exchange = logged_exchange
    with open(sys.argv.pop(1), "w", buffering=1) as log:
        main()
