"""Every way to fail, by name. docs/troubleshooting.md has one section for each reason."""

import contextlib
import errno
import os
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

from modelstage.system.redaction import safe_text
from modelstage.system.resources import file_limit, is_out_of_descriptors


class Reason(Enum):
    """A stable slug and the exit code that goes with it."""

    INTERNAL_ERROR = "internal_error", 1
    VLLM_FAILED = "vllm_failed", 1

    BAD_SETTING = "bad_setting", 2
    BAD_SOURCE = "bad_source", 2
    SCHEME_MISMATCH = "scheme_mismatch", 2
    MEMORY_TOO_SMALL = "memory_too_small", 2
    FILE_LIMIT_TOO_LOW = "file_limit_too_low", 2
    DESTINATION_CONFLICT = "destination_conflict", 2
    SIGNING_KEY_INVALID = "signing_key_invalid", 2

    CREDENTIALS_MISSING = "credentials_missing", 3
    CREDENTIALS_REJECTED = "credentials_rejected", 3
    ACCESS_DENIED = "access_denied", 3
    BUCKET_NOT_FOUND = "bucket_not_found", 3
    TLS_UNTRUSTED = "tls_untrusted", 3
    CLOCK_SKEWED = "clock_skewed", 3
    SIGNATURE_UNSUPPORTED = "signature_unsupported", 3
    RANGE_IGNORED = "range_ignored", 3
    STORE_REFUSED = "store_refused", 3
    REPOSITORY_GATED = "repository_gated", 3

    MODEL_NOT_FOUND = "model_not_found", 4
    MODEL_AMBIGUOUS = "model_ambiguous", 4
    FILE_MISSING = "file_missing", 4
    SAFETENSORS_REQUIRED = "safetensors_required", 4
    SHARD_MISSING = "shard_missing", 4
    SHARD_CORRUPT = "shard_corrupt", 4
    INDEX_STALE = "index_stale", 4
    DUPLICATE_TENSOR = "duplicate_tensor", 4
    PLACEHOLDER_FILE = "placeholder_file", 4
    DOWNLOAD_UNFINISHED = "download_unfinished", 4
    UPLOAD_UNFINISHED = "upload_unfinished", 4
    JSON_INVALID = "json_invalid", 4
    TEXT_UNREADABLE = "text_unreadable", 4
    KEY_UNSAFE = "key_unsafe", 4
    LINK_BROKEN = "link_broken", 4
    LIMIT_EXCEEDED = "limit_exceeded", 4
    SOURCE_CHANGED = "source_changed", 4
    REVISION_MISMATCH = "revision_mismatch", 4
    WRONG_KIND = "wrong_kind", 4
    RANK_MISMATCH = "rank_mismatch", 4
    ADAPTER_INCOMPATIBLE = "adapter_incompatible", 4
    WEIGHTS_INCOMPLETE = "weights_incomplete", 4
    NOT_STAGED = "not_staged", 4
    STAGE_DAMAGED = "stage_damaged", 4
    MANIFEST_UNSUPPORTED = "manifest_unsupported", 4
    CONTENT_MISMATCH = "content_mismatch", 4
    DIGEST_MISMATCH = "digest_mismatch", 4
    DIGEST_LIST_INVALID = "digest_list_invalid", 4
    DIGEST_LIST_STALE = "digest_list_stale", 4
    EVIDENCE_MISSING = "evidence_missing", 4
    SIGNATURE_MISSING = "signature_missing", 4
    SIGNATURE_INVALID = "signature_invalid", 4
    SIGNATURE_KEYLESS = "signature_keyless", 4
    SIGNER_UNTRUSTED = "signer_untrusted", 4
    FILE_UNSIGNED = "file_unsigned", 4

    DNS_FAILED = "dns_failed", 5
    STORE_UNREACHABLE = "store_unreachable", 5
    STORE_UNAVAILABLE = "store_unavailable", 5
    STORE_STALLED = "store_stalled", 5
    STREAM_FAILED = "stream_failed", 5

    VOLUME_FULL = "volume_full", 6
    VOLUME_UNWRITABLE = "volume_unwritable", 6

    def __init__(self, slug: str, exit_code: int) -> None:
        self.slug = slug
        self.exit_code = exit_code

    @property
    def transient(self) -> bool:
        """Whether trying again later may help."""
        return self.exit_code == 5

    @property
    def about_the_model(self) -> bool:
        """Whether what the source holds is at fault, rather than the settings, the store or the volume."""
        return self.exit_code == 4


class ErrorFacts(TypedDict, total=False):
    """What a failure's text says, for programs. Each is there only where it applies."""

    uri: str
    """The object or folder in the store."""
    path: str
    """The file at fault, relative to the model's folder."""
    byte_range: str
    """FIRST-LAST of the bytes that failed a check, as in an HTTP Range."""
    http_status: int
    retry_after: int
    """The seconds for which the store asked to be left alone."""
    store_code: str
    """The store's own name for it, such as NoSuchKey or EACCES."""


class ModelstageError(Exception):
    """What failed and what to do about it. The text is one line, with no secret in it."""

    def __init__(self, reason: Reason, problem: str, remedy: str, **facts: Unpack[ErrorFacts]) -> None:
        self.reason = reason
        self.problem = safe_text(problem)
        self.remedy = safe_text(remedy)
        self.facts = cast(
            ErrorFacts, {k: safe_text(v) if isinstance(v, str) else v for k, v in facts.items() if v}
        )
        super().__init__(f"{reason.slug}: {self.message}")

    @property
    def message(self) -> str:
        return f"{self.problem} {self.remedy}"

    def replace(self, problem: str = "", remedy: str = "", **facts: Unpack[ErrorFacts]) -> "ModelstageError":
        """The same failure in other words, or with more facts."""
        return ModelstageError(
            self.reason, problem or self.problem, remedy or self.remedy, **self.facts | facts
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # vLLM and Ray carry exceptions between processes.
        return ModelstageError, (self.reason, self.problem, self.remedy), {"facts": self.facts}


def file_limit_too_low(problem: str) -> ModelstageError:
    return ModelstageError(
        Reason.FILE_LIMIT_TOO_LOW,
        f"{problem} This process may have {file_limit()} files and connections open.",
        "Raise that limit (ulimit -n, or the container runtime's LimitNOFILE).",
    )


def file_limit_failure(error: BaseException | None) -> ModelstageError | None:
    """The named failure, if a lack of descriptors is the error or among its causes."""
    while error is not None:
        if isinstance(error, OSError) and is_out_of_descriptors(error):
            return file_limit_too_low(f"{os.strerror(error.errno or 0)}.")
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


def as_failure(error: BaseException) -> ModelstageError:
    """The error itself if it is one of ours, a limit that any call can meet, or else a report of a bug."""
    if isinstance(error, ModelstageError):
        return error
    if failure := file_limit_failure(error):
        return failure
    bug = ModelstageError(
        Reason.INTERNAL_ERROR,
        f"Unexpected {type(error).__name__}: {error}.",
        "This is a bug in modelstage; please report it with the log.",
    )
    bug.__cause__ = error
    return bug


@contextlib.contextmanager
def volume_errors(folder: Path) -> Iterator[None]:
    """Give the file system's refusals their names."""
    try:
        yield
    except OSError as error:
        if failure := file_limit_failure(error):
            raise failure from None
        where = error.filename2 or error.filename or folder
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ModelstageError(
                Reason.VOLUME_FULL,
                f"The volume at {folder} is full: {error.strerror}.",
                "Enlarge it, or --exclude files that the model does not need.",
            ) from None
        raise ModelstageError(
            Reason.VOLUME_UNWRITABLE,
            f"Cannot write {where} as UID {os.getuid()}: {error.strerror}.",
            "Mount a writable volume there, or give this user or its group write access.",
        ) from None


def abbreviate(names: list[str], most: int = 5) -> str:
    """The first few of a list, for a message."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
