"""A repository on the Hugging Face Hub, as a store that `push` reads from. Nothing touches the disk."""

import asyncio
import contextlib
import json
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from modelstage.errors import ModelstageError, Reason, as_failure, file_limit_failure
from modelstage.integrity.checks import Check
from modelstage.model import limits
from modelstage.model.listing import Page, StoredObject
from modelstage.model.paths import folders_of
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.interface import GIT_BLOB, Probe, Store
from modelstage.stores.location import Connection, Location
from modelstage.stores.retry import RetryBudget, explain_status, stall_window, stated_wait
from modelstage.system.redaction import remember_secrets
from modelstage.system.sizes import MIB
from modelstage.system.tasks import in_stoppable_thread

try:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
except ImportError as error:
    problem = f"Reading from the Hub needs huggingface_hub: {error}."
    raise ModelstageError(Reason.BAD_SETTING, problem, "Install it: pip install 'modelstage[hub]'.") from None

_COMMIT = re.compile("[0-9a-f]{40,64}")
_MAX_PAGES = limits.MAX_KEYS // 500  # The Hub puts 1000 entries on each.
_RESOLVED_ONCE = 8 * MIB  # A larger file takes several requests.
_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_CHECK_ENDPOINT = "Check HF_ENDPOINT, and any proxy."
T = TypeVar("T")
_THREADS = 16
_DIGEST = re.compile("[0-9a-f]{40}|(?P<sha256>[0-9a-f]{64})")


class Repository:
    """One commit, through huggingface_hub. These calls block, and raise what it raises.

    A file's ETag is the Hub's digest: SHA-256 for a large file, and Git's SHA-1 for another.
    """

    def __init__(self, name_and_revision: str, timeout: float) -> None:
        self.name, _, revision = name_and_revision.partition("@")
        self.commit = ""
        self._revision = unquote(revision) or None
        self._timeout = timeout
        self._api = huggingface_hub.HfApi(library_name="modelstage")
        self.endpoint: str = self._api.endpoint
        self._headers = build_hf_headers(library_name="modelstage")
        self.has_token = "authorization" in self._headers
        self._addresses: dict[str, str] = {}
        remember_secrets(self._headers.get("authorization", "").removeprefix("Bearer "))

    def list_files(self) -> list[StoredObject]:
        """The first call pins the commit."""
        try:
            return self._list_files()
        except (KeyError, TypeError, AttributeError):  # The library takes any JSON on trust.
            raise self._not_the_hub("does not answer as the Hub does") from None

    def _list_files(self) -> list[StoredObject]:
        if not self.commit:
            info = self._api.model_info(self.name, revision=self._revision, timeout=self._timeout)
            if not _COMMIT.fullmatch(info.sha or ""):
                raise self._not_the_hub(f"names no commit of {self.name}")
            self.commit, self.name = str(info.sha), info.id or self.name  # It may have been renamed.
        files: list[dict[str, Any]] = []
        url = f"{self.endpoint}/api/models/{self.name}/tree/{self.commit}?recursive=true"
        # The library's own listing has no timeout, and sleeps through a rate limit by itself.
        for _ in range(_MAX_PAGES):
            with self._stream(url, {}) as answer:
                huggingface_hub.hf_raise_for_status(answer)
                files += [item for item in json.loads(answer.read()) if item["type"] == "file"]
                url = answer.links.get("next", {}).get("url")
            limits.check(len(files), limits.MAX_KEYS, f"files in {self.name}")
            if not url:
                return [StoredObject(f["path"], f["size"], (f.get("lfs") or f)["oid"]) for f in files]
        raise self._not_the_hub("gives a listing without end")

    def chunks(self, stored: StoredObject, start: int, end: int) -> Iterator[bytes]:
        """Bytes from `start` on, never past `end`. They stop short if the answer does."""
        with self._get(stored, start, end) as answer:
            sent = answer.headers.get("Content-Range", f"bytes 0-{stored.size - 1}/{stored.size}")
            if sent != f"bytes {start}-{end - 1}/{stored.size}":
                raise ModelstageError(
                    Reason.RANGE_IGNORED,
                    f"Asked for bytes {start}-{end - 1} of {stored.key}, {self.endpoint} sent {sent}.",
                    "Bypass the mirror or proxy that drops Range.",
                )
            for chunk in answer.iter_bytes():
                if (start := start + len(chunk)) > end:
                    raise self._not_the_hub(f"sent more than was asked for of {stored.key}")
                yield chunk

    @contextlib.contextmanager
    def _get(self, stored: StoredObject, start: int, end: int) -> Iterator[Any]:
        """The Hub limits the rate of redirects to its CDN, so an address is kept until the CDN refuses it."""
        url = huggingface_hub.hf_hub_url(self.name, stored.key, revision=self.commit)
        ranged = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        if kept := self._addresses.get(stored.key):
            with self._stream(kept, ranged) as answer:
                if answer.is_success:
                    yield answer
                    return
            self._addresses.pop(stored.key, None)
        if stored.size > _RESOLVED_ONCE:
            # With the library's own Accept, a file in Xet storage is described, and not redirected.
            plain = {"Accept": "*/*"}
            url = huggingface_hub.get_hf_file_metadata(url, timeout=self._timeout, headers=plain).location
            self._addresses[stored.key] = url
        with self._stream(url, ranged) as answer:
            huggingface_hub.hf_raise_for_status(answer)
            yield answer

    def _stream(self, url: str, more: dict[str, str]) -> contextlib.AbstractContextManager[Any]:
        headers = self._headers | more
        # The client does the same when it follows a redirect.
        if urlsplit(url)[:2] != urlsplit(self.endpoint)[:2]:
            headers.pop("authorization", None)
        return huggingface_hub.get_session().stream(
            "GET", url, headers=headers, timeout=self._timeout, follow_redirects=True
        )

    def _not_the_hub(self, fault: str) -> ModelstageError:
        return ModelstageError(Reason.STORE_REFUSED, f"{self.endpoint} {fault}.", _CHECK_ENDPOINT)


def _explain(error: Exception, repository: Repository, uri: str) -> ModelstageError:
    """It never quotes the library, whose messages hold signed addresses."""
    if isinstance(error, ModelstageError):
        return error
    failed = f"Could not read {uri} at {repository.endpoint}"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        reason, fault, remedy = _classify_answer(error, status, repository)
        code = error.response.headers.get("X-Error-Code", "")
        failure = ModelstageError(reason, f"{failed}: {fault}.", remedy, uri=uri, store_code=code)
        return failure.replace(http_status=status, retry_after=stated_wait(error.response.headers))
    if found := not file_limit_failure(error) and _classify_failure(error):
        reason, fault, remedy = found
        return ModelstageError(reason, f"{failed}: {fault}.", remedy, uri=uri)
    return as_failure(error)


def _classify_answer(
    error: errors.HfHubHTTPError, status: int, repository: Repository
) -> tuple[Reason, str, str]:
    token = "check that the token may read it" if repository.has_token else _LOG_IN
    if isinstance(error, errors.GatedRepoError):
        remedy = f"Ask for access at {repository.endpoint}/{repository.name}, and {token}."
        return Reason.REPOSITORY_GATED, "the repository is gated", remedy
    if isinstance(error, errors.RevisionNotFoundError):
        remedy = "Name a branch, tag or commit after the @."
        return Reason.MODEL_NOT_FOUND, "there is no such revision", remedy
    if isinstance(error, errors.RepositoryNotFoundError) or (status == 404 and not repository.commit):
        remedy = f"Check the name. If it is private, {token}."
        return Reason.MODEL_NOT_FOUND, "there is no such repository, or it is private", remedy
    text = error.response.headers.get("X-Error-Message", "")[:300]
    answered = f"it answered {status}" + (f" ({text})" if text else "")
    if status == 401:
        return Reason.CREDENTIALS_REJECTED, answered, f"Make a new token, and {_LOG_IN}."
    if status == 403:
        return Reason.ACCESS_DENIED, answered, f"Check that no proxy blocks it, and {token}."
    reason, remedy = explain_status(status) or (Reason.STORE_REFUSED, _CHECK_ENDPOINT)
    more = f" For higher limits, {_LOG_IN}." if status == 429 and not repository.has_token else ""
    return reason, answered, remedy + more


def _classify_failure(error: BaseException | None) -> tuple[Reason, str, str] | None:
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    # By name, because the library's major versions use different HTTP packages.
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}

    def has(*wanted: type[BaseException]) -> bool:
        return any(isinstance(cause, wanted) for cause in causes)

    if has(errors.OfflineModeIsEnabled):
        return Reason.BAD_SETTING, "HF_HUB_OFFLINE is set", "Unset it, or push a folder."
    if has(errors.HFValidationError):
        return Reason.BAD_SOURCE, "that is no repository's name", "Write hf://ORG/NAME[@REVISION]."
    if has(ssl.SSLCertVerificationError):
        remedy = "Name a bundle with its issuer's CA in SSL_CERT_FILE. --ca-bundle is for the bucket alone."
        return Reason.TLS_UNTRUSTED, "its certificate failed verification", remedy
    if has(socket.gaierror):
        return Reason.DNS_FAILED, "the host name does not resolve", "Check DNS, HF_ENDPOINT and HTTPS_PROXY."
    if has(TimeoutError) or "TimeoutException" in kinds:
        return Reason.STORE_STALLED, "no answer came, or it stopped", "Check the network, or raise --timeout."
    if kinds & {"UnsupportedProtocol", "InvalidURL"}:
        return Reason.BAD_SETTING, "that is no HTTP address", _CHECK_ENDPOINT
    if has(ConnectionError) or "TransportError" in kinds:
        remedy = "Check the network, HF_ENDPOINT and HTTPS_PROXY."
        return Reason.STORE_UNREACHABLE, "the connection was refused or broke", remedy
    if has(json.JSONDecodeError) or kinds & {"TooManyRedirects", "DecodingError"}:
        return Reason.STORE_REFUSED, "the answer is not the Hub's", _CHECK_ENDPOINT
    return None


class HubStore(Store):
    """It is only read, and only by `push`. A commit never changes, so every read is of the listed version."""

    def __init__(self, location: Location, connection: Connection | None, timeout: float, progress: Progress):
        super().__init__(location, connection, timeout, progress)
        self._repository = Repository(location.bucket, stall_window(timeout))
        self._pages: dict[str, Page] = {}
        self._threads = asyncio.Semaphore(_THREADS)

    async def list_page(self, prefix: str, token: str | None = None) -> Page:
        if not self._pages:
            self._pages = _by_folder(await self._call("", lambda *_: self._repository.list_files()))
            log.info("pinned", source=f"hf://{self._repository.name}@{self._repository.commit}")
        return self._pages.get(prefix) or Page([], [])

    async def peek(self, prefix: str) -> list[str]:
        page = await self.list_page(prefix)
        return [item.key for item in page.objects] + page.folders

    async def copy(
        self, stored: StoredObject, sink: Callable[[bytes], object], start: int = 0, end: int | None = None
    ) -> None:
        """The sink is called in another thread. A broken body is resumed where it broke."""
        at, stop = start, stored.size if end is None else end

        def attempt(cancelled: threading.Event, budget: RetryBudget) -> None:
            nonlocal at
            if at < stop:
                for chunk in self._repository.chunks(stored, at, stop):
                    if cancelled.is_set():
                        return
                    sink(chunk)
                    at += len(chunk)
                    self.progress.fetched(len(chunk))
                    budget.renew()
            if at < stop:
                raise ConnectionError

        await self._call(stored.key, attempt)

    async def probe(self, stored: StoredObject, *, once: bool = False) -> Probe:
        began = time.monotonic()
        await self.read(stored, 0, min(1, stored.size))
        return Probe(self._repository.commit, time.monotonic() - began)

    def published_digest(self, stored: StoredObject) -> Check:
        if not (digest := _DIGEST.fullmatch(stored.etag or "")):
            raise ModelstageError(
                Reason.STORE_REFUSED,
                f"{self._repository.endpoint} gives no digest for {self.uri(stored.key)}.",
                "Check HF_ENDPOINT, and that the token may read the repository.",
                uri=self.uri(stored.key),
            )
        return Check(0, stored.size, digest.lastgroup or GIT_BLOB, bytes.fromhex(stored.etag))

    async def _call(self, key: str, attempt: Callable[[threading.Event, RetryBudget], T]) -> T:
        async with self._threads:
            budget = RetryBudget(self._timeout, self.progress)
            while True:
                try:
                    return await in_stoppable_thread(lambda cancelled: attempt(cancelled, budget))
                except Exception as error:
                    failure = _explain(error, self._repository, self.uri(key).removesuffix("/"))
                await asyncio.sleep(budget.pause_after(failure))


def _by_folder(files: list[StoredObject]) -> dict[str, Page]:
    pages = {"": Page([], [])}
    for stored in files:
        parent = ""
        for folder in folders_of(stored.key):
            if folder not in pages:
                pages[folder] = Page([], [])
                pages[parent].folders.append(folder)
            parent = folder
        pages[parent].objects.append(stored)
    return pages
