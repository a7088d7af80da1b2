"""Requests to one bucket. Each is retried by one policy, and each read is tied to the listed object."""

import asyncio
import contextlib
import dataclasses
import re
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
from botocore.exceptions import BotoCoreError
from botocore.parsers import ResponseParserError
from botocore.utils import is_s3express_bucket

from modelstage.errors import ModelstageError, Reason, file_limit_failure
from modelstage.integrity.checks import Check
from modelstage.model.listing import Page, StoredObject
from modelstage.options import Options
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.interface import Checksum, Probe, Send, Store, StreamerAccess
from modelstage.stores.location import Connection, Location
from modelstage.stores.retry import RequestDeadline, RetryBudget, clock_ahead, note_retry
from modelstage.stores.s3.client import Client, Clients, Slots, streamer_access
from modelstage.stores.s3.diagnosis import ErrorResponse, explain_response, explain_transport
from modelstage.stores.s3.hosts import is_address, is_aws
from modelstage.stores.s3.reads import Reads, next_chunk, not_s3, page_of
from modelstage.stores.s3.settings import refuse_unless_fips, resolve_connection
from modelstage.stores.s3.writes import Writes
from modelstage.system.sizes import KIB
from modelstage.system.tasks import in_thread

# How a store answers when it looked for the bucket in the wrong part of the URL.
_MISADDRESSED = (
    Reason.BUCKET_NOT_FOUND,
    Reason.STORE_REFUSED,
    Reason.ACCESS_DENIED,
    Reason.CREDENTIALS_REJECTED,
    Reason.SOURCE_CHANGED,
)
_GUESS_SECONDS = 3.0  # The other style's host may never answer, and the refusal is due within five.


T = TypeVar("T")
_Attempt = Callable[[Any, RequestDeadline], Awaitable[T]]

_MIN_BYTES_PER_WINDOW = 16 * KIB  # A body that brings less than this in one stall window is trickling.
_MAX_REFUSALS = 2


class S3Store(Store):
    """One bucket. Its first listing finds the addressing style, and any answer may correct the region."""

    connection: Connection

    def __init__(self, location: Location, connection: Connection, timeout: float, progress: Progress):
        super().__init__(location, connection, timeout, progress)
        refuse_unless_fips(connection.endpoint)  # It may be a manifest's, chosen under other settings.
        self.connection = connection
        self._bucket = location.bucket
        self._clients = Clients(self._bucket, timeout)
        self._has_listed = False
        self._regions_tried = {connection.region}
        self._slots = Slots()
        self._reads = Reads(self._bucket, self._request)
        self._writes = Writes(self._bucket, self._request)

    async def __aexit__(self, *_: object) -> None:
        await self._clients.close()

    @classmethod
    def configured_connection(cls, options: Options) -> Connection:
        return resolve_connection(options)

    @property
    def credential_source(self) -> str | None:
        return self._clients.credentials.origin if self._clients.credentials else None

    def streamer_access(self) -> contextlib.AbstractContextManager[StreamerAccess]:
        return streamer_access(self._bucket, self.connection, self._clients.credentials, self._timeout)

    async def list_page(self, prefix: str, token: str | None = None) -> Page:
        page = await (self._list(prefix, token) if self._has_listed else self._first_page(prefix, token))
        self._has_listed = True
        return page

    async def peek(self, prefix: str) -> list[str]:
        page = await self._list(prefix, None, once=True)
        return [item.key for item in page.objects if item.size] + page.folders

    async def copy(
        self, stored: StoredObject, sink: Callable[[bytes], object], start: int = 0, end: int | None = None
    ) -> None:
        """A broken body is resumed where it broke. What befalls it after its last byte does not matter."""
        at, stop, where = start, stored.size if end is None else end, self.describe(stored.key)

        async def attempt(client: Any, deadline: RequestDeadline) -> None:
            nonlocal at
            answer = await self._reads.get(client, stored, at, stop, where)
            deadline.answered()
            alive_at = at
            async with answer["Body"]:
                while at < stop:
                    chunk = await next_chunk(answer, stop - at, where)
                    sink(chunk)
                    at += len(chunk)
                    self.progress.fetched(len(chunk))
                    if at - alive_at >= _MIN_BYTES_PER_WINDOW:
                        alive_at = at
                        deadline.progressed()

        if at < stop:
            await self._request("read", stored.key, attempt)

    async def probe(self, stored: StoredObject, *, once: bool = False) -> Probe:
        """This reads one byte, because the answer to a HEAD would not say why it is a refusal."""

        async def attempt(client: Any, _: RequestDeadline) -> Probe:
            began, where = time.monotonic(), self.describe(stored.key)
            answer = await self._reads.get(client, stored, 0, min(1, stored.size), where)
            async with answer["Body"]:
                if stored.size:
                    await next_chunk(answer, 1, where)
            seconds = time.monotonic() - began
            return Probe(str(answer.get("LastModified")), seconds, answer.get("ContentEncoding") or "")

        return await self._request("read", stored.key, attempt, once=once)

    async def checksum(self, stored: StoredObject) -> Checksum:
        return await self._reads.checksum(stored)

    async def stands_by(self, stored: StoredObject, failed: Check) -> bool:
        return not failed.part_size or await self._reads.has_equal_parts(stored, failed.part_size)

    async def put(self, key: str, data: memoryview, *, replace: bool = False) -> None:
        await self._writes.put(key, data, replace=replace)

    async def put_in_parts(self, key: str, fill: Callable[[Send], Awaitable[object]]) -> None:
        await self._writes.put_in_parts(key, fill)

    async def abort_uploads(self, key: str) -> None:
        await self._writes.abort_uploads(key)

    async def check_writable(self, key: str) -> None:
        await self._writes.abort(key, await self._writes.begin(key))  # It takes the permission of a PUT.

    async def _first_page(self, prefix: str, token: str | None) -> Page:
        """List in each likely addressing style, and keep the one that worked."""
        first, *others = _styles(self.connection, self._bucket)
        if self.connection.addressing not in ("auto", first):
            log.warning("addressing_overruled", message=f"This bucket or endpoint allows only {first} style.")
        try:
            self.connection = dataclasses.replace(self.connection, addressing=first)
            return await self._list(prefix, token)
        except ModelstageError as error:
            failure = error
        for style in others if failure.reason in _MISADDRESSED else ():
            try:
                async with asyncio.timeout(_GUESS_SECONDS):
                    self.connection = dataclasses.replace(self.connection, addressing=style)
                    return await self._list(prefix, token, once=True)
            except (ModelstageError, TimeoutError):
                self.connection = dataclasses.replace(self.connection, addressing=first)
        if failure.reason is Reason.SOURCE_CHANGED:
            # "No such key" for a listing: the store took the bucket's name for a key.
            remedy = "Leave the bucket's name out of the endpoint."
            raise ModelstageError(Reason.STORE_REFUSED, failure.problem, remedy, **failure.facts)
        raise failure

    async def _list(self, prefix: str, token: str | None, *, once: bool = False) -> Page:
        async def attempt(client: Any, _: RequestDeadline) -> Page:
            more = {"ContinuationToken": token} if token else {}
            answer = await client.list_objects_v2(Bucket=self._bucket, Prefix=prefix, Delimiter="/", **more)
            self._clock_ahead = clock_ahead(answer["ResponseMetadata"]["HTTPHeaders"])
            return page_of(answer, self.describe(prefix))

        return await self._request("list", prefix, attempt, once=once)

    async def _request(
        self, verb: str, key: str, attempt: _Attempt[T], *, once: bool = False, extra: float = 0
    ) -> T:
        uri = self.uri(key)
        async with self._slots.take() as throttled:
            budget = RetryBudget(self._timeout, self.progress)
            deadline = RequestDeadline(self._timeout, budget, extra)
            refusals = 0
            while True:
                try:
                    client = await self._clients.current(self.connection)
                    try:
                        return await self._attempt(client, verb, uri, attempt, deadline)
                    except ModelstageError as error:
                        if error.reason not in (Reason.CREDENTIALS_REJECTED, Reason.ACCESS_DENIED):
                            raise
                        # STS makes other keys each time, so having others is no proof of having better.
                        refusals += 1
                        if refusals > _MAX_REFUSALS or not await self._clients.renew(client):
                            raise
                        note_retry(error, self.progress)
                except _ConnectionCorrected:
                    continue
                except ModelstageError as error:
                    if error.reason is Reason.STORE_UNAVAILABLE:
                        throttled()
                    if once:
                        raise error.replace(uri=uri) from None
                    await asyncio.sleep(budget.pause_after(error.replace(uri=uri)))

    async def _attempt(
        self, client: Client, verb: str, uri: str, attempt: _Attempt[T], deadline: RequestDeadline
    ) -> T:
        connection, action = client.connection, f"{verb} {uri}"
        try:
            async with deadline.running():
                result = await attempt(client.s3, deadline)
            self.answering = True
            return result
        except ErrorResponse as response:
            self.answering = response.throttled or not response.busy
            region = response.region
            if response.status < 404 and region and region not in self._regions_tried:
                self._regions_tried.add(region)
                self.connection = dataclasses.replace(self.connection, region=region)
                log.info("region_corrected", region=region)
            if self.connection != connection:
                raise _ConnectionCorrected from None
            raise explain_response(response, verb, uri, connection, client.credentials) from None
        except ResponseParserError:
            raise not_s3(f"Could not {action} at {connection.url}: the answer is not S3's.") from None
        except (BotoCoreError, aiohttp.ClientError, TimeoutError, ConnectionError, ssl.SSLError) as error:
            cause, self.answering = error, False
        raise file_limit_failure(cause) or await in_thread(
            lambda: explain_transport(cause, action, connection)
        )


class _ConnectionCorrected(Exception):
    """The connection was corrected meanwhile, so the request is worth making again."""


def _styles(connection: Connection, bucket: str) -> list[str]:
    host = urlsplit(connection.url).hostname or ""
    # The SDK falls back to paths in these cases by itself, and the streamer must be told the same.
    if is_address(host) or not re.fullmatch(r"[a-z0-9][a-z0-9.-]+[a-z0-9]", bucket):
        return ["path"]
    if "." in bucket and connection.tls:
        return ["path"]
    if is_aws(connection) and is_s3express_bucket(bucket):
        return ["virtual"]
    if connection.addressing != "auto":
        return [connection.addressing]
    # Several of AWS's hosts, such as those for FIPS, have an address only with a bucket's name in front.
    return ["virtual"] if is_aws(connection) else ["path", "virtual"]
