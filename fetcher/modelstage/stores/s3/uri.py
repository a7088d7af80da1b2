"""Source URIs, as people paste and type them."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote, unquote_plus

from modelstage.errors import ModelstageError, Reason
from modelstage.system.environment import clean

_S3 = re.compile(r"(s3[an]?:/+|arn:aws[a-z-]*:s3:::)(?P<bucket>[^/]*)(?P<path>.*)", re.IGNORECASE | re.DOTALL)
_VIRTUAL_URL = re.compile(r"https://(?P<bucket>[^/]+)\.s3[.a-z0-9-]*\.amazonaws\.com(?P<path>/[^?]*)?")
_PATH_URL = re.compile(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com/(?P<bucket>[^/?]+)(?P<path>/[^?]*)?")
_CONSOLE_URL = re.compile(r"https://[a-z0-9.-]*console\.aws\.amazon\.com/s3/buckets/([^/?]+)\??([^#]*).*")
# An argument that is not UTF-8 arrives as surrogates. A presigned URL's query is a secret, not a folder.
_NO_KEY = re.compile("[\\ud800-\\udfff]|[?&](X-Amz-[A-Za-z-]+|Signature)=")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")


@dataclass(frozen=True)
class Location:
    bucket: str
    prefix: str
    """Empty, or ending in a slash, so that `model` never matches `model-v2`."""

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".removesuffix("/")

    @property
    def name(self) -> str:
        """What to call the model: its folder's name, or the repository's for a Hub cache."""
        folders = self.prefix.split("/")[:-1]
        for folder in folders:
            if folder.startswith("models--"):
                return folder.removeprefix("models--").replace("--", "/")
        return next(filter(None, reversed(folders)), self.bucket)

    def spellings(self) -> list["Location"]:
        """What the user may have meant, likeliest first. Keys can hold `//` and `%20`, but seldom do."""
        single = "".join(f"{part}/" for part in self.prefix.split("/") if part not in ("", "."))
        prefixes = dict.fromkeys([single, self.prefix, unquote(single), unquote_plus(single)])
        return [Location(self.bucket, prefix) for prefix in prefixes]


def is_uri(text: str) -> bool:
    """Whether this is meant as a URI rather than a directory."""
    return "://" in text or bool(_S3.fullmatch(clean(text) or ""))


def parse_source(text: str) -> Location:
    text = clean(text) or ""
    if console := _CONSOLE_URL.fullmatch(text):
        text = f"s3://{console[1]}/{parse_qs(console[2]).get('prefix', [''])[0]}"
    match = _S3.fullmatch(text) or _VIRTUAL_URL.fullmatch(text) or _PATH_URL.fullmatch(text)
    if not match or not _BUCKET.fullmatch(match["bucket"]) or _NO_KEY.search(match["path"] or ""):
        # A pasted URL may carry a password or a signature.
        shown = re.sub(r"(?<=/)[^/].*@", "***@", text.partition("?")[0])
        raise ModelstageError(
            Reason.BAD_SOURCE,
            f"{shown!r} is not an S3 location.",
            "Write s3://BUCKET/FOLDER. The store's address belongs in --endpoint-url or AWS_ENDPOINT_URL.",
        )
    path = (match["path"] or "").removeprefix("/").removesuffix("*").rstrip("/")
    return Location(match["bucket"], f"{path}/" if path else "")
