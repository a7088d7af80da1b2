"""Listings, reads and checksums, not taken on trust. Each read is tied to the listed version."""

import base64
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import CRCS, Check
from modelstage.model.listing import Page, StoredObject
from modelstage.status.logs import log
from modelstage.stores.interface import Checksum, source_changed
from modelstage.stores.s3.diagnosis import ErrorResponse
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel

_SIZES = {name: crc.size for name, crc in CRCS.items()} | {"sha256": 32}  # The fastest come first.
_MULTIPART = re.compile(r".*-(\d{1,5})")


_CONDITION_REFUSED = (412, 501)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


class Reads:
    """The reads of one bucket. GETs carry If-Match until the store has refused a condition that held."""

    def __init__(self, bucket: str, request: Callable[..., Awaitable[Any]]) -> None:
        self._bucket = bucket
        self._request = request
        self._conditional = True

    async def get(self, client: Any, stored: StoredObject, start: int, end: int, where: str) -> Any:
        """The store's answer with exactly this range of this version. The caller closes its body."""
        try:
            return await self._get(client, stored, start, end, where, conditional=self._conditional)
        except _OtherVersion as other:
            if await self._is_replaced(client, stored):
                raise _replaced(stored, where, other) from None
        try:
            answer = await self._get(client, stored, start, end, where, conditional=False)
        except _OtherVersion as other:
            # The store is blamed only if listings on both sides of this read show no write.
            if await self._is_replaced(client, stored) is not False:
                raise _replaced(stored, where, other) from None
            raise ModelstageError(
                Reason.STORE_REFUSED,
                f"The store contradicts itself on {where}: it was listed with ETag {stored.etag} and "
                f"{stored.size} bytes and shows no write since, but a read gives {other.found}.",
                "Bypass the gateway or cache, or have it give the same ETags in listings and reads. "
                "If it undoes a Content-Encoding, store the file without one.",
                http_status=other.status,
            ) from None
        self._conditional = False
        return answer

    async def checksum(self, stored: StoredObject) -> Checksum:
        """One HEAD, or two for a composite. Stores differ, so an answer that is in doubt gives none."""
        answer = await self._describe(stored)
        encrypted = (
            answer.get("ServerSideEncryption", "AES256") != "AES256" or "SSECustomerAlgorithm" in answer
        )
        for algorithm, size in _SIZES.items():
            text, _, count = answer.get(f"Checksum{algorithm.upper()}", "").partition("-")
            try:
                value = base64.b64decode(text, validate=True)
            except ValueError:
                continue
            if len(value) != size:
                continue
            part_size = 0
            # Some stores mark a composite neither with its type nor with its count.
            if not count and answer.get("ChecksumType") != "FULL_OBJECT":
                count = multipart[1] if (multipart := _MULTIPART.fullmatch(stored.etag)) else ""
            if algorithm not in CRCS and (count or answer.get("ChecksumType") == "COMPOSITE"):
                continue
            if count:
                first = await self._describe(stored, PartNumber=1)
                part_size, parts = first.get("ContentLength", 0), first.get("PartsCount", 1)
                if not part_size or parts != -(-stored.size // part_size) or count != str(parts):
                    continue
            return Checksum(Check(0, stored.size, algorithm, value, part_size), encrypted)
        return Checksum(None, encrypted)

    async def has_equal_parts(self, stored: StoredObject, size: int) -> bool:
        """It costs a request for each part, so ask only after a mismatch."""
        numbers = range(1, -(-stored.size // size))
        parts = await gather_or_cancel(self._describe(stored, PartNumber=number) for number in numbers)
        if not (equal := all(part.get("ContentLength", size) == size for part in parts)):
            log.warning("checksum_unusable", key=stored.key, why="its upload had parts of several sizes")
        return equal

    async def _describe(self, stored: StoredObject, **more: int) -> dict[str, Any]:
        """Empty if the store refuses, or speaks of another version. The reads will name either."""
        asked = {"Bucket": self._bucket, "Key": stored.key, "ChecksumMode": "ENABLED", **more}

        async def begin_read(client: Any, _: object) -> Any:
            answer = await client.get_object(**asked)
            answer["Body"].close()
            return answer

        try:
            answer = await self._request("read", stored.key, lambda s3, _: s3.head_object(**asked), once=True)
        except ModelstageError:  # A gateway may fail every HEAD, and the answer to one never says why.
            try:
                answer = await self._request("read", stored.key, begin_read)
            except ModelstageError as error:
                if error.reason.transient:
                    raise
                return {}
        return dict(answer) if _version_of(answer)[0] == stored.etag else {}

    async def _get(
        self, client: Any, stored: StoredObject, start: int, end: int, where: str, *, conditional: bool
    ) -> Any:
        more = {"IfMatch": f'"{stored.etag}"'} if conditional else {}
        if end - start != stored.size:
            more["Range"] = f"bytes={start}-{end - 1}"
        try:
            answer = await client.get_object(Bucket=self._bucket, Key=stored.key, **more)
        except ErrorResponse as response:
            if conditional and response.status in _CONDITION_REFUSED:
                raise _OtherVersion(response.status) from None
            raise
        try:
            _check_not_decoded(answer, where)
            etag, size = _version_of(answer)
            is_page = answer.get("ContentType", "").startswith("text/html") and ".htm" not in stored.key
            if is_page and etag != stored.etag and size != stored.size:
                raise not_s3(f"Reading {where} gives a web page instead.")
            # Some stores ignore If-Match. A proxy may drop the ETag, and then only If-Match ties the read.
            if (etag != stored.etag and (etag or not conditional)) or size not in (None, stored.size):
                found = f"{f'ETag {etag}' if etag else 'no ETag'} and {size} bytes"
                raise _OtherVersion(answer["ResponseMetadata"]["HTTPStatusCode"], found)
            _check_range(answer, stored, start, end, where)
        except (_OtherVersion, ModelstageError):
            answer["Body"].close()  # Unread: it may be a whole shard.
            raise
        return answer

    async def _is_replaced(self, client: Any, stored: StoredObject) -> bool | None:
        """By the listing's account. None if it gives none, as under a role that may only read."""
        try:
            first, second = [await self._listed(client, stored.key) for _ in range(2)]
        except ErrorResponse as response:
            if response.busy:
                raise
            return None
        if second is None:  # A page may be empty. If the object is gone, a read will say so.
            return None
        invents_etags = first is not None and first != second and first.modified == second.modified
        return second != stored and not invents_etags

    async def _listed(self, client: Any, key: str) -> StoredObject | None:
        """A key sorts before all others that begin with it."""
        answer = await client.list_objects_v2(Bucket=self._bucket, Prefix=key, Delimiter="/", MaxKeys=1)
        return next((_listed_object(item) for item in answer.get("Contents", ()) if item["Key"] == key), None)


@dataclass
class _OtherVersion(Exception):
    """The store refused the condition, or sent another version than the listed one."""

    status: int
    found: str = ""


def _replaced(stored: StoredObject, where: str, other: _OtherVersion) -> ModelstageError:
    problem = f"{where} was replaced or deleted: it had ETag {stored.etag} and {stored.size} bytes."
    return source_changed(problem).replace(http_status=other.status)


def page_of(answer: dict[str, Any], where: str) -> Page:
    if not answer.keys() & {"Name", "KeyCount", "IsTruncated", "Contents", "CommonPrefixes"}:
        raise not_s3(f"The answer to listing {where} is not an S3 listing.")
    token = answer.get("NextContinuationToken") if answer.get("IsTruncated") else None
    if answer.get("IsTruncated") and not token:
        problem = f"The listing of {where} is cut short: the store does not support ListObjectsV2."
        raise _unusable(problem, "Upgrade the store, or let its proxy pass the whole query on.")
    objects = [_listed_object(item) for item in answer.get("Contents", ())]
    if unpinned := next((item for item in objects if item.size and not item.etag), None):
        raise _unusable(
            f"The listing of {where} has no ETag for {unpinned.key}, so no read can be tied to it.",
            "Turn on the store's ETags, or upload the file through its S3 API: a gateway may have none "
            "for a file that was put on its disk. Or mount that disk, and name the folder.",
        )
    return Page(objects, [item["Prefix"] for item in answer.get("CommonPrefixes", ())], token)


def _listed_object(item: dict[str, Any]) -> StoredObject:
    modified = item["LastModified"].timestamp() if "LastModified" in item else 0
    return StoredObject(item["Key"], item.get("Size", 0), _bare(item.get("ETag")), modified)


def _version_of(answer: dict[str, Any]) -> tuple[str, int | None]:
    """The ETag and the size of the whole object that was read, as far as the answer tells them."""
    sent = _CONTENT_RANGE.fullmatch(answer.get("ContentRange") or "")
    size = (int(sent[3]) if sent[3] != "*" else None) if sent else answer.get("ContentLength")
    return _bare(answer.get("ETag")), size


def _check_not_decoded(answer: dict[str, Any], where: str) -> None:
    """Google Cloud Storage decompresses on the way, and then neither size nor range holds."""
    encoding = answer["ResponseMetadata"]["HTTPHeaders"].get("x-goog-stored-content-encoding", "identity")
    if encoding != "identity" and not answer.get("ContentEncoding"):
        raise _unusable(
            f"{where} is stored with Content-Encoding: {encoding}, and the store sends it decompressed.",
            "Upload it uncompressed and without that header.",
        )


def _check_range(answer: dict[str, Any], stored: StoredObject, start: int, end: int, where: str) -> None:
    """Some stores ignore Range."""
    sent = _CONTENT_RANGE.fullmatch(answer.get("ContentRange") or "")
    if ((int(sent[1]), int(sent[2]) + 1) if sent else (0, stored.size)) != (start, end):
        instead = sent[0] if sent else "the whole object"
        problem = f"Asked for bytes {start}-{end - 1} of {where}, the store sent {instead}."
        raise _range_ignored(problem, answer)


async def next_chunk(answer: dict[str, Any], owed: int, where: str) -> bytes:
    """At least one of the bytes that the body still owes, and no others."""
    chunk: bytes = await answer["Body"].read(MIB)
    if not chunk:
        raise aiohttp.ClientPayloadError("the body ended early")
    if len(chunk) > owed:
        raise _range_ignored(f"The store sent more than was asked for of {where}.", answer)
    return chunk


def _range_ignored(problem: str, answer: dict[str, Any]) -> ModelstageError:
    remedy = "Streaming needs ranged reads: enable them on the store, or bypass the proxy that drops Range."
    status = answer["ResponseMetadata"]["HTTPStatusCode"]
    return ModelstageError(Reason.RANGE_IGNORED, problem, remedy, http_status=status)


def not_s3(problem: str) -> ModelstageError:
    return _unusable(problem, "Check that the endpoint is the S3 API, not a web console or a login page.")


def _unusable(problem: str, remedy: str) -> ModelstageError:
    return ModelstageError(Reason.STORE_REFUSED, problem, remedy, http_status=200)


def _bare(etag: str | None) -> str:
    return (etag or "").removeprefix("W/").strip('"')
