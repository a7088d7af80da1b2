"""S3 URIs, as people paste and type them."""

import re
from urllib.parse import parse_qs

from modelstage.stores.location import Location

_S3 = re.compile(r"(s3[an]?:/+|arn:aws[a-z-]*:s3:::)(?P<bucket>[^/]*)(?P<path>.*)", re.IGNORECASE | re.DOTALL)
# The hosts of buckets. An access point's looks alike, but what stands before it is no bucket's name.
_HOST = r"s3(?!-(accesspoint|global|object-lambda|outposts))[.a-z0-9-]*\.amazonaws\.com"
_VIRTUAL_URL = re.compile(rf"https://(?P<bucket>[^/]+)\.{_HOST}(?P<path>/[^?]*)?")
_PATH_URL = re.compile(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com/(?P<bucket>[^/?]+)(?P<path>/[^?]*)?")
_CONSOLE_URL = re.compile(r"https://[a-z0-9.-]*console\.aws\.amazon\.com/s3/buckets/([^/?]+)\??([^#]*).*")
# An argument that is not UTF-8 arrives as surrogates. A presigned URL's query is a secret, not a folder.
_NO_KEY = re.compile("[\\ud800-\\udfff]|[?&](X-Amz-[A-Za-z-]+|Signature)=")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")


def parse_s3_uri(text: str) -> Location | None:
    if console := _CONSOLE_URL.fullmatch(text):
        text = f"s3://{console[1]}/{parse_qs(console[2]).get('prefix', [''])[0]}"
    match = _S3.fullmatch(text) or _VIRTUAL_URL.fullmatch(text) or _PATH_URL.fullmatch(text)
    if not match or not _BUCKET.fullmatch(match["bucket"]) or _NO_KEY.search(match["path"] or ""):
        return None
    path = (match["path"] or "").removeprefix("/").removesuffix("*").rstrip("/")
    return Location("s3", match["bucket"], f"{path}/" if path else "")
