"""From what a user gives as SRC or MODEL to a location, or to advice on what to give instead."""

import os
import re
from urllib.parse import parse_qs, unquote

from modelstage.errors import ModelstageError, Reason
from modelstage.options import StrPath
from modelstage.stores.location import FILE, HUB, Location
from modelstage.system.environment import clean

_S3 = re.compile(r"(s3[an]?:/+|arn:aws[a-z-]*:s3:::)(?P<bucket>[^/]*)(?P<path>.*)", re.IGNORECASE | re.DOTALL)
# The hosts of buckets. An access point's looks alike, but what stands before it is no bucket's name.
_HOST = r"s3(?!-(accesspoint|global|object-lambda|outposts))[.a-z0-9-]*\.amazonaws\.com"
_VIRTUAL_URL = re.compile(rf"https://(?P<bucket>[^/]+)\.{_HOST}(?P<path>/[^?]*)?")
_PATH_URL = re.compile(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com/(?P<bucket>[^/?]+)(?P<path>/[^?]*)?")
_CONSOLE_URL = re.compile(r"https://[a-z0-9.-]*console\.aws\.amazon\.com/s3/buckets/([^/?]+)\??([^#]*).*")
# An argument that is not UTF-8 arrives as surrogates. A presigned URL's query is a secret, not a folder.
_NO_KEY = re.compile("[\\ud800-\\udfff]|[?&](X-Amz-[A-Za-z-]+|Signature)=")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")
_URI = re.compile(r".*://|(s3[an]?|file):/|arn:aws", re.IGNORECASE | re.DOTALL)
_FILE_URI = re.compile(r"file:(?://(?:localhost)?|(?!//))(/.*)", re.IGNORECASE | re.DOTALL)
_NO_PATH = re.compile("[\\0\\ud800-\\udfff]")  # An argument that is not UTF-8 arrives as surrogates.
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.@:-]*")
_HUB_URI = re.compile(r"(?i:hf)://(\w[\w.-]*(?:/\w[\w.-]*)?(?:@[^\s@?#\ud800-\udfff]+?)?)/*", re.ASCII)
_FROM_THE_HUB = (
    "To copy a model from the Hugging Face Hub, run `modelstage push hf://ORG/NAME s3://BUCKET/FOLDER`. "
    "Or run `hf download ORG/NAME --local-dir DIR`, and name DIR."
)
_ADVICE = {
    r"hf://.*|https?://(huggingface|hf)\.co/.*": _FROM_THE_HUB,
    r"gs://.*": "Mount the bucket and name the folder, or use its S3 API: s3://BUCKET/FOLDER, with HMAC keys "
    "and --endpoint-url https://storage.googleapis.com.",
    r"(s3[an]?:/+)?arn:aws.*:accesspoint[/:].*|https://[^/]*(accesspoint|s3-object-lambda|s3-outposts).*": (
        "The streamer cannot address an access point in this form. Write s3://ALIAS/FOLDER with the alias "
        "of an access point in one region, or name the bucket itself."
    ),
    r"(pvc|oci)://.*": "Mount it as a volume, and name the folder.",
    r"file:.*": "Write file:///FULL/PATH, with three slashes.",
    r"\w[\w.-]*(/[\w.@:-]+)?": f"{_FROM_THE_HUB} For a bucket, write s3://BUCKET/FOLDER.",
    r".*": "Write s3://BUCKET/FOLDER or the path of a folder. "
    "The store's address belongs in --endpoint-url or AWS_ENDPOINT_URL.",
}


def _parse_s3_uri(text: str) -> Location | None:
    if console := _CONSOLE_URL.fullmatch(text):
        text = f"s3://{console[1]}/{parse_qs(console[2]).get('prefix', [''])[0]}"
    match = _S3.fullmatch(text) or _VIRTUAL_URL.fullmatch(text) or _PATH_URL.fullmatch(text)
    if not match or not _BUCKET.fullmatch(match["bucket"]) or _NO_KEY.search(match["path"] or ""):
        return None
    path = (match["path"] or "").removeprefix("/").removesuffix("*").rstrip("/")
    return Location("s3", match["bucket"], f"{path}/" if path else "")


def is_uri(given: StrPath) -> bool:
    """Whether this is meant as a URI rather than a path."""
    return bool(_URI.match(_text(given)))


def parse_location(given: StrPath) -> Location:
    """A URI, or any path. The folder need not exist."""
    text = _text(given)
    uri = _FILE_URI.fullmatch(text)
    path = unquote(uri[1], errors="surrogateescape") if uri else "" if is_uri(text) else text
    if path and not _NO_PATH.search(path):
        # After a symbolic link, only the file system knows where `..` leads.
        path = (os.path.realpath if ".." in path.split("/") else os.path.abspath)(os.path.expanduser(path))
        return Location(FILE, "", f"{path}/".lstrip("/"))
    if location := _parse_s3_uri(text):
        return location
    raise _not_a_source(text)


def parse_source(given: StrPath) -> Location:
    """The same, but a relative path must exist or begin with a dot. Otherwise it is likelier a name."""
    text = _text(given)
    if not (is_uri(text) or text.startswith(("/", ".", "~")) or os.path.lexists(text)):
        raise _not_a_source(text)
    return parse_location(text)


def parse_push_source(given: StrPath) -> Location:
    """The same, or hf://ORG/NAME[@REVISION]. No other command reads from the Hub."""
    if uri := _HUB_URI.fullmatch(_text(given)):
        return Location(HUB, uri[1], "")
    return parse_source(given)


def parse_bucket_folder(given: StrPath) -> Location | None:
    """A folder to write to, spelled as a reader will first look for it."""
    location = _parse_s3_uri(_text(given))
    return location.spellings()[0] if location else None


def is_hub_name(given: StrPath) -> bool:
    """ORG/NAME, where there is no folder ORG in which NAME could yet appear."""
    return bool(_HUB_NAME.fullmatch(text := _text(given))) and not os.path.lexists(text.partition("/")[0])


def _text(given: StrPath) -> str:
    return clean(os.fspath(given)) or ""


def _not_a_source(text: str) -> ModelstageError:
    shown = re.sub(r"(?<=/)[^/].*@", "***@", text.partition("?")[0])  # Without a password or a signature.
    remedy = next(advice for form, advice in _ADVICE.items() if re.fullmatch(form, text, re.I | re.DOTALL))
    return ModelstageError(
        Reason.BAD_SOURCE, f"{shown!r} is neither an S3 location nor a folder here.", remedy
    )
