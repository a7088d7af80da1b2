"""Requests to one bucket. Each is retried by one policy, and each read is tied to the listed object."""

import asyncio
import dataclasses
import io
import ssl
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp
from botocore.exceptions import BotoCoreError
from botocore.parsers import ResponseParserError

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.connection import Connection
from modelstage.stores.retry import RequestDeadline, RetryBudget, note_retry
from modelstage.stores.s3 import responses
from modelstage.stores.s3.client import MAX_CONNECTIONS, Client, Clients
from modelstage.stores.s3.credentials import Credentials
from modelstage.stores.s3.diagnosis import ErrorResponse, explain_response, explain_transport
from modelstage.stores.s3.responses import Page
from modelstage.system.sizes import KIB, MIB
from modelstage.system.tasks import in_thread

T = TypeVar("T")

_MIN_BYTES_PER_WINDOW = 16 * KIB  # A body that brings less than this in one stall window is trickling.
_MIN_UPLOAD_RATE = MIB
_MAX_REFUSALS = 2


class Store:
    def __init__(self, connection: Connection, bucket: str, timeout: float, progress: Progress) -> None:
        self.connection = connection
        self.bucket = bucket
        self.timeout = timeout
        self.progress = progress
        self._clients = Clients(timeout)
        self._regions_tried = {connection.region}
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._clients.close()

    @property
    def credentials(self) -> Credentials | None:
        """Those of the latest request."""
        return self._clients.credentials

    def uri(self, key: str) -> str:
        return f"s3://{self.bucket}/{key}"

    async def list_page(self, prefix: str, token: str | None = None, *, once: bool = False) -> Page:
        """One page of one folder: its objects and its sub-folders."""

        async def attempt(client: Any, _: RequestDeadline) -> Page:
            more = {"ContinuationToken": token} if token else {}
            answer = await client.list_objects_v2(Bucket=self.bucket, Prefix=prefix, Delimiter="/", **more)
            return responses.page_of(answer, f"{self.uri(prefix)} at {self.connection.url}")

        return await self._request(f"list {self.uri(prefix)}", attempt, once=once)

    async def read(self, stored: StoredObject, start: int = 0, end: int | None = None) -> bytes:
        buffer = io.BytesIO()
        await self.copy(stored, buffer.write, start, end)
        return buffer.getvalue()

    async def copy(
        self, stored: StoredObject, sink: Callable[[bytes], object], start: int = 0, end: int | None = None
    ) -> None:
        """Hand the range's bytes to the sink, each once. A broken body is resumed where it broke."""
        at, stop = start, stored.size if end is None else end

        async def attempt(client: Any, deadline: RequestDeadline) -> None:
            nonlocal at
            answer = await self._get(client, stored, at, stop)
            deadline.answered()
            async with answer["Body"]:
                alive_at = at
                while chunk := await answer["Body"].read(MIB):
                    sink(chunk)
                    at += len(chunk)
                    self.progress.fetched(len(chunk))
                    if at - alive_at >= _MIN_BYTES_PER_WINDOW:
                        alive_at = at
                        deadline.progressed()
            if at != stop:
                raise aiohttp.ClientPayloadError("the body ended early")

        if at < stop:
            await self._request(f"read {self.uri(stored.key)}", attempt)

    async def probe(self, stored: StoredObject, *, once: bool = False) -> tuple[str, float]:
        """Confirm that the object is unchanged and readable. Returns its Last-Modified and the latency.

        This reads one byte, because the answer to a HEAD would not say why it is a response.
        """

        async def attempt(client: Any, _: RequestDeadline) -> tuple[str, float]:
            began = time.monotonic()
            answer = await self._get(client, stored, 0, 1)
            async with answer["Body"]:
                await answer["Body"].read()
            return str(answer.get("LastModified")), time.monotonic() - began

        return await self._request(f"read {self.uri(stored.key)}", attempt, once=once)

    async def write(self, key: str, path: Path) -> None:
        async def attempt(client: Any, _: RequestDeadline) -> None:
            with path.open("rb") as file:
                await client.put_object(Bucket=self.bucket, Key=key, Body=file)

        await self._request(f"write {self.uri(key)}", attempt, extra=path.stat().st_size / _MIN_UPLOAD_RATE)

    async def _get(self, client: Any, stored: StoredObject, start: int, end: int) -> Any:
        part = {} if end - start == stored.size else {"Range": f"bytes={start}-{end - 1}"}
        answer = await client.get_object(
            Bucket=self.bucket, Key=stored.key, IfMatch=f'"{stored.etag}"', **part
        )
        try:
            responses.check_read(
                answer, stored, start, end, f"{self.uri(stored.key)} at {self.connection.url}"
            )
        except ModelstageError:
            answer["Body"].close()  # Unread: it may be a whole shard.
            raise
        return answer

    async def _request(
        self,
        action: str,
        attempt: Callable[[Any, RequestDeadline], Awaitable[T]],
        *,
        once: bool = False,
        extra: float = 0,
    ) -> T:
        async with self._slots:
            budget = RetryBudget(self.timeout, self.progress)
            deadline = RequestDeadline(self.timeout, budget, extra)
            refusals = 0
            while True:
                try:
                    client = await self._clients.current(self.connection)
                    try:
                        return await self._attempt(client, action, attempt, deadline)
                    except ModelstageError as error:
                        if error.reason not in (Reason.CREDENTIALS_REJECTED, Reason.ACCESS_DENIED):
                            raise
                        # STS makes other keys each time, so having others is no proof of having better.
                        refusals += 1
                        if refusals > _MAX_REFUSALS or not await self._clients.renew(client):
                            raise
                        note_retry(error, self.progress)
                except _Corrected:
                    continue
                except ModelstageError as error:
                    if once:
                        raise
                    await asyncio.sleep(budget.pause_after(error))

    async def _attempt(
        self,
        client: Client,
        action: str,
        attempt: Callable[[Any, RequestDeadline], Awaitable[T]],
        deadline: RequestDeadline,
    ) -> T:
        connection = client.connection
        try:
            async with deadline.running():
                return await attempt(client.s3, deadline)
        except ErrorResponse as response:
            region = response.region
            if response.status < 404 and region and region not in self._regions_tried:
                self._regions_tried.add(region)
                self.connection = dataclasses.replace(self.connection, region=region)
                log.info("region_corrected", region=region)
            if self.connection != connection:
                raise _Corrected from None
            raise explain_response(response, action, connection, client.credentials) from None
        except ResponseParserError:
            raise responses.not_s3(
                f"Could not {action} at {connection.url}: the answer is not S3's."
            ) from None
        except (BotoCoreError, aiohttp.ClientError, TimeoutError, ConnectionError, ssl.SSLError) as error:
            cause = error
        raise await in_thread(lambda: explain_transport(cause, action, connection))


class _Corrected(Exception):
    """The connection was corrected meanwhile, so the request is worth making again."""
