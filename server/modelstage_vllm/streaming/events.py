"""One thread that takes decisions, and a pool that moves the bytes."""

import functools
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from modelstage.system.tasks import THREAD_PREFIX

T = TypeVar("T")


class Events:
    """What is posted, from any thread or from a finalizer, runs in the thread that calls `run_some`."""

    def __init__(self, threads: int) -> None:
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._pool = ThreadPoolExecutor(threads, f"{THREAD_PREFIX}-pieces")
        self._is_closed = False

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        if not self._is_closed:
            self._posted.put(functools.partial(function, *arguments))

    def in_pool(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._pool.submit(function, *arguments)

    def when_done(self, future: Future[Any], function: Callable[..., object], *arguments: Any) -> None:
        """The future is its last argument."""
        future.add_done_callback(functools.partial(self.post, function, *arguments))

    def run_some(self, seconds: float) -> bool:
        """All that are there, once there is one. False if none came."""
        try:
            self._posted.get(timeout=seconds)()
        except queue.Empty:
            return False
        while not self._posted.empty():
            self._posted.get()()
        return True

    def close(self) -> None:
        self._is_closed = True
        self._pool.shutdown()
        while not self._posted.empty():
            self._posted.get()
