"""The checksum that a store keeps of an object. Stores differ, so an answer that is in doubt gives none."""

import base64
import re
from collections.abc import Awaitable, Callable
from typing import Any

from modelstage.integrity.checks import CRCS, Check
from modelstage.model.listing import StoredObject
from modelstage.stores.interface import Checksum
from modelstage.system.tasks import gather_or_cancel

Describe = Callable[..., Awaitable[dict[str, Any]]]
_SIZES = {name: crc.size for name, crc in CRCS.items()} | {"sha256": 32}  # The fastest come first.
_MD5 = re.compile("[0-9a-f]{32}")
_MULTIPART = re.compile(r".*-(\d{1,5})")


async def ask_checksum(describe: Describe, stored: StoredObject) -> Checksum:
    """One HEAD, or two for a composite. They need no permission but that to read the object."""
    answer = await describe()
    encrypted = answer.get("ServerSideEncryption", "AES256") != "AES256" or "SSECustomerAlgorithm" in answer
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
            first = await describe(PartNumber=1)
            part_size, parts = first.get("ContentLength", 0), first.get("PartsCount", 1)
            if not part_size or parts != -(-stored.size // part_size) or count != str(parts):
                continue
        return Checksum(Check(0, stored.size, algorithm, value, part_size), md5)
    return Checksum(None, md5)


async def has_equal_parts(describe: Describe, stored: StoredObject, size: int) -> bool:
    parts = await gather_or_cancel(describe(PartNumber=n) for n in range(1, -(-stored.size // size)))
    return all(part.get("ContentLength", size) == size for part in parts)
