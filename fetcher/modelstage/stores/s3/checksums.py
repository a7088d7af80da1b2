"""The CRC that a store keeps of an object. Stores differ here, so an answer that is in doubt gives none."""

import base64
import re
from typing import Any

from modelstage.integrity.checks import CRCS, Check
from modelstage.model.listing import StoredObject
from modelstage.stores.interface import Checksum
from modelstage.stores.s3 import responses
from modelstage.stores.s3.diagnosis import ErrorResponse

_MD5 = re.compile("[0-9a-f]{32}")
_MULTIPART = re.compile(r".*-(\d{1,5})")


async def ask_checksum(client: Any, bucket: str, stored: StoredObject) -> Checksum:
    """One HEAD, or two for a composite. They need no permission but that to read the object."""
    answer = await _head(client, bucket, stored)
    encrypted = answer.get("ServerSideEncryption", "AES256") != "AES256" or "SSECustomerAlgorithm" in answer
    md5 = bool(answer) and not encrypted and bool(_MD5.fullmatch(stored.etag))
    for algorithm, crc in CRCS.items():
        text, _, count = answer.get(f"Checksum{algorithm.upper()}", "").partition("-")
        try:
            value = base64.b64decode(text, validate=True)
        except ValueError:
            continue
        if len(value) != crc.size:
            continue
        part_size = 0
        # Some stores mark a composite neither with its type nor with its count.
        if not count and answer.get("ChecksumType") != "FULL_OBJECT":
            count = multipart[1] if (multipart := _MULTIPART.fullmatch(stored.etag)) else ""
        if count:
            first = await _head(client, bucket, stored, PartNumber=1)
            part_size, parts = first.get("ContentLength", 0), first.get("PartsCount", 1)
            if not part_size or parts != -(-stored.size // part_size) or count != str(parts):
                continue
        return Checksum(Check(0, stored.size, algorithm, value, part_size), md5)
    return Checksum(None, md5)


async def ask_part_size(client: Any, bucket: str, stored: StoredObject, number: int) -> int | None:
    size: int | None = (await _head(client, bucket, stored, PartNumber=number)).get("ContentLength")
    return size


async def _head(client: Any, bucket: str, stored: StoredObject, **more: int) -> dict[str, Any]:
    """Empty if the store refuses, or speaks of another version. The reads will name either."""
    try:
        answer = await client.head_object(Bucket=bucket, Key=stored.key, ChecksumMode="ENABLED", **more)
    except ErrorResponse as response:
        if response.busy:
            raise
        return {}
    return dict(answer) if responses.version_of(answer)[0] == stored.etag else {}
