"""Makes a rank's tensors of the pieces that it holds: as views on the host, or as copies on a device."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from modelstage.status.logs import log
from modelstage.streaming.messages import Delivery
from modelstage.streaming.window import address_of

_MAP_FIXED = 0x10
_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE and MREMAP_FIXED.
_ALREADY_PINNED = 712  # cudaErrorHostMemoryAlreadyRegistered.
_ACCESS = mmap.PROT_READ | mmap.PROT_WRITE
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [_ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_long]
_libc.mremap.argtypes = [_ADDRESS, _SIZE, _SIZE, _INT, _ADDRESS]
_libc.madvise.argtypes = [_ADDRESS, _SIZE, _INT]
_libc.mmap.restype = _libc.mremap.restype = _ADDRESS


class MappedPieces:
    """Pieces side by side, without a copy. A write stays in this process. It is unmapped with its last view.

    All but the last piece must be whole pages, as those of a large tensor are.
    """

    def __init__(self, window: int, pieces: Sequence[Delivery]) -> None:
        self.pieces = pieces
        self.size = pieces[-1].end - pieces[0].offset
        self._offset = pieces[0].offset
        self._views: list[weakref.ref[memoryview]] = []
        # Python's mmap cannot choose an address, so it only reserves the range, and unmaps it in the end.
        self._memory = memoryview(mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE))
        for piece in pieces:
            address, size = address_of(self._memory) + piece.offset - self._offset, piece.end - piece.offset
            _checked(_libc.mmap(address, size, _ACCESS, mmap.MAP_PRIVATE | _MAP_FIXED, window, piece.address))

    def view(self, offset: int, size: int, dtype: Any) -> Any:
        """By its offset in the shard. What shares its memory, even a numpy array, keeps its view alive."""
        at = offset - self._offset
        view = self._memory[at : at + size]
        if at % dtype.itemsize:  # Files need not align their tensors.
            return torch.frombuffer(view, dtype=torch.uint8).clone().view(dtype)
        self._views.append(weakref.ref(view))
        return torch.frombuffer(view, dtype=dtype)

    @property
    def is_in_use(self) -> bool:
        return any(view() is not None for view in self._views)

    def keep_what_is_in_use(self) -> None:
        """Let go of the window. The same bytes stay at the same addresses, so the tensors do not notice."""
        base, size = address_of(self._memory), self.size
        copy = _checked(_libc.mmap(None, size, _ACCESS, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
        if len(self._views) == 1:  # Fresh memory fills several times as fast in huge pages.
            _libc.madvise(copy, size, mmap.MADV_HUGEPAGE)
        for reference in self._views:
            if (view := reference()) is not None:
                ctypes.memmove(copy + address_of(view) - base, address_of(view), len(view))
        _checked(_libc.mremap(copy, size, size, _MOVE_TO_ADDRESS, base))


def _checked(address: int) -> int:
    if address == _ADDRESS(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class Copier:
    """Copies pieces into tensors of a device's own. Each copy blocks, so its piece may be released after it.

    The first `pinned` bytes of the window get a mapping of their own, which CUDA pins and nobody is handed.
    """

    def __init__(self, window: int, device: Any, pinned: int) -> None:
        self.device = device
        self._window = window
        self._size = pinned
        self._memory = torch.frombuffer(mmap.mmap(window, pinned), dtype=torch.uint8) if pinned else None
        self._is_pinned = False

    def pin(self) -> None:
        if self._memory is None or self.device.type != "cuda":
            return
        self._is_pinned = True
        error = self._call("cudaHostRegister", self._size, 0)
        if error == _ALREADY_PINNED:  # CUDA would read the pages that were once at this address.
            raise RuntimeError("something has unmapped memory that CUDA still has pinned")
        if error:
            self._is_pinned = False
            log.warning("pinning_off", why=f"CUDA error {error}", message="The copies to the GPU are slower.")

    def copy(self, piece: Delivery, tensor: Any, offset: int) -> None:
        """What it has of the tensor of bytes that begins at this offset in the shard."""
        start, end = max(offset, piece.offset), min(offset + len(tensor), piece.end)
        at = piece.address + start - piece.offset
        if self._memory is not None and at + end - start <= self._size:
            source = self._memory[at : at + end - start]
        else:
            source = MappedPieces(self._window, [piece]).view(start, end - start, torch.uint8)
        tensor[start - offset : end - offset].copy_(source)

    def close(self) -> None:
        if self._is_pinned:  # While it is still mapped.
            self._call("cudaHostUnregister")
        self._memory, self._is_pinned = None, False

    def _call(self, function: str, *arguments: int) -> int:
        assert self._memory is not None
        with torch.cuda.device(self.device):
            if error := int(getattr(torch.cuda.cudart(), function)(self._memory.data_ptr(), *arguments)):
                # CUDA keeps the error for whoever asks next. torch asks after each kernel, and raises it.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=self.device)
        return error
