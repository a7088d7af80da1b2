"""Reading a store's successful answers without taking them on trust."""

import re
from typing import Any

import aiohttp

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import Page, StoredObject
from modelstage.system.sizes import MIB

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


def page_of(answer: dict[str, Any], where: str) -> Page:
    if not answer.keys() & {"Name", "KeyCount", "IsTruncated", "Contents", "CommonPrefixes"}:
        raise not_s3(f"The answer to listing {where} is not an S3 listing.")
    token = answer.get("NextContinuationToken") if answer.get("IsTruncated") else None
    if answer.get("IsTruncated") and not token:
        problem = f"The listing of {where} is cut short: the store does not support ListObjectsV2."
        raise _unusable(problem, "Upgrade the store, or let its proxy pass the whole query on.")
    objects = [listed_object(item) for item in answer.get("Contents", ())]
    if unpinned := next((item for item in objects if item.size and not item.etag), None):
        raise _unusable(
            f"The listing of {where} has no ETag for {unpinned.key}, so no read can be tied to it.",
            "Turn on the store's ETags, or upload the file through its S3 API: a gateway may have none "
            "for a file that was put on its disk. Or mount that disk, and name the folder.",
        )
    return Page(objects, [item["Prefix"] for item in answer.get("CommonPrefixes", ())], token)


def listed_object(item: dict[str, Any]) -> StoredObject:
    modified = item["LastModified"].timestamp() if "LastModified" in item else 0
    return StoredObject(item["Key"], item.get("Size", 0), _bare(item.get("ETag")), modified)


def version_of(answer: dict[str, Any]) -> tuple[str, int | None]:
    """The ETag and the size of the whole object that was read, as far as the answer tells them."""
    sent = _CONTENT_RANGE.fullmatch(answer.get("ContentRange") or "")
    size = (int(sent[3]) if sent[3] != "*" else None) if sent else answer.get("ContentLength")
    return _bare(answer.get("ETag")), size


def check_not_decoded(answer: dict[str, Any], where: str) -> None:
    """Google Cloud Storage decompresses on the way, and then neither size nor range holds."""
    encoding = answer["ResponseMetadata"]["HTTPHeaders"].get("x-goog-stored-content-encoding", "identity")
    if encoding != "identity" and not answer.get("ContentEncoding"):
        raise _unusable(
            f"{where} is stored with Content-Encoding: {encoding}, and the store sends it decompressed.",
            "Upload it uncompressed and without that header.",
        )


def check_range(answer: dict[str, Any], stored: StoredObject, start: int, end: int, where: str) -> None:
    """Some stores ignore Range."""
    sent = _CONTENT_RANGE.fullmatch(answer.get("ContentRange") or "")
    if ((int(sent[1]), int(sent[2]) + 1) if sent else (0, stored.size)) != (start, end):
        instead = sent[0] if sent else "the whole object"
        raise _range_ignored(
            f"Asked for bytes {start}-{end - 1} of {where}, the store sent {instead}.", answer
        )


async def next_chunk(answer: dict[str, Any], owed: int, where: str) -> bytes:
    """At least one of the bytes that the body still owes, and no others."""
    chunk: bytes = await answer["Body"].read(MIB)
    if not chunk:
        raise aiohttp.ClientPayloadError("the body ended early")
    if len(chunk) > owed:
        raise _range_ignored(f"The store sent more than was asked for of {where}.", answer)
    return chunk


def _range_ignored(problem: str, answer: dict[str, Any]) -> ModelstageError:
    return ModelstageError(
        Reason.RANGE_IGNORED,
        problem,
        "Streaming needs ranged reads: enable them on the store, or bypass the proxy that drops Range.",
        http_status=answer["ResponseMetadata"]["HTTPStatusCode"],
    )


def not_s3(problem: str) -> ModelstageError:
    return _unusable(problem, "Check that the endpoint is the S3 API, not a web console or a login page.")


def _unusable(problem: str, remedy: str) -> ModelstageError:
    return ModelstageError(Reason.STORE_REFUSED, problem, remedy, http_status=200)


def _bare(etag: str | None) -> str:
    return (etag or "").removeprefix("W/").strip('"')
