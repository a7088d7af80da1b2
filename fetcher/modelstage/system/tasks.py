"""Running coroutines together, and from code that is not async."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
THREAD_PREFIX = "modelstage"
"""How the name of each thread of ours begins."""
_CLOSE_SECONDS = 1.0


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


async def in_stoppable_thread(function: Callable[[threading.Event], T]) -> T:
    """A thread cannot be cancelled. This one is given an event that is set once nobody waits for it."""
    stop = threading.Event()
    try:
        return await in_thread(lambda: function(stop))
    finally:
        stop.set()


class BackgroundLoop:
    """An event loop in a thread of its own, for code that is not async. It keeps `resource` open."""

    def __init__(self, resource: contextlib.AbstractAsyncContextManager[Any] | None = None) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()

        async def until_closed() -> None:
            async with resource or contextlib.nullcontext():
                await self._closing.wait()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(until_closed())

        self._ended = in_background(run)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Cancel what still runs. A thread that is stuck in a DNS lookup is not waited for."""
        self._loop.call_soon_threadsafe(self._closing.set)
        wait([self._ended], _CLOSE_SECONDS)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Wait for the coroutine, also where this thread already runs an event loop."""
    with contextlib.closing(BackgroundLoop()) as loop:
        return loop.submit(coroutine).result()
