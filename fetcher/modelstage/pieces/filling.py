"""Fetches pieces into a folder with our own client, where there is no streamer."""

import contextlib
from collections.abc import Callable, Iterator

from modelstage.pieces.folder import PieceFolder, State, Writer
from modelstage.pieces.layout import Piece
from modelstage.stores.interface import Store
from modelstage.system.resources import usable_cores
from modelstage.system.tasks import gather_or_cancel


def pieces_at_once() -> int:
    return min(32, max(8, 4 * usable_cores()))


async def fill(
    store: Store, folder: PieceFolder, pieces: Iterator[Piece], on_written: Callable[[Piece], None]
) -> None:
    """Those that others have written or claimed are passed over. Raises OSError if a write fails."""

    async def work() -> None:
        for piece in pieces:
            if folder.look(piece) is State.MISSING and (claim := folder.claim(piece)):
                with contextlib.closing(claim):
                    await store.copy(piece.stored, claim.write, piece.offset, piece.end)
                    claim.seal(Writer.PREFETCHER)
                on_written(piece)

    await gather_or_cancel(work() for _ in range(pieces_at_once()))
