"""Memory in which pieces lie side by side without being copied. The ranks of a node share their pages."""

import contextlib
import ctypes
import errno
import mmap
import os

_MAP_FIXED = 0x10
_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE and MREMAP_FIXED.
_MADV_POPULATE_READ = 22
_ACCESS = mmap.PROT_READ | mmap.PROT_WRITE
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [_ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_long]
_libc.mremap.argtypes = [_ADDRESS, _SIZE, _SIZE, _INT, _ADDRESS]
_libc.madvise.argtypes = [_ADDRESS, _SIZE, _INT]
_libc.mmap.restype = _libc.mremap.restype = _ADDRESS
_FAILED = _ADDRESS(-1).value


class Memory:
    """This process's own: a write stays here, and its bytes outlive the files. It is freed with its views."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Fresh memory fills several times as fast in huge pages.
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))

    def view(self, at: int = 0, size: int | None = None) -> memoryview:
        return memoryview(self._map)[at : None if size is None else at + size]

    def map_file(self, at: int, size: int, descriptor: int) -> None:
        """Put the start of a file here. Python's mmap cannot choose an address."""
        _checked(_libc.mmap(self.address + at, size, _ACCESS, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0))

    def read_in(self, at: int, size: int) -> None:
        """A disk's failure raises OSError here. Before Linux 5.14, it is a fatal signal at the touch."""
        if _libc.madvise(self.address + at, size, _MADV_POPULATE_READ) and ctypes.get_errno() != errno.EINVAL:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def unmap_file(self, at: int, size: int) -> None:
        _checked(_libc.mmap(self.address + at, size, _ACCESS, _own(_MAP_FIXED), -1, 0))

    def detach(self) -> None:
        """Let go of the files. The same bytes stay at the same address, so its tensors do not notice."""
        copy = _checked(_libc.mmap(None, self._size, _ACCESS, _own(), -1, 0))
        _libc.madvise(copy, self._size, mmap.MADV_HUGEPAGE)
        ctypes.memmove(copy, self.address, self._size)
        _checked(_libc.mremap(copy, self._size, self._size, _MOVE_TO_ADDRESS, self.address))


def _own(flags: int = 0) -> int:
    return flags | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


def _checked(address: int) -> int:
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
