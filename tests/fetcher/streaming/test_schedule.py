"""The schedule against a model of a pod, in many seeded orders of events."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from modelstage.streaming.schedule import (
    Arrived,
    Asked,
    Drop,
    Forgotten,
    GoOnWithout,
    Hand,
    Joined,
    Left,
    Read,
    Released,
    Schedule,
    Waited,
)

WAIT = 4
SEEDS = [
    pytest.param(range(250), id="some"),
    pytest.param(range(250, 2000), id="many", marks=pytest.mark.slow),
]


@dataclass
class Rank:
    wants: list[int]
    keeps: int
    """How many of its latest pieces it holds on to, as for a large tensor."""
    got: list[int] = field(default_factory=list)
    holds: list[int] = field(default_factory=list)
    state: str = "absent"
    is_asking: bool = False
    most_held: int = 0


class Pod:
    """Knows the pieces only from the schedule's actions, and refuses any action that would do harm."""

    def __init__(self, seed, *, skips=True):
        self.seed, self.chance = seed, (chance := random.Random(seed))
        self.sizes = [chance.choice([1, 1, 2, 5, 16]) for _ in range(chance.randint(1, 40))]
        self.window, self.batch = chance.choice([0, 8, 20, 60, 1000]), chance.choice([0, 3, 10])
        self.schedule = Schedule(self.sizes, self.window, self.batch, WAIT)
        self.ranks = [
            Rank(self.some_pieces() if skips else [*range(len(self.sizes))], chance.choice([0, 1, 1, 9]))
            for _ in range(chance.randint(1, 5))
        ]
        self.reading, self.ready = set(), set()
        self.reads, self.given_up = Counter(), []
        self.seconds = self.most_present = 0

    def some_pieces(self):
        """All, a pipeline stage's, or some experts'."""
        every = [*range(len(self.sizes))]
        first, last = sorted(self.chance.choices(range(len(every) + 1), k=2))
        return self.chance.choice(
            [every, every[first:last], [n for n in every if self.chance.random() < 0.6]]
        )

    def held(self):
        return {piece for rank in self.ranks for piece in rank.holds}

    def bytes_of(self, pieces):
        return sum(self.sizes[piece] for piece in pieces)

    def tell(self, event):
        for action in self.schedule.on(event):
            match action:
                case Read(piece):
                    self.on_read(piece)
                case Hand(number, pieces):
                    rank = self.ranks[number]
                    assert rank.is_asking, self.seed
                    assert pieces == rank.wants[len(rank.got) :][: max(1, len(pieces))], self.seed
                    assert self.ready.issuperset(pieces), self.seed
                    assert self.bytes_of(pieces[:-1]) <= self.batch, self.seed
                    rank.got, rank.holds, rank.is_asking = rank.got + pieces, rank.holds + pieces, False
                    rank.most_held = max(rank.most_held, self.bytes_of(rank.holds))
                case Drop(piece):
                    assert piece in self.ready - self.held(), self.seed
                    self.ready.remove(piece)
                case GoOnWithout(stopped, _):
                    assert not any(self.ranks[number].is_asking for number in stopped), self.seed
                    self.given_up.append(action)

    def on_read(self, piece):
        assert piece not in self.reading | self.ready, self.seed
        self.reading.add(piece)
        self.reads[piece] += 1
        self.most_present = max(self.most_present, self.bytes_of(self.reading | self.ready))
        unheld, room = (self.reading | self.ready) - self.held(), max(self.window, self.sizes[piece])
        assert any(piece in r.wants[len(r.got) :] for r in self.ranks if r.state in ("running", "frozen"))
        assert self.bytes_of(unheld) <= room, self.seed

    def join(self, number):
        rank = self.ranks[number]
        rank.state = "running"
        self.tell(
            Joined(number, rank.wants, all(each.state not in ("absent", "lost") for each in self.ranks))
        )

    def go_on(self, number):
        rank = self.ranks[number]
        count = max(0, len(rank.holds) - rank.keeps)
        released, rank.holds = rank.holds[:count], rank.holds[count:]
        self.tell(Released(released))
        assert self.schedule.has_all(number) == (rank.got == rank.wants), self.seed
        if rank.got == rank.wants:
            self.leave(number, "done")
        else:
            rank.is_asking = True
            self.tell(Asked(number))

    def leave(self, number, state):
        self.ranks[number].state, self.ranks[number].is_asking = state, False
        self.tell(Left(number))

    def arrive(self, piece):
        self.reading.remove(piece)
        self.ready.add(piece)
        self.tell(Arrived(piece))

    def spoil(self, last):
        """It completes a check that some pieces before it are part of too."""
        pieces = {*range(max(0, last - 3), last)} - self.reading - self.held() | {last}
        self.reading.remove(last)
        self.ready.add(last)
        self.tell(Forgotten(sorted(pieces)))
        assert not pieces & self.ready, self.seed

    def wait(self):
        self.seconds += 1
        self.tell(Waited(1))

    def mishap(self):
        chance = self.chance
        rank = self.ranks[number := chance.randrange(len(self.ranks))]
        match chance.choice(["time", "freeze", "thaw", "die", "late", "spoil"]), rank.state:
            case "time", _:
                for _ in range(chance.randint(1, 4 * WAIT)):
                    self.tell(Waited(1))
            case "freeze", "running":
                rank.state = "frozen"
            case "thaw", "frozen":
                rank.state = "running"
            case "die", "running" | "frozen":
                self.leave(number, "dead")
            case "late", "absent" | "lost":
                rank.state = "lost" if rank.state == "absent" else "absent"
            case "spoil", _ if self.reading:
                self.spoil(chance.choice(sorted(self.reading)))

    def run(self, mishaps=0.0):
        """Until every rank that can has ended. Time passes only when nothing else can happen."""
        pace = [self.chance.choice([0.1, 1, 10]) for _ in range(len(self.ranks) + 1)]
        for _ in range(20_000):
            steps = [(self.arrive, piece, pace[-1]) for piece in sorted(self.reading)]
            for number, rank in enumerate(self.ranks):
                if rank.state == "absent" or (rank.state == "running" and not rank.is_asking):
                    steps.append((self.join if rank.state == "absent" else self.go_on, number, pace[number]))
            if self.chance.random() < mishaps:
                self.mishap()
            elif steps:
                ((step, argument, _),) = self.chance.choices(steps, [weight for *_, weight in steps])
                step(argument)
            elif any(rank.state == "running" for rank in self.ranks):
                assert any(rank.state in ("frozen", "lost") for rank in self.ranks), self.seed
                self.wait()
            else:
                return
        raise AssertionError(f"Seed {self.seed} never ends.")

    def check_end(self):
        assert all(rank.got == rank.wants for rank in self.ranks if rank.state != "dead"), self.seed
        assert (self.reading, self.ready) == (set(), self.held()), self.seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_when_nobody_is_late_each_wanted_piece_is_read_once_and_nobody_waits(seeds):
    for pod in map(Pod, seeds):
        pod.run()
        pod.check_end()
        assert pod.reads == Counter({piece for rank in pod.ranks for piece in rank.wants}), pod.seed
        assert (pod.seconds, pod.given_up) == (0, []), pod.seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_every_rank_that_lives_gets_its_pieces_whatever_befalls_the_others(seeds):
    for pod in map(Pod, seeds):
        pod.run(mishaps=pod.chance.choice([0.03, 0.3]))
        for rank in pod.ranks:
            rank.state = {"frozen": "running", "lost": "absent"}.get(rank.state, rank.state)
        pod.run()
        pod.check_end()


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_rank_that_is_frozen_or_never_comes_is_waited_for_once(seeds):
    for pod in map(Pod, seeds):
        if is_frozen := pod.chance.random() < 0.5:
            pod.join(0)
            pod.go_on(0)
        if pod.ranks[0].state != "done":
            pod.ranks[0].state = "frozen" if is_frozen else "lost"
        pod.run()
        assert all(rank.got == rank.wants for rank in pod.ranks[1:]), pod.seed
        assert pod.given_up in ([], [GoOnWithout([0] if is_frozen else [], late=not is_frozen)]), pod.seed
        assert pod.seconds == len(pod.given_up) * (WAIT if is_frozen else 3 * WAIT), pod.seed
        assert max(pod.reads.values(), default=1) == 1, pod.seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_ranks_that_hold_more_than_the_window_take_little_more_memory_than_one(seeds):
    for pod in (Pod(seed, skips=False) for seed in seeds):
        pod.run()
        most_held = max(rank.most_held for rank in pod.ranks)
        assert pod.most_present <= 2 * pod.window + most_held + max(pod.sizes), pod.seed


def test_a_slow_store_is_not_taken_for_a_rank_that_has_stopped():
    schedule = Schedule([1] * 4, window=2, batch=1, wait_seconds=WAIT)
    assert schedule.on(Joined(0, range(4), is_last=False)) == [Read(0), Read(1)]
    assert schedule.on(Asked(0)) + schedule.on(Waited(100 * WAIT)) == []
    assert schedule.on(Arrived(0)) == [Hand(0, [0])]
    assert schedule.is_gathering
