"""The terminal on stderr. Its last line may hold the progress bar, which all other output must erase."""

import contextlib
import os
import sys

_ERASE = "\r\x1b[K"
_ASSUMED_COLUMNS = 80
_STDERR = 2


def is_terminal() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # There is no stderr, or it is closed.
        return sys.stderr.isatty()
    return False


def is_dumb() -> bool:
    return os.environ.get("TERM") == "dumb"


def has_colour() -> bool:
    return not (is_dumb() or os.environ.get("NO_COLOR"))


class Screen:
    """One for the process. Only a command that has the terminal to itself sets `draws`, and gets a bar."""

    def __init__(self) -> None:
        self.draws = False
        self._has_bar = False

    @property
    def columns(self) -> int:
        with contextlib.suppress(OSError):
            return os.get_terminal_size(_STDERR).columns or _ASSUMED_COLUMNS
        return _ASSUMED_COLUMNS

    def write(self, text: str) -> None:
        """Whole lines, to wherever `sys.stderr` points. One write, so that processes do not interleave."""
        # Whether or not we know of a bar: a forked worker cannot tell.
        _send(f"{_ERASE if self._is_ours() else ''}{text}\n")

    def print_result(self, text: str) -> None:
        """To stdout, which is most often the same terminal. One write, even when unbuffered."""
        self.draw("")
        print(f"{text}\n", end="", flush=True)

    def draw(self, bar: str) -> None:
        """Replace the bar, which must fit one line. An empty one removes it."""
        if (bar or self._has_bar) and self._is_ours():
            _send(_ERASE + bar)
            self._has_bar = bool(bar)

    def _is_ours(self) -> bool:
        """While we are a background job, the last line holds the shell's prompt."""
        with contextlib.suppress(OSError):  # It is not our controlling terminal.
            return self.draws and os.tcgetpgrp(_STDERR) == os.getpgrp()
        return True


def _send(text: str) -> None:
    """A terminal that has gone must not stop the work."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


screen = Screen()
