"""Writes that carry a checksum and replace nothing, as far as the store lets them."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import itertools
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn

from aiohttp.abc import AbstractStreamWriter
from aiohttp.payload import Payload
from botocore.config import Config

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import CRCS
from modelstage.status.logs import log
from modelstage.stores.interface import KeyTaken, Send
from modelstage.stores.retry import RequestDeadline
from modelstage.stores.s3.diagnosis import CONFLICT, KMS_REMEDY, ErrorResponse
from modelstage.system.sizes import KIB, MIB
from modelstage.system.tasks import in_thread

_SLICE = 256 * KIB
_UNSIGNED = Config(s3={"payload_signing_enabled": False})
Parameters = dict[str, Any]
_CRC, _CHECKSUM = CRCS["crc64nvme"], "ChecksumCRC64NVME"
_ALGORITHM = {"ChecksumAlgorithm": "CRC64NVME"}  # Object Lock demands this header, or an MD5.
_WHOLE = {"ChecksumType": "FULL_OBJECT"}
_NEW_KEY = {"IfNoneMatch": "*"}
_NO_MATTER_OF_HEADERS = re.compile("InvalidPart|EntityToo|Quota")
_NO_DEFAULT_ENCRYPTION = ("ServerSideEncryptionConfigurationNotFoundError", "NotImplemented")
_UPLOAD_ATTEMPTS = 3
_JOIN_RATE = 100 * MIB  # Some stores copy the parts together before they answer.
_ABORT_SECONDS = 5.0  # Whoever sent SIGTERM will not wait long.


class Body(Payload):
    """That of a PUT, which botocore hands to aiohttp uncopied. `on_sent` is told how far it has got."""

    def __init__(self, data: memoryview, on_sent: Callable[[int], None]) -> None:
        super().__init__(data)
        self._size = len(data)
        self._on_sent = on_sent

    async def write(self, writer: AbstractStreamWriter) -> None:
        for start in range(0, len(self._value), _SLICE):
            await writer.write(self._value[start : start + _SLICE])
            self._on_sent(start)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    def read(self, *_: int) -> NoReturn:
        """botocore takes only what looks like a file, but has no reason to use it as one."""
        raise NotImplementedError

    seek = read


def send_body_at_once(request: Any, **_: Any) -> None:
    """aiohttp would wait without end for the "100 Continue" that some proxies never pass on."""
    del request.headers["Expect"]


def leave_payload_unsigned(request: Any, **_: Any) -> None:
    """The signature covers the header with the body's checksum. A second SHA-256 would halve the speed."""
    if isinstance(request.data, Body):
        request.context["client_config"] = request.context["client_config"].merge(_UNSIGNED)


class _UploadSpoiled(Exception):
    """Another write or a delete came between an upload's start and its end. It can never be completed."""


class Sent(NamedTuple):
    """A body that the store has taken."""

    etag: str
    size: int
    crc: int


class Writes:
    """The writes to one bucket. They learn which headers the store refuses, and whether it checks a CRC."""

    def __init__(self, bucket: str, request: Callable[..., Awaitable[Any]]) -> None:
        self._bucket = bucket
        self._request = request
        self._refused: set[str] = set()
        self._taken: set[tuple[str, str]] = set()
        self._checks_crc = False
        self._encryption: Parameters = {}

    async def put(self, key: str, data: memoryview, *, replace: bool) -> None:
        condition = {} if replace else _NEW_KEY
        await self._encrypting(key, lambda how: self._send("put_object", key, data, how, condition))

    async def put_in_parts(self, key: str, fill: Callable[[Send], Awaitable[object]]) -> None:
        for _ in range(_UPLOAD_ATTEMPTS):
            upload = await self.begin(key)
            try:
                return await self._upload(key, upload, fill)
            except BaseException as error:
                await self.abort(key, upload)
                # An upload vanishes once it is complete, or when another push has written the key.
                if _is_gone(error):
                    raise KeyTaken from error
                if not isinstance(error, _UploadSpoiled):
                    raise
            log.warning("upload_spoiled", key=key, message="Another write came between, so it is sent again.")
        problem = f"Could not complete any of {_UPLOAD_ATTEMPTS} uploads of {key}: the store answered 409."
        remedy = "Something else keeps writing or deleting that key: stop it, and run this again."
        raise ModelstageError(Reason.STORE_UNAVAILABLE, problem, remedy, http_status=409)

    async def begin(self, key: str) -> Parameters:
        """Returns what names the new upload."""

        async def create(encryption: Parameters) -> Any:
            call = functools.partial(self._call, "create_multipart_upload", key)
            return await self._offering(
                "create", lambda it: call(it | encryption), checksum=_WHOLE | _ALGORITHM
            )

        return {"UploadId": (await self._encrypting(key, create))["UploadId"]}

    async def abort(self, key: str, upload: Parameters) -> None:
        try:
            async with asyncio.timeout(_ABORT_SECONDS):
                await self._call("abort_multipart_upload", key, upload)
        except (ModelstageError, TimeoutError) as error:
            if not _is_gone(error):
                advice = "Grant s3:AbortMultipartUpload, or have a lifecycle rule remove unfinished uploads."
                cause = error.problem if isinstance(error, ModelstageError) else "The store did not answer."
                log.warning("upload_not_aborted", key=key, message=f"{cause} {advice}")

    async def abort_uploads(self, key: str) -> None:
        with contextlib.suppress(ModelstageError):
            # MinIO lists the uploads of one whole key, and none for a folder.
            found = await self._call("list_multipart_uploads", key, {"Prefix": key}, once=True)
            for upload in found.get("Uploads", ()):
                if upload["Key"] == key:
                    await self.abort(key, {"UploadId": upload["UploadId"]})

    async def _upload(self, key: str, upload: Parameters, fill: Callable[[Send], Awaitable[object]]) -> None:
        """Send the parts, and join them under a CRC of the whole object."""
        sent: dict[int, Sent] = {}

        async def send(number: int, data: memoryview) -> None:
            sent[number] = await self._send("upload_part", key, data, upload | {"PartNumber": number + 1}, {})

        await fill(send)
        parts = [sent[number] for number in range(len(sent))]
        crc = functools.reduce(lambda crc, part: _CRC.combine(crc, part.crc, part.size), parts, 0)

        async def complete(offered: Parameters) -> None:
            entries = [
                {"PartNumber": number, "ETag": part.etag}
                | (_crc_header(part.crc) if _CHECKSUM in offered else {})
                for number, part in enumerate(parts, 1)
            ]
            parameters = upload | offered | {"MultipartUpload": {"Parts": entries}}
            extra = sum(part.size for part in parts) / _JOIN_RATE
            await self._call("complete_multipart_upload", key, parameters, extra=extra)

        await self._offering("complete", complete, checksum=_WHOLE | _crc_header(crc), condition=_NEW_KEY)

    async def _encrypting(self, key: str, create: Callable[[Parameters], Awaitable[Any]]) -> Any:
        """Create an object, with encryption headers if the bucket's policy denies that without them."""
        try:
            return await create(self._encryption)
        except ModelstageError as denial:
            # Whoever may not use the bucket's key must not store the model under another.
            if denial.reason is not Reason.ACCESS_DENIED or denial.remedy.startswith(KMS_REMEDY):
                raise
            for encryption in await self._encryptions(key):
                try:
                    answer = await create(encryption)
                except ModelstageError as error:
                    if error.reason.transient:
                        raise
                else:
                    self._encryption = encryption
                    log.info("encryption_demanded", **encryption)
                    return answer
            raise

    async def _encryptions(self, key: str) -> list[Parameters]:
        """None that could be weaker than the bucket's default, so none at all if that cannot be read."""
        try:
            found = await self._request(
                "write", key, lambda s3, _: s3.get_bucket_encryption(Bucket=self._bucket)
            )
        except ModelstageError as error:
            if error.reason.transient:
                raise
            if error.facts.get("store_code") not in _NO_DEFAULT_ENCRYPTION:
                return []
            found = {}
        for rule in found.get("ServerSideEncryptionConfiguration", {}).get("Rules", ()):
            own = rule.get("ApplyServerSideEncryptionByDefault", {})
            if own.get("SSEAlgorithm", "AES256") != "AES256":
                kms_key = {"SSEKMSKeyId": own["KMSMasterKeyID"]} if own.get("KMSMasterKeyID") else {}
                return [{"ServerSideEncryption": own["SSEAlgorithm"]} | kms_key]
        return [{"ServerSideEncryption": name} for name in ("AES256", "aws:kms")]  # A denial names neither.

    async def _send(
        self, operation: str, key: str, data: memoryview, fixed: Parameters, condition: Parameters
    ) -> Sent:
        """MD5 is thirty times slower. It goes beside the CRC until the store shows that it checks that.

        R2 takes only one of the two and a directory bucket no MD5, so the MD5 is the first to be dropped.
        """
        crc = await in_thread(lambda: _CRC.of(data, 0))

        async def call(offered: Parameters) -> Any:
            if "ContentMD5" in offered or _CHECKSUM not in offered:
                offered["ContentMD5"] = await in_thread(lambda: _md5(data))
            return await self._call(operation, key, fixed | offered, data)

        md5 = {} if self._checks_crc else {"ContentMD5": ""}
        checksum = _ALGORITHM | _crc_header(crc)
        answer = await self._offering(operation, call, md5=md5, checksum=checksum, condition=condition)
        # Some stores take the header and do nothing with it.
        self._checks_crc |= answer.get(_CHECKSUM) == checksum[_CHECKSUM]
        return Sent(answer.get("ETag", ""), len(data), crc)

    async def _offering(
        self, operation: str, call: Callable[[Parameters], Awaitable[Any]], **features: Parameters
    ) -> Any:
        """Call with the parameters of as many features as the store takes. Its refusals seldom say which."""
        names = [name for name in features if features[name] and name not in self._refused]
        doubtful = [name for name in names if (operation, name) not in self._taken]
        refusals = []
        for count in range(len(doubtful) + 1):
            for dropped in itertools.combinations(doubtful, count):
                offered = {k: v for name in names if name not in dropped for k, v in features[name].items()}
                try:
                    answer = await call(offered)
                except ModelstageError as error:
                    if not _may_be_about_a_header(error):
                        raise
                    refusals.append(error)
                    continue
                self._taken.update((operation, name) for name in names if name not in dropped)
                for name in set(dropped) - self._refused:
                    self._refused.add(name)
                    report = log.info if name == "md5" else log.warning
                    report("write_feature_refused", feature=name, message=refusals[0].problem)
                return answer
        raise refusals[-1]

    async def _call(
        self, operation: str, key: str, parameters: Parameters, data: memoryview | None = None, **how: Any
    ) -> Any:
        furthest = 0

        async def attempt(client: Any, deadline: RequestDeadline) -> Any:
            began = time.monotonic()

            def on_sent(count: int) -> None:
                nonlocal furthest
                if count > furthest:  # Sending the same bytes again is no progress.
                    furthest = count
                    deadline.progressed()
                deadline.sending(time.monotonic() - began)

            where = {"Bucket": self._bucket} | ({} if "Prefix" in parameters else {"Key": key})
            body = {"Body": Body(data, on_sent), "ContentLength": len(data)} if data else {}
            try:
                return await getattr(client, operation)(**where, **parameters, **body)
            except ErrorResponse as response:
                if response.status == 412 or response.field("Code") == "PreconditionFailed":
                    raise KeyTaken from None
                if "MultipartUpload" in parameters and re.fullmatch(CONFLICT, response.field("Code")):
                    raise _UploadSpoiled from None
                raise

        return await self._request("write", key, attempt, **how)


def _crc_header(crc: int) -> Parameters:
    return {_CHECKSUM: base64.b64encode(crc.to_bytes(_CRC.size, "big")).decode()}


def _is_gone(error: BaseException) -> bool:
    return isinstance(error, ModelstageError) and error.facts.get("store_code") == "NoSuchUpload"


def _md5(data: memoryview) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _may_be_about_a_header(error: ModelstageError) -> bool:
    return (
        error.reason is Reason.STORE_REFUSED
        and error.facts.get("http_status") in (400, 501)
        and not _NO_MATTER_OF_HEADERS.search(error.facts.get("store_code", ""))
    )
