"""The checksum that a store keeps of an object. Stores differ, so an answer that is in doubt gives none."""

import base64
import re
from collections.abc import Awaitable, Callable
from typing import Any

from modelstage.errors import ModelstageError
from modelstage.integrity.checks import CRCS, Check
from modelstage.model.listing import StoredObject
from modelstage.status.logs import log
from modelstage.stores.interface import Checksum
from modelstage.stores.s3.reads import version_of
from modelstage.system.tasks import gather_or_cancel

_SIZES = {name: crc.size for name, crc in CRCS.items()} | {"sha256": 32}  # The fastest come first.
_MD5 = re.compile("[0-9a-f]{32}")
_MULTIPART = re.compile(r".*-(\d{1,5})")


class Checksums:
    """Asks one bucket about its objects."""

    def __init__(self, bucket: str, request: Callable[..., Awaitable[Any]]) -> None:
        self._bucket = bucket
        self._request = request

    async def of(self, stored: StoredObject) -> Checksum:
        """One HEAD, or two for a composite. They need no permission but that to read the object."""
        answer = await self._describe(stored)
        encrypted = (
            answer.get("ServerSideEncryption", "AES256") != "AES256" or "SSECustomerAlgorithm" in answer
        )
        md5 = bool(answer) and not encrypted and bool(_MD5.fullmatch(stored.etag))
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
            return Checksum(Check(0, stored.size, algorithm, value, part_size), md5)
        return Checksum(None, md5)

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
        return dict(answer) if version_of(answer)[0] == stored.etag else {}
