"""The window: a bounded folder of pieces in memory, where each stays until every local rank has passed it."""

import contextlib
import functools
import os
import shutil
from pathlib import Path

from modelstage.pieces.folder import PieceFolder, Writer, footprint
from modelstage.pieces.layout import size_in
from modelstage.system.files import is_writable, make_private_folder
from modelstage.system.resources import is_memory_backed

_MEMORY = Path("/dev/shm")


class Window(PieceFolder):
    """A claim counts with its piece's full size, so those who list it after claiming never overfill it."""

    @classmethod
    def at(cls, path: Path, patience: float) -> "Window":
        make_private_folder(path)
        return cls(path, patience)

    @classmethod
    def for_ranks(cls, wanted: Path | None, patience: float) -> "Window":
        """In the pod's folder if that is in memory and ours to write, else in /dev/shm. Raises OSError."""
        with contextlib.suppress(OSError):
            window = wanted and is_memory_backed(wanted) and cls.at(wanted, patience)
            if window and is_writable(window.path):
                return window
        path = _MEMORY / f"modelstage-window-{os.getuid()}"
        path.mkdir(mode=0o700, exist_ok=True)
        if path.is_symlink() or path.lstat().st_uid != os.getuid():
            raise OSError(f"{path} belongs to another user")
        return cls(path, patience)

    def contents(self) -> dict[str, int]:
        """The footprint of each piece and claim, by name."""
        try:
            return {name: size for name in os.listdir(self.path) if (size := _footprint_of(name))}
        except OSError:
            return {}

    def is_begun(self, name: str) -> bool:
        """A claim without bytes may be taken back."""
        try:
            return (self.path / name).lstat().st_size > 0
        except OSError:
            return False

    def held_bytes(self) -> int:
        """What its files take now. A claim takes nothing until it is written."""
        total = 0
        for name in self.contents():
            with contextlib.suppress(OSError):
                total += (self.path / name).lstat().st_size
        return total

    def volume_room(self) -> int:
        """What it could hold. vLLM's processes need /dev/shm too, so half of that is left to them."""
        held, volume = self.held_bytes(), shutil.disk_usage(self.path)
        room = min(volume.total, held + volume.free)
        with contextlib.suppress(OSError):
            if self.path.stat().st_dev == _MEMORY.stat().st_dev:
                return room // 2
        return room

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).unlink()

    def remove_what_ranks_wrote(self) -> None:
        """The streamer cannot pin a version, so only the end of its own load vouches for what a rank read."""
        for name in self.contents():
            with contextlib.suppress(OSError), (self.path / name).open("rb", buffering=0) as file:
                file.seek(-1, os.SEEK_END)
                if file.read(1) == Writer.RANK.value:
                    self.remove(name)


@functools.lru_cache(1 << 16)  # The same names are listed many times a second.
def _footprint_of(name: str) -> int:
    return footprint(size) if (size := size_in(name)) else 0
