"""Reads what head start fetched, on several threads so as to keep up with a fast link."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelstage.head_start.buffer import PIECE, piece_name
from modelstage.model.entries import Stored
from modelstage.model.headers import Tensor

_PIECES_AHEAD = 4  # For each thread.


@dataclass(frozen=True, slots=True)
class Due:
    """A tensor to deliver, of which the first `early` bytes are in the buffer."""

    stored: Stored
    tensor: Tensor
    early: int = 0


def read_early(folder: Path, dues: list[Due], threads: int) -> Iterator[Any]:
    """For each, an array of the tensor's size with its early bytes in it. OSError if a piece is gone."""
    with ThreadPoolExecutor(threads, thread_name_prefix="modelstage-early") as pool:
        pending: deque[tuple[Any, list[Future[None]]]] = deque()
        ahead = 0
        for due in dues:
            # numpy asks for huge pages, which makes first touching this much cheaper than with torch.empty.
            array = np.empty(due.tensor.size, np.uint8)
            pending.append((array, [pool.submit(_copy, *part) for part in _parts(folder, due, array)]))
            ahead += max(array.size, PIECE // 64)
            del array
            while ahead > threads * _PIECES_AHEAD * PIECE:
                ahead -= max(pending[0][0].size, PIECE // 64)
                yield _finished(*pending.popleft())
        while pending:
            yield _finished(*pending.popleft())


def _finished(array: Any, copies: list[Future[None]]) -> Any:
    for copy in copies:
        copy.result()
    return array


def _parts(folder: Path, due: Due, array: Any) -> Iterator[tuple[Path, int, Any]]:
    done = 0
    while done < due.early:
        offset = due.tensor.offset + done
        count = min(due.early - done, PIECE - offset % PIECE)
        yield folder / piece_name(due.stored, offset), offset % PIECE, array[done : done + count]
        done += count


def _copy(path: Path, offset: int, target: Any) -> None:
    with path.open("rb", buffering=0) as file:
        if os.preadv(file.fileno(), [target], offset) != len(target):
            raise OSError(f"{path} is too short")
