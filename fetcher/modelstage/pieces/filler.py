"""Downloads pieces into a folder with our own client, whose every read is tied to the shard's version."""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from modelstage.pieces.folder import Claim, PieceFolder, State
from modelstage.pieces.layout import LARGEST_PIECE, Piece
from modelstage.stores.interface import Store
from modelstage.system.tasks import gather_or_cancel

REQUESTS = 8
"""How many at once. S3 gives a connection about 90 MB/s, and a core takes about ten times that."""
_REQUEST_PIECES = 24  # Each is an open file.
_KEEP_SECONDS = 0.25

OnWritten = Callable[[Piece], None]


async def fill(
    store: Store,
    folder: PieceFolder,
    pieces: Iterable[Piece],
    on_written: OnWritten,
    until: Callable[[], bool] = lambda: False,
) -> None:
    """It takes from `pieces` as it goes, `until` it is to stop. Raises OSError if a write fails."""
    runs = itertools.takewhile(lambda _: not until(), runs_of(pieces, LARGEST_PIECE))

    async def work() -> None:
        for run in runs:
            await fill_run(store, folder, run, on_written)

    await gather_or_cancel(work() for _ in range(REQUESTS))


def runs_of(pieces: Iterable[Piece], most: int) -> Iterator[list[Piece]]:
    """Neighbours that share a request, since one costs as much processor time as some megabytes do."""
    run: list[Piece] = []
    for piece in pieces:
        if run and (
            not piece.follows(run[-1]) or piece.end - run[0].offset > most or len(run) == _REQUEST_PIECES
        ):
            yield run
            run = []
        run.append(piece)
    if run:
        yield run


async def fill_run(store: Store, folder: PieceFolder, run: list[Piece], on_written: OnWritten) -> None:
    """Those that others have written or claimed are passed over."""
    left = iter(run)
    while True:
        with contextlib.ExitStack() as cleanup:
            claims = collections.deque[Claim]()
            for piece in left:
                if folder.look(piece) is State.MISSING and (claim := folder.claim(piece)):
                    claims.append(cleanup.enter_context(contextlib.closing(claim)))
                elif claims:
                    break
            if not claims:
                return
            await _copy(store, claims, on_written)


async def _copy(store: Store, claims: collections.deque[Claim], on_written: OnWritten) -> None:
    first, kept_at = claims[0].piece, time.monotonic()
    at = first.offset

    def write(chunk: bytes) -> None:
        nonlocal at, kept_at
        data = memoryview(chunk)
        while data:
            size = min(len(data), claims[0].piece.end - at)
            claims[0].write(data[:size])
            at, data = at + size, data[size:]
            if at == claims[0].piece.end:
                claims[0].seal()
                on_written(claims.popleft().piece)
        if time.monotonic() - kept_at > _KEEP_SECONDS:
            kept_at = time.monotonic()
            for claim in claims:
                claim.keep()

    await store.copy(first.stored, write, at, claims[-1].piece.end)
