"""Takes a span from head start's buffer without copying it.

Its pieces are mapped side by side. So a tensor-parallel rank touches only its own slice of each tensor, and
the ranks of a node share the pages.
"""

import ctypes
import mmap
import os
from pathlib import Path
from typing import Any

import torch

from modelstage.pieces.naming import PIECE, piece_name
from modelstage_vllm.streaming.spans import Span

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
]
_libc.mmap.restype = ctypes.c_void_p


def map_buffered(folder: Path, span: Span) -> Any:
    """Bytes of the span's size, with the buffered ones in place. OSError if a piece is gone.

    They are the caller's own: a write stays in this process, and they outlive the pieces' files.
    """
    lead = span.offset % mmap.PAGESIZE
    # Python's mmap cannot choose an address, but this one holds the room, and frees all of it in the end.
    room = torch.frombuffer(mmap.mmap(-1, lead + span.size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    start, end = span.offset - lead, span.offset + span.buffered
    at = start
    while at < end:
        count = min(end - at, PIECE - at % PIECE)
        _map_over(room.data_ptr() + at - start, folder / piece_name(span.stored, at), at % PIECE, count)
        at += count
    return room[lead:]


def copy_buffered(folder: Path, span: Span) -> Any:
    """The same, for a demand. A mapping would show a write to its file after it has been verified."""
    data = torch.empty(span.size, dtype=torch.uint8, device="cpu")
    data[: span.buffered] = map_buffered(folder, span)[: span.buffered]
    return data


def _map_over(address: int, path: Path, offset: int, count: int) -> None:
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < offset + count:  # Touching what is not there would be fatal.
            raise OSError(f"{path} is too short")
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if _libc.mmap(address, count, access, flags, file.fileno(), offset) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
