"""Which files make each sample of one dataset: what its records suggest, and what was opened.

What was opened wins. Guesses serve for samples not yet seen, unless those seen refute them.
Files are places (`cachefs.orders.announce.place_of`). Does no I/O.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

MAX_INDEX = 100_000_000  # larger indices are ids, not positions, and would cost 16 bytes each
TRIAL_SAMPLES = 32
USELESS_PRECISION = 0.45  # below it, most of what is fetched would never be read
EXACT_SHARE = 0.9


@dataclass
class _Score:
    """How predictions of one kind compare with real opens."""

    samples: int = 0
    predicted: int = 0
    opened: int = 0
    right: int = 0

    def add(self, predicted: list[bytes], opened: list[bytes]) -> None:
        self.samples += 1
        self.predicted += len(predicted)
        self.opened += len(opened)
        self.right += len(set(predicted).intersection(opened))

    @property
    def useless(self) -> bool:
        # A file that each worker opens once, for whichever sample comes first, is no such case.
        is_tried = self.samples >= TRIAL_SAMPLES and 4 * self.predicted >= self.samples
        return is_tried and self.right < USELESS_PRECISION * self.predicted

    @property
    def exact(self) -> bool:
        needed = EXACT_SHARE * max(self.predicted, self.opened)
        return self.samples >= TRIAL_SAMPLES and self.right >= needed


class SampleFiles:
    def __init__(self, same_file: Callable[[bytes, bytes], bool]) -> None:
        self._same_file = same_file
        # A sample's files are one NUL-joined value, shared between the lists where they agree.
        self._guessed: list[bytes | None] = []
        self._opened: list[bytes | None] = []
        self._guesses, self._memory = _Score(), _Score()
        self._trial: list[tuple[int, list[bytes]]] = []  # the first samples that opened files
        self._trial_misses = 0
        self.shared: set[bytes] = set()  # files that hold many samples: no plan names them whole
        self.refitted = False
        self.some_guess: bytes | None = None
        self.samples_seen = 0
        self.files_seen = 0

    @property
    def guesses_refuted(self) -> bool:
        return self._guesses.useless

    @property
    def erratic(self) -> bool:
        """The same index opens other files each time."""
        return self._memory.useless

    def examples(self) -> list[tuple[int, list[bytes]]] | None:
        """Real opens for better guesses to be made from, if any are needed. None: ask later."""
        if len(self._trial) < TRIAL_SAMPLES and self.samples_seen < 4 * TRIAL_SAMPLES:
            return None
        return self._trial if self._trial_misses > (1 - EXACT_SHARE) * TRIAL_SAMPLES else []

    def expect_better_guesses(self) -> None:
        if not self.refitted:  # else another rank is sending them already
            self._guessed = [None] * len(self._guessed)
        self.refitted, self._guesses = True, _Score()

    def guess(self, index: int, places: list[bytes]) -> None:
        if places:
            self.some_guess = places[0]
        joined = b"\0".join(dict.fromkeys(places))
        if self._make_room(index) and joined != self._guessed[index]:
            if self._guessed[index] is not None:
                self._opened[index] = None  # the script has rearranged its dataset
            self._guessed[index] = joined

    def observe(self, index: int, places: list[bytes]) -> None:
        self.samples_seen += 1
        self.files_seen += len(places)
        if not self._make_room(index):
            return
        guessed, before = self._guessed[index], self._opened[index]
        if before is not None:
            self._memory.add([each for each in _split(before) if each not in self.shared], places)
        else:
            expected = [self._as_opened(each, places) for each in _split(guessed or b"")]
            if expected:
                self._guesses.add(expected, places)
            if places and len(self._trial) < TRIAL_SAMPLES:
                self._trial.append((index, places))
                self._trial_misses += set(expected) != set(places)
        joined = b"\0".join(places)
        self._opened[index] = guessed if joined == guessed else joined

    def is_settled(self, index: int) -> bool:
        """Whether seeing the sample loaded would add nothing."""
        if not 0 <= index < len(self._opened):
            return False
        return self._opened[index] is not None or bool(self._guessed[index] and self._guesses.exact)

    def files(self, indices: list[int]) -> list[bytes]:
        """The best prediction of what loading `indices` will open, without immediate repeats."""
        use_opened, use_guessed = not self.erratic, not self.guesses_refuted
        places: list[bytes] = []
        previous = None
        for index in indices:
            if 0 <= index < len(self._opened):
                joined = self._opened[index] if use_opened else None
                if joined is None and use_guessed:
                    joined = self._guessed[index]
                if joined and joined != previous:
                    places += joined.split(b"\0")
                    previous = joined
        return [place for place in places if place not in self.shared] if self.shared else places

    def _as_opened(self, guess: bytes, opened: list[bytes]) -> bytes:
        """A right guess may name its file through a link. Finding out costs a look at the mount."""
        if guess in opened or self.guesses_refuted:
            return guess
        return next((place for place in opened[:8] if self._same_file(guess, place)), guess)

    def _make_room(self, index: int) -> bool:
        if len(self._opened) <= index < MAX_INDEX:
            more = [None] * (index + 1 - len(self._opened))
            self._guessed += more
            self._opened += more
        return 0 <= index < MAX_INDEX


def _split(joined: bytes) -> list[bytes]:
    return joined.split(b"\0") if joined else []
