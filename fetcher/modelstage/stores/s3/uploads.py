"""Multipart uploads, with a CRC of the whole object."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.status.logs import log
from modelstage.stores.interface import KeyTaken, Send, UploadSpoiled
from modelstage.stores.s3.writes import CHECKSUM, CRC, NEW_KEY, Parameters, Sent, Writes, crc_text
from modelstage.system.sizes import MIB

_WHOLE = {"ChecksumType": "FULL_OBJECT"}
_ATTEMPTS = 3
_JOIN_RATE = 100 * MIB  # Some stores copy the parts together before they answer.
_ABORT_SECONDS = 5.0  # Whoever sent SIGTERM will not wait long.


class MultipartUpload:
    """One upload that has begun."""

    def __init__(self, writes: Writes, key: str, upload_id: str) -> None:
        self.completed = False
        self._writes = writes
        self._key = key
        self._id = {"UploadId": upload_id}
        self._parts: dict[int, Sent] = {}

    async def send(self, number: int, data: memoryview) -> None:
        part = self._id | {"PartNumber": number + 1}
        with _unless_overtaken():
            self._parts[number] = await self._writes.send("upload_part", self._key, data, part, condition={})

    async def complete(self) -> None:
        parts = [self._parts[number] for number in range(len(self._parts))]
        crc = functools.reduce(lambda crc, part: CRC.combine(crc, part.crc, part.size), parts, 0)
        extra = sum(part.size for part in parts) / _JOIN_RATE

        async def call(offered: Parameters) -> None:
            entries = [
                {"PartNumber": number, "ETag": part.etag}
                | ({CHECKSUM: crc_text(part.crc)} if CHECKSUM in offered else {})
                for number, part in enumerate(parts, 1)
            ]
            parameters = self._id | offered | {"MultipartUpload": {"Parts": entries}}
            await self._writes.call("complete_multipart_upload", self._key, parameters, extra=extra)

        with _unless_overtaken():
            await self._writes.offering(
                "complete_multipart_upload",
                call,
                checksum=_WHOLE | {CHECKSUM: crc_text(crc)},
                condition=NEW_KEY,
            )
        self.completed = True


async def put_in_parts(writes: Writes, key: str, fill: Callable[[Send], Awaitable[object]]) -> None:
    for _ in range(_ATTEMPTS):
        try:
            async with multipart_upload(writes, key) as upload:
                await fill(upload.send)
                return await upload.complete()
        except UploadSpoiled:
            log.warning("upload_spoiled", key=key, message="Another write came between, so it is sent again.")
    problem = f"Could not complete any of {_ATTEMPTS} uploads of {key}: the store answered 409."
    remedy = "Something else keeps writing or deleting that key: stop it, and run this again."
    raise ModelstageError(Reason.STORE_UNAVAILABLE, problem, remedy, http_status=409)


@contextlib.asynccontextmanager
async def multipart_upload(writes: Writes, key: str) -> AsyncIterator[MultipartUpload]:
    async def begin(encryption: Parameters) -> Any:
        return await writes.offering(
            "create_multipart_upload",
            lambda offered: writes.call("create_multipart_upload", key, encryption | offered),
            checksum=_WHOLE | {"ChecksumAlgorithm": "CRC64NVME"},
        )

    begun = await writes.encrypting(key, begin)
    upload = MultipartUpload(writes, key, begun["UploadId"])
    try:
        yield upload
    finally:
        if not upload.completed:
            await _abort(writes, key, begun["UploadId"])


async def abort_uploads(writes: Writes, key: str) -> None:
    try:
        # MinIO lists the uploads of one whole key, and none for a folder.
        found = await writes.call("list_multipart_uploads", key, {"Prefix": key}, once=True)
    except ModelstageError:
        return
    for upload in found.get("Uploads", ()):
        if upload["Key"] == key:
            await _abort(writes, key, upload["UploadId"])


async def _abort(writes: Writes, key: str, upload_id: str) -> None:
    try:
        async with asyncio.timeout(_ABORT_SECONDS):
            await writes.call("abort_multipart_upload", key, {"UploadId": upload_id})
    except (ModelstageError, TimeoutError) as error:
        if not _is_gone(error):
            advice = "Grant s3:AbortMultipartUpload, or have a lifecycle rule remove unfinished uploads."
            cause = error.problem if isinstance(error, ModelstageError) else "The store did not answer."
            log.warning("upload_not_aborted", key=key, message=f"{cause} {advice}")


@contextlib.contextmanager
def _unless_overtaken() -> Iterator[None]:
    """An upload vanishes once it is complete, and another push aborts it once that has written the key."""
    try:
        yield
    except ModelstageError as error:
        if _is_gone(error):
            raise KeyTaken from error
        raise


def _is_gone(error: Exception) -> bool:
    return isinstance(error, ModelstageError) and error.facts.get("store_code") == "NoSuchUpload"
