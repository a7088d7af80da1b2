"""Pieces as head start leaves them, and how much of a volume they take."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from modelstage import StagedModel
from modelstage.pieces.folder import PieceFolder
from modelstage.pieces.layout import Piece, cut
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.system.files import make_private_folder


def pieces_of(staged: StagedModel, path: str) -> list[Piece]:
    """As a load with default options cuts this shard."""
    return cut(prove(staged, Policy()), path)


def fill_head_start(
    folder: Path,
    staged: StagedModel,
    files: Mapping[str, bytes],
    keep: Callable[[int], bool] = lambda number: True,
) -> Path:
    """As a sidecar fills its head start folder."""
    make_private_folder(folder)
    for path in staged.main_shards:
        for number, piece in enumerate(pieces_of(staged, path)):
            if keep(number) and (claim := PieceFolder(folder, 0).claim(piece)):
                claim.write(files[path][piece.offset : piece.end])
                claim.seal()
    return folder


def bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total


@contextlib.contextmanager
def sampling(measure: Callable[[], int], seconds: float = 0.005) -> Iterator[list[int]]:
    """What `measure` gives, again and again, until the block ends."""
    samples, ended = [0], threading.Event()

    def work() -> None:
        while not ended.wait(seconds):
            samples.append(measure())

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield samples
    finally:
        ended.set()
        thread.join()
