"""The life of every command: it says what it runs with, and runs until it ends, fails or is told to stop."""

import asyncio
import contextlib
import dataclasses
import os
import re
import signal
import sys
from collections.abc import Coroutine, Mapping
from typing import Any, NoReturn

from modelstage.errors import as_failure
from modelstage.options import Options
from modelstage.status.logs import is_terminal, log, report_failure, screen
from modelstage.status.progress import Progress
from modelstage.system.redaction import MASK, remember_secrets

_Work = Coroutine[Any, Any, int]
# Only those that decide where requests go and how they are made. No variable of credentials is among them.
_VARIABLES = re.compile(
    r"AWS_(ENDPOINT_URL(_S3)?|(DEFAULT_)?REGION|PROFILE|CA_BUNDLE)|(AWS_)?S3_ENDPOINT|HF_ENDPOINT"
    r"|(?i:(https?|no)_proxy)|RUNAI_STREAMER_S3_ENDPOINT"
)
_STREAMER_TUNING = re.compile(r"RUNAI_STREAMER_\w+=(-?[\d.]+|auto|true|false)")
_VLLM_FLAGS = re.compile(
    r"model|tokenizer|served-model-name|host|port|seed|quantization|nnodes|max-(num-\w+(-\w+)?|loras)"
    r"|([a-z]+-)*(size|len|rank|count|utilization|dtype|format|backend|mode|parser)"
)
# Wider than what is masked in all text, since a value is one address: its password may hold any character.
_USER = re.compile(r"(?<=://)([^/]*:.*|[^/]*)(?=@)|^[^/]*:(?!//).*(?=@)", re.DOTALL)
_QUERY = re.compile(r"(://[^?]*\?).+", re.DOTALL)
_NO_FILE_NAME = re.compile(r"[A-Za-z0-9+]{32}|([A-Z][^A-Z]*){8}")  # Hex, base64, PEM or JSON.


def log_settings(
    command: str, options: Options, vllm: Mapping[str, list[str]] | None = None, **arguments: Any
) -> None:
    """Shows only values that are known to be harmless, since a secret may have been put in the wrong place.

    `arguments` are those that are no member of Options. A terminal is spared the defaults.
    """
    for path in filter(None, (options.sign_key, *options.signed_by, *options.ca_bundle)):
        if not os.path.exists(path) and _NO_FILE_NAME.search(os.path.relpath(path)):
            remember_secrets(str(path))  # It is the key itself, in whatever encoding.
    if vllm is not None:
        arguments["vllm"] = dict(_vllm_flag(name, values) for name, values in vllm.items())
    values = {
        option.name: getattr(options, option.name)
        for option in dataclasses.fields(Options)
        if command in option.metadata["commands"]
        and not (is_terminal() and getattr(options, option.name) == option.default)
    }
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if _VARIABLES.fullmatch(name) or _STREAMER_TUNING.fullmatch(f"{name}={value}")
    }
    log.info("settings", command=command, **_masked(arguments | values), environment=_masked(variables))


def _vllm_flag(name: str, values: list[str]) -> tuple[str, str | bool]:
    name, *rest = name.split() or [""]  # A flag and its value may have been quoted as one argument.
    if not (values or rest):
        return name, True
    return name, values[0] if _VLLM_FLAGS.fullmatch(name) and len(values) == 1 else MASK


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _masked(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    if not isinstance(value, str):
        return value
    return _QUERY.sub(rf"\1{MASK}", _USER.sub(MASK, value))


async def _until_signalled(work: _Work, clean_exit: bool) -> int:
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


def run_command(work: _Work, options: Options, progress: Progress, *, clean_exit: bool) -> int:
    """The exit code, with a failure recorded and reported."""
    try:
        return asyncio.new_event_loop().run_until_complete(_until_signalled(work, clean_exit))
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
