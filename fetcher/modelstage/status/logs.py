"""Where events go, and the one place where a failure becomes a message and an exit code.

A command writes them to stderr, as JSON unless that is a terminal. The library hands them to `logging`.
"""

import contextlib
import json
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import structlog

from modelstage.errors import ModelstageError, Reason
from modelstage.system.redaction import safe_text

_ERASE = "\r\x1b[K"
_ASSUMED_COLUMNS = 80
_STDERR = 2
_TERMINATION_LOG = Path("/dev/termination-log")
_TERMINATION_BYTES = 4000  # Kubernetes cuts a longer message, and may cut the reason off with it.
# A variable, because it must reach vLLM's processes however they are started.
_IN_COMMAND = "_MODELSTAGE_IN_COMMAND"


def is_terminal() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # There is no stderr, or it is closed.
        return sys.stderr.isatty()
    return False


def is_dumb() -> bool:
    return os.environ.get("TERM") == "dumb"


def has_colour() -> bool:
    return not (is_dumb() or os.environ.get("NO_COLOR"))


class _Screen:
    """The terminal on stderr. Its last line may hold the progress bar, which all other output must erase.

    Only a command that has the terminal to itself calls `claim`, and gets a bar.
    """

    def __init__(self) -> None:
        self.draws = False
        self._has_bar = False

    def claim(self) -> None:
        self.draws = is_terminal() and not is_dumb()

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


screen = _Screen()


_logger = logging.getLogger("modelstage")
_logger.addHandler(_silence := logging.NullHandler())
_followed: list[logging.Logger] = []
_stamp = structlog.processors.TimeStamper(fmt="iso")


def log_to_stderr() -> None:
    """For a command, and for every process that it starts."""
    os.environ[_IN_COMMAND] = "1"


@contextlib.contextmanager
def logging_like(host: logging.Logger) -> Iterator[None]:
    """For a plugin, whose host has a log of its own and knows nothing of ours.

    Events go to stderr at that log's level, unless it is off or somebody has configured our logger.
    """
    _followed.append(host)
    try:
        yield
    finally:
        _followed.remove(host)


class _Sink:
    """The end of `log`. Nothing passes it unmasked."""

    def _emit(self, fields: Mapping[str, Any]) -> None:
        event = _scrubbed(fields)
        level = logging.getLevelNamesMapping()[event["level"].upper()]
        host = next(iter(_followed), None)
        if _IN_COMMAND in os.environ:
            _write(event)
        elif host and host.handlers and not _logger.level and _logger.handlers == [_silence]:
            if host.isEnabledFor(level):
                _write(event)
        else:
            text = _for_people(event | {"level": None}, colours=False)
            _logger.log(level, "%s", text, extra={"modelstage": event})

    info = warning = error = _emit


# Wrapped rather than configured: structlog's global configuration belongs to the host program.
log = structlog.wrap_logger(
    _Sink(),
    processors=[structlog.processors.add_log_level, lambda _logger, _method, event: ((event,), {})],
    wrapper_class=structlog.make_filtering_bound_logger("info"),
)


def show_instead(title: str, lines: list[str], *, colour: str) -> bool:
    """Show these to the person at the terminal. If there is none, the caller logs an event."""
    if is_terminal():
        heading = click.style(safe_text(title), fg=colour, bold=True) if has_colour() else safe_text(title)
        screen.write("\n".join(["", heading, *map(safe_text, lines)]))
    return is_terminal()


def report_failure(error: ModelstageError, termination_log: Path | None) -> int:
    """Log the failure, leave it where `kubectl describe pod` shows it, and return the exit code."""
    details = {}
    if error.reason is Reason.INTERNAL_ERROR and error.__cause__:
        details["traceback"] = "".join(traceback.format_exception(error.__cause__, limit=-8))
    lines = [f"To fix: {error.remedy}", *details.get("traceback", "").splitlines()]
    if not show_instead(f"{error.reason.slug}: {error.problem}", lines, colour="red"):
        log.error("failed", reason=error.reason.slug, message=error.message, **error.facts, **details)
    if termination_log or _TERMINATION_LOG.exists():
        with contextlib.suppress(OSError):
            text = str(error).encode()[:_TERMINATION_BYTES].decode(errors="ignore")
            (termination_log or _TERMINATION_LOG).write_text(f"{text}\n", encoding="utf-8")
    return error.reason.exit_code


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_scrubbed(key): _scrubbed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(item) for item in value]
    return value if isinstance(value, int | float | None) else safe_text(str(value))


def _write(event: dict[str, Any]) -> None:
    if is_terminal():
        screen.write(_for_people(event | {"timestamp": time.strftime("%H:%M:%S")}, colours=has_colour()))
    else:
        screen.write(json.dumps(_stamp(None, "", event)))


def _for_people(event: Mapping[str, Any], *, colours: bool) -> str:
    """The event's name and its sentence, and then the facts that have a value."""
    shown = {name: value for name, value in event.items() if value not in (None, [], {})}
    if "message" in shown:
        shown["event"] += f": {shown.pop('message')}"
    return structlog.dev.ConsoleRenderer(0, colors=colours, sort_keys=False)(None, "", shown)
