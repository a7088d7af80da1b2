"""One commit of a repository, through huggingface_hub. These calls block, and raise what it raises."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from modelstage.errors import ModelstageError, Reason
from modelstage.model import limits
from modelstage.model.listing import StoredObject
from modelstage.system.redaction import remember_secrets
from modelstage.system.sizes import MIB

_COMMIT = re.compile("[0-9a-f]{40,64}")
_MAX_PAGES = limits.MAX_KEYS // 500  # The Hub puts 1000 entries on each.
_RESOLVED_ONCE = 8 * MIB  # A larger file takes several requests.


class Repository:
    """A file's ETag is the Hub's digest: SHA-256 for a large file, and Git's SHA-1 for another."""

    def __init__(self, name_and_revision: str, timeout: float) -> None:
        self.name, _, revision = name_and_revision.partition("@")
        self.commit = ""
        self._revision = unquote(revision) or None
        self._timeout = timeout
        self._api = huggingface_hub.HfApi(library_name="modelstage")
        self.endpoint: str = self._api.endpoint
        self._headers = build_hf_headers(library_name="modelstage")
        self._addresses: dict[str, str] = {}
        remember_secrets(self._headers.get("authorization", "").removeprefix("Bearer "))

    @property
    def has_token(self) -> bool:
        return "authorization" in self._headers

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
        return ModelstageError(
            Reason.STORE_REFUSED, f"{self.endpoint} {fault}.", "Check HF_ENDPOINT, and any proxy."
        )
