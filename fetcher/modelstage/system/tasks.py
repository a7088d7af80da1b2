"""Running coroutines together, and from code that is not async."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
THREAD_PREFIX = "modelstage"
"""How the name of each thread of ours begins."""


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """All results, or the first failure (not a group of them) once the rest are cancelled."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return [task.result() for task in tasks]


async def cancel(task: "asyncio.Future[Any]") -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


def in_background(function: Callable[[], T]) -> Future[T]:
    """Run in a daemon thread. Unlike an executor's, one that hangs does not keep the process alive."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name=THREAD_PREFIX, daemon=True).start()
    return future


async def in_thread(function: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_background(function))


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Wait for the coroutine, also where this thread already runs an event loop."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)

    def work() -> T:
        with contextlib.closing(loop):
            try:
                return loop.run_until_complete(task)
            finally:
                loop.run_until_complete(loop.shutdown_asyncgens())

    try:
        return in_background(work).result()
    finally:
        with contextlib.suppress(RuntimeError):  # The loop is closed unless we were interrupted.
            loop.call_soon_threadsafe(task.cancel)
