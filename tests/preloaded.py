"""Runs the `cachefs` command in forks of an interpreter that has imported the package already.

Imports are nine tenths of the CPU time of a `mount`, and the tests make a thousand. A fork has the
environment and limits of the moment at which the interpreter began, so tests of how the command
starts keep to real processes; see `tests/conftest.py`.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import traceback

from tools import CHECKOUT

IMPORTED = "cachefs.daemon.launch", "cachefs.cli.main", "cachefs.cli.mount", "cachefs.cli.warm"
LONGEST_REQUEST = 1 << 17
UNIMPORTANT = "PYTEST_CURRENT_TEST", "OPENBLAS_NUM_THREADS"  # the daemon sets the second itself


class Preloaded:
    def __init__(self):
        self.environment = _environment()
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-m", __name__, "cachefs"]  # `unmount` knows a daemon by that
        with theirs:
            self._process = subprocess.Popen(command, stdin=theirs, cwd=CHECKOUT)

    def close(self):
        self._requests.close()
        self._process.wait()

    def is_current(self):
        return _environment() == self.environment

    def run(self, arguments, timeout, input=""):
        """As `subprocess.run` with its output captured as text."""
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(_memory_file()) for _ in range(3)]
            streams[0].write(input)
            streams[0].seek(0)
            ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
            request = json.dumps([os.getcwd(), *map(os.fsdecode, arguments)]).encode()
            socket.send_fds(self._requests, [request], [f.fileno() for f in (*streams, theirs)])
            theirs.close()
            pid = int(ours.recv(16))
            ours.settimeout(timeout)
            try:
                code = int(ours.recv(16))
            except TimeoutError:
                os.kill(pid, signal.SIGKILL)
                raise subprocess.TimeoutExpired(arguments, timeout) from None
            for stream in streams:
                stream.seek(0)
            return subprocess.CompletedProcess(arguments, code, *(s.read() for s in streams[1:]))


def _environment():
    return {name: value for name, value in os.environ.items() if name not in UNIMPORTANT}


def _memory_file():
    return open(os.memfd_create("stream"), "w+", errors="surrogateescape")


def _serve():
    modules = {name: importlib.import_module(name) for name in IMPORTED}
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, LONGEST_REQUEST, 4)
        if not request:
            return
        if not os.fork():
            requests.close()
            _be_the_command(modules["cachefs.cli.main"].main, json.loads(request), descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _be_the_command(main, request, descriptors):
    *streams, answers = descriptors
    code = 1
    try:
        os.write(answers, b"%d" % os.getpid())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        folder, *sys.argv[1:] = request
        os.chdir(folder)
        main()
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os.write(answers, b"%d" % code)
        os._exit(code)


if __name__ == "__main__":
    _serve()
