"""Bounds on untrusted input, all far above real models. docs/models.md lists them."""

from modelstage.errors import ModelstageError, Reason
from modelstage.system.sizes import MIB

MAX_KEYS = 100_000
MAX_PAGES = 10_000
MAX_DEPTH = 16
MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.
MAX_TOTAL_HEADER_BYTES = 256 * MIB
MAX_INDEX_BYTES = 128 * MIB
MAX_CHECKED_BYTES = 384 * MIB
MAX_TENSORS = 1_000_000
# Parsed JSON takes memory by its items rather than its bytes, so they are counted first.
MAX_JSON_MEMBERS = 2_000_000
MAX_JSON_ITEMS = 4_000_000
MAX_MODULES_BYTES = MIB
MAX_DIGEST_LIST_BYTES = 48 * MIB
MAX_SIGNATURE_BYTES = 16 * MIB
MAX_SHARD_NAME = 4096  # No path is longer.
MAX_MEMORY = 400 * MIB  # For all of the above together. With the interpreter, that fits the chart's 512Mi.


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise ModelstageError(
            Reason.LIMIT_EXCEEDED,
            f"Too many {what}: {amount:,}, where the limit is {limit:,}.",
            "No real model comes near this. Check that the URI names one model, and that it is sound.",
        )


def check_json(data: bytes, path: str) -> None:
    check(data.count(b":"), MAX_JSON_MEMBERS, f"JSON members in {path}")
    check(data.count(b",") + data.count(b"["), MAX_JSON_ITEMS, f"JSON items in {path}")


def too_deep(path: str) -> ModelstageError:
    return ModelstageError(
        Reason.LIMIT_EXCEEDED, f"The JSON in {path} is nested too deeply to be read.", "Upload a sound copy."
    )
