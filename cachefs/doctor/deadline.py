"""Runs a function that may never return, because it touches a hung mount, and gives up in time.

A thread would not do: one that is stuck in the kernel keeps its process from exiting.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

Result = TypeVar("Result")

_PIPE_BYTES = 1 << 16


class NoAnswer(Exception):
    """The function had not returned when its time was up."""


def within(seconds: float, function: Callable[[], Result]) -> Result:
    """Call `function` in a child process, and return or raise what it does."""
    deadline = time.monotonic() + seconds
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        _answer(function, writer)
    os.close(writer)
    answer = bytearray()
    try:
        while select.select([reader], [], [], max(0.0, deadline - time.monotonic()))[0]:
            piece = os.read(reader, _PIPE_BYTES)
            if not piece:
                break
            answer += piece
        else:
            raise NoAnswer
    except BaseException:
        os.kill(child, signal.SIGKILL)  # not waited for: it may be beyond signals
        raise
    finally:
        os.close(reader)
    if os.waitpid(child, 0)[1]:
        raise NoAnswer
    result, error = pickle.loads(answer)
    if error:
        raise error
    return result


def _answer(function: Callable[[], object], pipe: int) -> NoReturn:
    code = 1
    try:
        # Whoever reads our parent's output waits until every copy of it is closed.
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nothing, stream)
        outcome: tuple[object, Exception | None]
        try:
            outcome = function(), None
        except Exception as error:
            outcome = None, error
        with open(pipe, "wb") as output:
            pickle.dump(outcome, output)
        code = 0
    finally:
        os._exit(code)
