"""Running a command's coroutine until it ends, fails or is told to stop."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any, NoReturn

from modelstage.errors import as_failure
from modelstage.options import Options
from modelstage.status.logs import report_failure
from modelstage.status.progress import Progress
from modelstage.status.terminal import screen


async def until_signalled(work: Coroutine[Any, Any, int], *, clean_exit: bool) -> int:
    """The work's exit code. After SIGTERM or SIGINT it is 128 + N, or 0 if that is the normal end."""
    task = asyncio.create_task(work)
    received = []

    def stop(number: int) -> None:
        received.append(number)
        task.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    if task.cancelled() and received:
        return 0 if clean_exit else 128 + received[0]
    return task.result()


def run_command(work: Coroutine[Any, Any, int], options: Options, progress: Progress) -> int:
    """The exit code, with a failure recorded and reported."""
    try:
        return asyncio.new_event_loop().run_until_complete(work)
    except Exception as error:
        progress.failed(as_failure(error))
        return report_failure(as_failure(error), options.termination_log)
    finally:
        progress.close()


def exit_now(code: int) -> NoReturn:
    """Unlike sys.exit, this does not wait for a thread that is stuck in a DNS lookup."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    screen.draw("")
    os._exit(code)
