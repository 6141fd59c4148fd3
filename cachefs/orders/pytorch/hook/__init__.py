"""What `cachefs run` injects into the training script's interpreter.

The hook only looks and tells: it draws no random number, consumes no index, starts no thread and
holds no mount open. What it sees goes over a socket to the `cachefs run` process, which does the
rest (`cachefs.orders.pytorch`).

That interpreter may be any CPython from 3.8 on, without cachefs. So this package is loaded by path
under another name, and uses relative imports, the standard library and torch, nothing else.
"""

SOCKET_VARIABLE = "CACHEFS_HOOK_SOCKET"
