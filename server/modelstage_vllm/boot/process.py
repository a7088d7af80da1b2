"""What this process holds that a forked child could not use."""

import contextlib
import ctypes
import os
import threading

_CUDA_ERROR_NOT_INITIALIZED = 3
_CUDA_ERROR_STUB_LIBRARY = 34
_OMP_PAUSE_HARD = 2


def cuda_is_initialised() -> bool:
    """Whether anything has called cuInit. torch knows only of its own calls, so ask the driver.

    This loads no library, and the question initialises nothing.
    """
    driver = _loaded("libcuda.so.1")
    if driver is None:
        return False
    answer = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return answer not in (_CUDA_ERROR_NOT_INITIALIZED, _CUDA_ERROR_STUB_LIBRARY)


def other_threads() -> list[str]:
    """The names of Python's. Native pools, such as BLAS's, look after themselves in a fork."""
    return [thread.name for thread in threading.enumerate() if thread is not threading.current_thread()]


def end_openmp_threads() -> None:
    """GNU OpenMP is the exception: a child would wait for ever for its parent's pool. It is made anew."""
    if library := _loaded("libgomp.so.1"):
        with contextlib.suppress(AttributeError):  # Older than OpenMP 5.
            library.omp_pause_resource_all(_OMP_PAUSE_HARD)


def is_loaded(library: str) -> bool:
    return _loaded(library) is not None


def _loaded(library: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
