"""The limit on open files, against which every connection counts too."""

import errno
import os
import resource

_ENOUGH = 65535  # A hard limit can be a billion, and some programs close every possible descriptor in turn.


def file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_file_limit() -> None:
    """Take what the hard limit allows. Only for a process that is ours: a library leaves it to its caller."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH)), hard))


def free_descriptors() -> int:
    """How many more files and connections this process can open."""
    try:
        return max(0, file_limit() - len(os.listdir("/proc/self/fd")) + 1)  # The listing itself takes one.
    except OSError as error:
        if is_out_of_descriptors(error):
            return 0
        raise


def is_out_of_descriptors(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
