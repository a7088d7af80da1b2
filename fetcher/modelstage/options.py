"""Every option, declared once: its flag, its MODELSTAGE_ variable and its Python keyword."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypedDict

from modelstage.errors import ModelstageError, Reason
from modelstage.system.environment import clean, parse_bool, variable
from modelstage.system.sizes import GIB, parse_size

StrPath = str | os.PathLike[str]

_LOADING = ("fetch", "check", "serve", "bench", "prefetch")
_PUBLISHING = ("push", "seal")
_ALL = (*_LOADING, *_PUBLISHING)
_POD = ("fetch", "serve")
_CACHING = (*_POD, "prefetch")
_SERVE = ("serve",)
# An empty one, as from a shell variable that is unset, would turn a check off unnoticed.
_NEVER_EMPTY = ("expect_revision", "verify", "expect_digest", "signed_by", "signer", "sign_key")
_OUR_VARIABLE = re.compile(r"MODEL[-_]?STA?GE?[-_]+(.+)")
# Kubernetes sets these for each Service, and a Service's name may begin with "modelstage".
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?)$")


def _option(
    default: Any, parse: Callable[[str], Any], metavar: str, text: str, commands: tuple[str, ...] = _ALL
) -> Any:
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": text, "commands": commands}
    )


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


def _seconds(text: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError("expected a positive number of seconds")
    return seconds


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or not 0 < int(port) < 65536 or "/" in host:
        raise ValueError("expected HOST:PORT or :PORT")
    return host.strip("[]"), int(port)


def _stage(text: str) -> tuple[int, int]:
    stage, _, size = text.partition("/")
    if not (stage.isdecimal() and size.isdecimal() and int(stage) < int(size)):
        raise ValueError("expected I/N, from 0/N up to the last of N stages")
    return int(stage), int(size)


def _size_or_auto(text: str) -> int | None:
    return None if text.lower() == "auto" else parse_size(text)


def _revision(text: str) -> str:
    if len(text) < 8 or text.lower().strip("0123456789abcdef"):
        raise ValueError("expected at least 8 hex digits of a revision from `modelstage check`")
    return text.lower()


def _digest(text: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}", text.lower()):
        raise ValueError("expected sha256: and 64 hex digits, as `modelstage check` prints them")
    return text.lower()


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/configuration.md describes each of these."""

    endpoint_url: str | None = _option(None, str, "URL", "The S3 endpoint. Default: from the AWS variables.")
    region: str | None = _option(None, str, "NAME", "The bucket's region. The store's answer corrects it.")
    addressing: str = _option(
        "auto", _choice("auto", "path", "virtual"), "auto|path|virtual", "Where the bucket goes in URLs."
    )
    anonymous: bool = _option(False, parse_bool, "", "Send no credentials, for a public bucket.")
    ca_bundle: tuple[Path, ...] = _option((), _path, "FILE", "Also trust these PEM certificates. Repeatable.")
    timeout: float = _option(120.0, _seconds, "SECONDS", "Give up after this long without progress (120).")

    include: tuple[str, ...] = _option(
        (), str, "GLOB", "Stage these although they look unneeded. Repeatable."
    )
    exclude: tuple[str, ...] = _option((), str, "GLOB", "Never stage these. Repeatable.")
    weights: str = _option(
        "auto", _choice("auto", "hf", "mistral"), "auto|hf|mistral", "Which set to use where there are two."
    )
    ignore_index: bool = _option(False, parse_bool, "", "Use every top-level shard, whatever the index says.")
    max_staged_size: int = _option(10 * GIB, parse_size, "SIZE", "Refuse to stage more than this (10Gi).")
    expect_revision: str | None = _option(None, _revision, "HEX", "Refuse any other revision.", _LOADING)

    verify: str = _option(
        "auto",
        _choice("auto", "require", "off"),
        "auto|require|off",
        "Check the bytes by the best evidence there is. require refuses weights that have none.",
        _LOADING,
    )
    expect_digest: str | None = _option(None, _digest, "sha256:HEX", "Refuse any other content.", _LOADING)
    signed_by: tuple[Path, ...] = _option(
        (), _path, "FILE", "Refuse what this public key or CA (PEM) did not sign. Repeatable.", _LOADING
    )
    signer: tuple[str, ...] = _option(
        (), str, "NAME", "The name that the signing certificate must have. Repeatable.", _LOADING
    )
    sign_key: Path | None = _option(
        None, _path, "FILE", "Also write a signature, with this private key (PEM).", (*_PUBLISHING, *_SERVE)
    )
    replace: bool = _option(
        False, parse_bool, "", "Seal although the files contradict their list or signature.", ("seal",)
    )

    sidecar: bool = _option(
        False, parse_bool, "", "Stay up and serve HTTP until SIGTERM.", ("fetch", "prefetch")
    )
    state_dir: Path | None = _option(None, _path, "DIR", "Where the pod's processes share progress.", _POD)
    listen: tuple[str, int] | None = _option(
        None,
        _address,
        "HOST:PORT",
        "Serve /healthz, /readyz, /status and /metrics (sidecar: :9400).",
        _CACHING,
    )
    head_start: int | None = _option(
        None,
        _size_or_auto,
        "SIZE|auto",
        "The memory that is filled while vLLM boots, and that ranks then share. With 0, none is filled.",
        _POD,
    )
    head_start_dir: Path | None = _option(
        None, _path, "DIR", "A memory-backed folder for a sidecar's (head-start in --state-dir).", _POD
    )
    pipeline_stage: tuple[int, int] | None = _option(
        None, _stage, "I/N", "Head start is for stage I of N, from 0, until the server says.", ("fetch",)
    )
    node_cache: Path | None = _option(
        None, _path, "DIR", "Keep weights here, for restarts and for other pods on the node.", _CACHING
    )
    node_cache_size: int | None = _option(
        None, _size_or_auto, "SIZE|auto", "Its limit. auto leaves a fifth of the volume free.", _CACHING
    )
    termination_log: Path | None = _option(
        None, _path, "FILE", "Where a failure's reason goes (/dev/termination-log).", _CACHING
    )

    boot: str = _option(
        "auto", _choice("auto", "fork", "spawn"), "auto|fork|spawn", "How vLLM's processes start.", _SERVE
    )
    cache_dir: Path | None = _option(
        None, _path, "DIR", "Where models are staged (~/.cache/modelstage).", _SERVE
    )
    adapters: str | None = _option(
        None, str, "URI", "Each folder in it is a LoRA adapter, loaded when a request names it.", _SERVE
    )
    adapters_size: int = _option(
        10 * GIB, parse_size, "SIZE", "The most that those adapters take up in --cache-dir (10Gi).", _SERVE
    )
    warm_cache: str | None = _option(
        None, str, "URI|DIR", "Restore and publish vLLM's compile caches here. They are executable.", _SERVE
    )
    warm_cache_read_only: bool = _option(
        True, parse_bool, "", "Restore, but never publish (the default).", _SERVE
    )
    device_ring: bool = _option(
        True, parse_bool, "", "On CUDA, hand vLLM tensors that are in GPU memory (the default).", _SERVE
    )
    grace_period: float = _option(
        math.inf,
        _seconds,
        "SECONDS",
        "How long requests under way may take after SIGTERM (no limit).",
        _SERVE,
    )

    @classmethod
    def read(cls, given: Mapping[str, Any] | None = None) -> "Options":
        """What was given, then MODELSTAGE_ variables, then defaults."""
        given = given or {}
        if unknown := sorted(given.keys() - OPTION_NAMES):
            raise ModelstageError(
                Reason.BAD_SETTING,
                f"There is no option {unknown[0]!r}.",
                f"The options are {', '.join(sorted(OPTION_NAMES))}.",
            )
        _refuse_misspelt_variables()
        values: dict[str, Any] = {}
        for option in fields(cls):
            origin, value = flag_of(option.name), given.get(option.name)
            if value is None or not (_texts(value) or option.name in _NEVER_EMPTY):
                origin = variable_of(option.name)
                value = os.environ.get(origin)
                if value and option.default == ():
                    value = (clean(value) or "").split(",")
            if not (texts := _texts(value)):
                if value is not None and option.name in _NEVER_EMPTY:
                    raise ModelstageError(
                        Reason.BAD_SETTING, f"{origin} is empty.", "Give it a value, or leave it out."
                    )
                continue
            try:
                parsed = tuple(option.metadata["parse"](text) for text in texts)
            except ValueError as error:
                raise ModelstageError(
                    Reason.BAD_SETTING, f"{origin} is {', '.join(texts)!r}: {error}.", "Correct the value."
                ) from None
            values[option.name] = parsed if option.default == () else parsed[-1]
        return cls(**values)

    @property
    def head_start_folder(self) -> Path | None:
        """Where a sidecar leaves the pieces that it has fetched ahead."""
        if self.head_start_dir:  # Not a volume's root, whose sticky bit lets no other user free a piece.
            return self.head_start_dir / "head-start"
        return self.state_dir / "head-start" if self.state_dir else None


class StageOptions(TypedDict, total=False):
    """The keywords of `stage`. One that is left out or None comes from its MODELSTAGE_ variable."""

    endpoint_url: str | None
    region: str | None
    addressing: Literal["auto", "path", "virtual"] | None
    anonymous: bool | None
    ca_bundle: StrPath | Sequence[StrPath] | None
    timeout: float | None
    include: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    weights: Literal["auto", "hf", "mistral"] | None
    ignore_index: bool | None
    max_staged_size: int | str | None
    expect_revision: str | None
    verify: Literal["auto", "require", "off"] | None
    expect_digest: str | None
    signed_by: StrPath | Sequence[StrPath] | None
    signer: str | Sequence[str] | None
    cache_dir: StrPath | None
    node_cache: StrPath | None
    node_cache_size: int | str | None


class StreamOptions(StageOptions, total=False):
    """The keywords of `stream_weights`."""

    state_dir: StrPath | None
    head_start_dir: StrPath | None
    device_ring: bool | None


OPTION_NAMES = frozenset(option.name for option in fields(Options))


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "MODELSTAGE_" + name.upper()


def bool_variable(name: str) -> bool | None:
    """A true-or-false variable that is no option of ours. None if it is unset."""
    value = variable(name)
    try:
        return None if value is None else parse_bool(value)
    except ValueError:
        raise ModelstageError(
            Reason.BAD_SETTING, f"{name} is {value!r}.", "Set it to true or false."
        ) from None


def _refuse_misspelt_variables() -> None:
    for name in os.environ.keys() - map(variable_of, OPTION_NAMES):
        if (ours := _OUR_VARIABLE.fullmatch(name.upper())) and not _SERVICE_LINK.search(name):
            for meant in difflib.get_close_matches(ours[1].lower(), OPTION_NAMES, n=1, cutoff=0.8):
                raise ModelstageError(
                    Reason.BAD_SETTING,
                    f"The variable {name} is set, but modelstage has no such option.",
                    f"Did you mean {variable_of(meant)}? If not, unset it.",
                )


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return [text for item in values if item is not None and (text := clean(str(item)))]
