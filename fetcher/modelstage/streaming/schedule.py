"""Decides which pieces are in the window, and who is handed them. It does no I/O and reads no clock.

Pieces are numbered in reading order, and the lowest that any rank still needs comes first. So a rank that
comes late or falls behind gets a second pass over what it missed, while the others wait for it.

| A piece is | Until                                             | Then it is | Action |
| absent     | it is needed, and there is room                   | reading    | Read   |
| reading    | Arrived                                           | ready      |        |
| ready      | it is the next of a rank that has Asked           | held       | Hand   |
| held       | every rank that was handed it has Released it     | ready      |        |
| ready      | nobody needs it, or a lower piece needs its room  | absent     | Drop   |
| not held   | Forgotten                                         | absent     | Drop   |

The window's size limits the pieces that are reading or ready. Held ones come on top of that, so no tensor is
too large for it, and a rank that is frozen or dead takes no room from the others. Reading also waits while a
rank has yet to take a window's worth of held pieces, or each rank could come to hold different large tensors.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_LATE_FACTOR = 3  # Replicas boot apart, so a rank that has yet to come gets longer than one that has stopped.


class Joined(NamedTuple):
    """A rank has come, and says which pieces it needs."""

    rank: int
    wants: Sequence[int]
    is_last: bool
    """No other rank is expected. Until then, every piece is kept."""


class Asked(NamedTuple):
    """It wants its next pieces."""

    rank: int


class Released(NamedTuple):
    """A rank has done with them."""

    pieces: Sequence[int]


class Left(NamedTuple):
    """What it holds stays held, since its tensors may live on."""

    rank: int


class Arrived(NamedTuple):
    """It is in the window, and has passed its checks."""

    piece: int


class Forgotten(NamedTuple):
    """They have failed a check together. None is held, and nothing is writing to one."""

    pieces: Sequence[int]


class Waited(NamedTuple):
    """This much time has passed."""

    seconds: float


class Read(NamedTuple):
    """Give it room in the window, and fill that."""

    piece: int


class Hand(NamedTuple):
    """Tell the rank where they are."""

    rank: int
    pieces: list[int]


class Drop(NamedTuple):
    """Its room is free again."""

    piece: int


class GoOnWithout(NamedTuple):
    """Nothing is kept any longer for these ranks, or with `late`, for those that have not come."""

    stopped: list[int]
    late: bool


Event = Joined | Asked | Released | Left | Arrived | Forgotten | Waited
Action = Read | Hand | Drop | GoOnWithout


@dataclass
class _Rank:
    """It has been handed its `wants` before `at`."""

    wants: Sequence[int]
    at: int = 0
    is_asking: bool = False
    counts: bool = False
    """Pieces are read and kept for it."""


@dataclass
class Schedule:
    """A rank is handed about `batch` bytes at once, and is waited for as long as `wait_seconds`."""

    sizes: Sequence[int]
    window: int
    batch: int
    wait_seconds: float
    is_gathering: bool = True
    """Ranks are still to come."""
    reading: set[int] = field(default_factory=set)
    present: set[int] = field(default_factory=set)
    """All but the absent ones."""
    held: Counter[int] = field(default_factory=Counter)
    """By how many ranks."""

    def __post_init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._needed = [0] * len(self.sizes)  # By how many ranks.
        self._ends = list(itertools.accumulate(self.sizes))
        self._next = 0  # Below it, no piece is both needed and absent.
        self._highest = 0  # Above it, none is present.
        self._unheld_bytes = 0
        self._has_had_rank = False
        self._still_seconds = 0.0
        self._actions: list[Action] = []

    def has_all(self, rank: int) -> bool:
        return self._ranks[rank].at == len(self._ranks[rank].wants)

    def on(self, event: Event) -> list[Action]:
        self._actions = []
        match event:
            case Joined(rank, wants, is_last):
                self._ranks[rank], self._has_had_rank, self._still_seconds = _Rank(wants), True, 0
                self._count(self._ranks[rank], True)
                if is_last:
                    self._stop_gathering()
            case Asked(rank):
                self._ranks[rank].is_asking = True
                self._count(self._ranks[rank], True)
            case Released(pieces):
                for piece in pieces:
                    self._release(piece)
            case Left(rank):
                self._count(self._ranks.pop(rank), False)
            case Arrived(piece):
                self.reading.remove(piece)
                self._still_seconds = 0
                self._drop_if_unneeded(piece)
            case Forgotten(pieces):
                for piece in self.present.intersection(pieces):
                    self.reading.discard(piece)
                    self._drop(piece)
            case Waited(seconds):
                self._wait(seconds)
        for number, each in self._ranks.items():
            if each.is_asking:
                self._hand_over(number, each)
        self._read_needed()
        return self._actions

    def _hand_over(self, number: int, rank: _Rank) -> None:
        pieces: list[int] = []
        size = 0
        while rank.at < len(rank.wants) and (not pieces or size < self.batch):
            if (piece := rank.wants[rank.at]) not in self.present or piece in self.reading:
                break
            if piece not in self.held:
                self._unheld_bytes -= self.sizes[piece]
            self.held[piece] += 1
            self._needed[piece] -= 1
            pieces.append(piece)
            rank.at, size = rank.at + 1, size + self.sizes[piece]
        if pieces:
            rank.is_asking, self._still_seconds = False, 0
            self._actions.append(Hand(number, pieces))

    def _read_needed(self) -> None:
        if self.reading and self._unheld_bytes + self.batch > self.window:
            return  # Reads begin a batch at a time, so that small pieces can share a request.
        awaited = [piece for piece in self.held if self._needed[piece]]
        while (piece := self._next) < len(self.sizes):
            if self._needed[piece] and piece not in self.present:
                # Ranks that are still to come may want what lies between, and must find room for it.
                if self.is_gathering and self._ends[piece] > self.window:
                    return
                lead = sum(self.sizes[each] for each in awaited if each < piece)
                if lead > self.window or not self._make_room(piece):
                    return
                self._read(piece)
            self._next = piece + 1

    def _make_room(self, piece: int) -> bool:
        """One piece always fits an empty window."""
        while self._unheld_bytes and self._unheld_bytes + self.sizes[piece] > self.window:
            if self._highest < piece:
                return False
            if (victim := max(self.present - self.reading - self.held.keys(), default=0)) <= piece:
                return False
            self._drop(victim)
        return True

    def _wait(self, seconds: float) -> None:
        self._still_seconds = 0 if self.reading else self._still_seconds + seconds
        if self.is_gathering:
            if self._has_had_rank and self._still_seconds >= _LATE_FACTOR * self.wait_seconds:
                self._stop_gathering()
                self._actions.append(GoOnWithout([], late=True))
        elif self._still_seconds >= self.wait_seconds:
            unfinished = {n: r for n, r in self._ranks.items() if r.counts and r.at < len(r.wants)}
            awaited = min((r.wants[r.at] for r in unfinished.values() if r.is_asking), default=0)
            if stopped := [n for n, rank in unfinished.items() if rank.wants[rank.at] < awaited]:
                for number in stopped:
                    self._count(self._ranks[number], False)
                self._actions.append(GoOnWithout(stopped, late=False))

    def _stop_gathering(self) -> None:
        self.is_gathering, self._still_seconds = False, 0
        for piece in sorted(self.present):
            self._drop_if_unneeded(piece)

    def _count(self, rank: _Rank, counts: bool) -> None:
        if counts != rank.counts:
            rank.counts = counts
            for piece in rank.wants[rank.at :]:
                self._needed[piece] += 1 if counts else -1
                self._next = min(self._next, piece)
                self._drop_if_unneeded(piece)

    def _read(self, piece: int) -> None:
        self.present.add(piece)
        self.reading.add(piece)
        self._unheld_bytes += self.sizes[piece]
        self._highest = max(self._highest, piece)
        self._actions.append(Read(piece))

    def _release(self, piece: int) -> None:
        self.held[piece] -= 1
        if not self.held[piece]:
            del self.held[piece]
            self._unheld_bytes += self.sizes[piece]
            self._drop_if_unneeded(piece)

    def _drop_if_unneeded(self, piece: int) -> None:
        is_ready = piece in self.present and piece not in self.reading and piece not in self.held
        if is_ready and not (self._needed[piece] or self.is_gathering):
            self._drop(piece)

    def _drop(self, piece: int) -> None:
        self._unheld_bytes -= self.sizes[piece]
        self.present.remove(piece)
        if self._needed[piece]:
            self._next = min(self._next, piece)
        self._actions.append(Drop(piece))
