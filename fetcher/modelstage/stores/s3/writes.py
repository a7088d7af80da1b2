"""Writes that carry a checksum and replace nothing, as far as the store lets them."""

import base64
import contextlib
import itertools
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import CRCS, HASHES
from modelstage.status.logs import log
from modelstage.stores.interface import KeyTaken, UploadSpoiled
from modelstage.stores.retry import RequestDeadline
from modelstage.stores.s3.body import Body
from modelstage.stores.s3.diagnosis import CONFLICT, KMS_REMEDY, ErrorResponse
from modelstage.system.tasks import in_thread

CRC = CRCS["crc64nvme"]
CHECKSUM = "ChecksumCRC64NVME"
Parameters = dict[str, Any]
NEW_KEY: Parameters = {"IfNoneMatch": "*"}
_NO_MATTER_OF_HEADERS = re.compile("InvalidPart|EntityToo|Quota")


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
        condition = {} if replace else NEW_KEY
        await self.encrypting(key, lambda how: self.send("put_object", key, data, how, condition=condition))

    async def encrypting(self, key: str, create: Callable[[Parameters], Awaitable[Any]]) -> Any:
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
        """A policy does not say which it wants. A bucket that is known to use KMS gets only its own key."""
        with contextlib.suppress(ModelstageError, LookupError):
            found = await self._request(
                "write", key, lambda s3, _: s3.get_bucket_encryption(Bucket=self._bucket)
            )
            own = found["ServerSideEncryptionConfiguration"]["Rules"][0]["ApplyServerSideEncryptionByDefault"]
            if own["SSEAlgorithm"] != "AES256":
                kms_key = {"SSEKMSKeyId": own["KMSMasterKeyID"]} if own.get("KMSMasterKeyID") else {}
                return [{"ServerSideEncryption": own["SSEAlgorithm"]} | kms_key]
        return [{"ServerSideEncryption": name} for name in ("AES256", "aws:kms")]

    async def send(
        self, operation: str, key: str, data: memoryview, fixed: Parameters, *, condition: Parameters
    ) -> Sent:
        """MD5 is thirty times slower. It goes beside the CRC until the store shows that it checks that.

        R2 takes only one of the two and a directory bucket no MD5, so the MD5 is the first to be dropped.
        """
        crc = await in_thread(lambda: CRC.of(data, 0))

        async def call(offered: Parameters) -> Any:
            if "ContentMD5" in offered or CHECKSUM not in offered:
                offered["ContentMD5"] = await in_thread(lambda: _md5(data))
            return await self.call(operation, key, fixed | offered, data)

        md5 = {} if self._checks_crc else {"ContentMD5": ""}
        checksum = {"ChecksumAlgorithm": "CRC64NVME", CHECKSUM: crc_text(crc)}
        answer = await self.offering(operation, call, md5=md5, checksum=checksum, condition=condition)
        # Some stores take the header and do nothing with it.
        self._checks_crc |= answer.get(CHECKSUM) == crc_text(crc)
        return Sent(answer.get("ETag", ""), len(data), crc)

    async def offering(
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

    async def call(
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
                    raise UploadSpoiled from None
                raise

        return await self._request("write", key, attempt, **how)


def crc_text(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(CRC.size, "big")).decode()


def _md5(data: memoryview) -> str:
    md5 = HASHES["md5"]()
    md5.update(data)
    return base64.b64encode(md5.digest()).decode()


def _may_be_about_a_header(error: ModelstageError) -> bool:
    return (
        error.reason is Reason.STORE_REFUSED
        and error.facts.get("http_status") in (400, 501)
        and not _NO_MATTER_OF_HEADERS.search(error.facts.get("store_code", ""))
    )
