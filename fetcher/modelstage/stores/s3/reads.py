"""Ties each read to the listed version, and tells a replaced object from a store that contradicts itself."""

from dataclasses import dataclass
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.stores.interface import source_changed
from modelstage.stores.s3 import responses
from modelstage.stores.s3.diagnosis import ErrorResponse

_CONDITION_REFUSED = (412, 501)


class Reads:
    """The GETs of one bucket. They carry If-Match until the store has refused a condition that held."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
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
            responses.check_not_decoded(answer, where)
            etag, size = responses.version_of(answer)
            is_page = answer.get("ContentType", "").startswith("text/html") and ".htm" not in stored.key
            if is_page and etag != stored.etag and size != stored.size:
                raise responses.not_s3(f"Reading {where} gives a web page instead.")
            # Some stores ignore If-Match. A proxy may drop the ETag, and then only If-Match ties the read.
            if (etag != stored.etag and (etag or not conditional)) or size not in (None, stored.size):
                found = f"{f'ETag {etag}' if etag else 'no ETag'} and {size} bytes"
                raise _OtherVersion(answer["ResponseMetadata"]["HTTPStatusCode"], found)
            responses.check_range(answer, stored, start, end, where)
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
        for item in answer.get("Contents", ()):
            if item["Key"] == key:
                return responses.listed_object(item)
        return None


@dataclass
class _OtherVersion(Exception):
    """The store refused the condition, or sent another version than the listed one."""

    status: int
    found: str = ""


def _replaced(stored: StoredObject, where: str, other: _OtherVersion) -> ModelstageError:
    problem = f"{where} was replaced or deleted: it had ETag {stored.etag} and {stored.size} bytes."
    return source_changed(problem).replace(http_status=other.status)
