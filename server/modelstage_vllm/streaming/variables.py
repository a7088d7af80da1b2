"""Gives the streamer its settings, most of which it takes from the environment alone."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from modelstage_vllm.streaming.tuning import RING

_READ_BY_PYTHON = (RING, "RUNAI_STREAMER_NO_BOTO3_SESSION")
_OWN_FOLDER = "/proc/self/"


@contextlib.contextmanager
def native_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """For its native code, which reads them for as long as it runs. `os.environ` does not show them."""
    changes = {name: value for name, value in variables.items() if name not in _READ_BY_PYTHON}
    try:
        for name, value in changes.items():
            _put(name, value and _valid_in_a_child(value))
        yield
    finally:
        for name in changes:
            _put(name, os.environ.get(name))


@contextlib.contextmanager
def python_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """For its Python code, which reads them only while it is given its files."""
    changes = {name: value for name in _READ_BY_PYTHON if (value := variables.get(name))}
    before = {name: os.environ[name] for name in changes if name in os.environ}
    try:
        os.environ.update(changes)
        yield
    finally:
        for name in changes.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _valid_in_a_child(value: str) -> str:
    """A child that is given no environment of its own inherits the native one."""
    if value.startswith(_OWN_FOLDER):
        return os.path.join(os.path.realpath(_OWN_FOLDER), value.removeprefix(_OWN_FOLDER))
    return value


def _put(name: str, value: str | None) -> None:
    if value is None:
        os.unsetenv(name)
    else:
        os.putenv(name, value)
