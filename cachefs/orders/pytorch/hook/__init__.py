"""What `cachefs run` and `cachefs hook install` put into the training script's interpreter.

The hook only looks and tells: it draws no random number, consumes no index, starts no thread and
holds no mount open. What it sees goes over a socket to a listener in another process, which does
the rest (`cachefs.orders.pytorch`).

That interpreter may be any CPython from 3.7 on, without cachefs. So this package is loaded by path
under another name, and uses relative imports, the standard library and torch, nothing else.
"""

SOCKET_VARIABLE = "CACHEFS_HOOK_SOCKET"


def install(dataloader: object, python: str) -> None:
    """Patch `torch.utils.data.dataloader`. Outside `run`, `python` is used to start a listener."""
    from . import patches
    from .link import link

    link.unless_given_a_listener_use(python)
    patches.install(dataloader)
