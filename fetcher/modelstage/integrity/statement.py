"""The format of model.sig (OMS 1.0), which can be read without cryptography.

It is a Sigstore bundle around a DSSE envelope around an in-toto statement. That has a digest for each file,
or for each range.
"""

import base64
import codecs
import hashlib
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import HASHES, Check
from modelstage.model import limits
from modelstage.model.paths import SIGNATURE, is_safe

WHOLE = sys.maxsize
"""The end of a check that covers a whole file. A statement gives no sizes."""
_MAX_OBJECTS = 1000  # The files are listed in the payload, which is one string.
_STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
_PREDICATE_TYPE = "https://model_signing/signature/v1.0"
_ALGORITHMS = ("sha256", "blake2b", "blake3")
_RANGE = re.compile("(.*):([0-9]{1,18}):([0-9]{1,18})", re.DOTALL)  # A path may have colons too.
_HEX = re.compile("[0-9a-fA-F]*")

_T = TypeVar("_T")


class _Kind(msgspec.Struct, rename={"type": "_type", "predicate_type": "predicateType"}):
    """What every in-toto statement has."""

    type: str
    predicate_type: str


class _Resource(msgspec.Struct):
    """A file, or a range of one."""

    name: str
    algorithm: str
    digest: str


class _Serialization(msgspec.Struct):
    """How the files were cut and hashed. The paths that it ignores excuse no file here, so are not read."""

    method: str
    hash_type: str
    shard_size: int | float = 0  # The reference tool writes a float.


class _Predicate(msgspec.Struct):
    """The part of a statement that OpenSSF defines."""

    serialization: _Serialization
    resources: list[_Resource]


class _Statement(msgspec.Struct):
    """The subject is not read: its digest covers no names, and it is signed like the rest."""

    predicate: _Predicate


class Key(msgspec.Struct, rename="camel"):
    """Names the key. Before version 1.1, the reference tool wrote the key's PEM text instead of a hint."""

    hint: str | None = None
    raw_bytes: str | None = None


class _Certificate(msgspec.Struct, rename="camel"):
    """DER, in base64."""

    raw_bytes: str


class Chain(msgspec.Struct):
    """The signer's certificate comes first."""

    certificates: list[_Certificate]


class _Material(msgspec.Struct, rename="camel"):
    """One member for each way to sign. `certificate` is that of keyless signing."""

    public_key: Key | None = None
    x509_certificate_chain: Chain | None = None
    certificate: _Certificate | None = None


class _Signature(msgspec.Struct):
    """ECDSA, as DER in base64."""

    sig: str


class _Envelope(msgspec.Struct, rename="camel"):
    """The payload and its type are all that is signed."""

    payload: str
    payload_type: str
    signatures: list[_Signature]


class _Bundle(msgspec.Struct, rename="camel"):
    """The file."""

    media_type: str
    verification_material: _Material
    dsse_envelope: _Envelope | None = None


def parse_bundle(data: bytes) -> _Bundle:
    limits.check(len(data), limits.MAX_SIGNATURE_BYTES, f"bytes in {SIGNATURE}")
    limits.check(data.count(b"{"), _MAX_OBJECTS, f"JSON objects in {SIGNATURE}")
    return _decode(data.removeprefix(codecs.BOM_UTF8), _Bundle, "its Sigstore bundle")


def payload_of(signature: bytes) -> bytes:
    """The statement. This does not tell who made it."""
    envelope = parse_bundle(signature).dsse_envelope
    return from_base64(envelope.payload, "payload") if envelope else b""


def from_base64(text: str, what: str) -> bytes:
    """DSSE allows both alphabets, and Protobuf's JSON allows the padding to be left out."""
    try:
        standard = text.replace("-", "+").replace("_", "/")
        return base64.b64decode(standard + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise invalid(f"its {what} is not base64") from None


def invalid(fault: str) -> ModelstageError:
    return ModelstageError(
        Reason.SIGNATURE_INVALID,
        f"{SIGNATURE} cannot be used: {fault}.",
        "Restore it from the publisher's copy, or have the model signed again.",
        path=SIGNATURE,
    )


def _decode(data: bytes, kind: type[_T], what: str) -> _T:
    limits.check_json(data, SIGNATURE)
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise limits.too_deep(SIGNATURE) from None
    except ValueError as error:
        raise invalid(f"{what} is malformed ({error})") from None


def parse_statement(payload: bytes) -> dict[str, list[Check]]:
    """Each file's checks, which begin at its first byte and follow each other."""
    kind = _decode(payload, _Kind, "its statement")
    if kind.type != _STATEMENT_TYPE:
        raise invalid(f"its statement has the unknown type {kind.type[:100]!r}")
    if kind.predicate_type != _PREDICATE_TYPE:
        raise invalid(f"its predicate is {kind.predicate_type[:100]!r}, and not {_PREDICATE_TYPE}")
    predicate = _decode(payload, _Statement, "its statement").predicate
    how = predicate.serialization
    if how.method not in ("files", "shards"):
        raise invalid(f"it has the unknown method {how.method[:100]!r}")
    if how.hash_type not in _ALGORITHMS:
        raise invalid(f"it has the unknown algorithm {how.hash_type[:100]!r}")
    if how.method == "shards" and not (0 < how.shard_size < WHOLE and how.shard_size % 1 == 0):
        raise invalid("its shard_size is not a positive whole number")
    if not predicate.resources:
        raise invalid("it lists no file")

    digits = 2 * HASHES[how.hash_type]().digest_size
    files: dict[str, list[Check]] = {}
    for resource in predicate.resources:
        path, check = _parse_resource(resource, how, digits)
        files.setdefault(path, []).append(check)
    for path, checks in files.items():
        checks.sort(key=lambda check: check.start)
        reached = 0
        for check in checks:
            if check.start < reached:
                raise invalid(f"it has duplicate or overlapping entries for {path[:300]!r}")
            if check.start > reached:
                raise invalid(f"it leaves out bytes {reached}-{check.start - 1} of {path[:300]!r}")
            reached = check.end
    return files


def _parse_resource(resource: _Resource, how: _Serialization, digits: int) -> tuple[str, Check]:
    def fault(text: str) -> ModelstageError:
        return invalid(f"its entry {resource.name[:300]!r} {text}")

    path, start, end, algorithms = resource.name, 0, WHOLE, [how.hash_type]
    if how.method == "shards":
        if not (found := _RANGE.fullmatch(resource.name)):
            raise fault("is not PATH:START:END")
        path, start, end = found[1], int(found[2]), int(found[3])
        if not 0 < end - start <= how.shard_size:
            raise fault("is empty, or longer than shard_size")
        algorithms.append(f"{how.hash_type}-sharded-{int(how.shard_size)}")  # The reference tool's name.
    if len(path) > limits.MAX_SHARD_NAME or not is_safe(path):
        raise fault("names no file inside the model's folder")
    if resource.algorithm not in algorithms:
        raise fault(f"has the algorithm {resource.algorithm[:100]!r}, where {how.hash_type} is stated")
    if len(resource.digest) != digits or not _HEX.fullmatch(resource.digest):
        raise fault(f"has a digest that is not {digits} hex digits")
    return path, Check(start, end, how.hash_type, bytes.fromhex(resource.digest))


def encode_statement(name: str, files: Mapping[str, str], ignore_paths: Sequence[str]) -> bytes:
    """`files` has each path's SHA-256 in hex."""
    resources = [_Resource(path, "sha256", files[path]) for path in sorted(files)]
    root = hashlib.sha256(b"".join(bytes.fromhex(resource.digest) for resource in resources))
    how = {"method": "files", "hash_type": "sha256", "allow_symlinks": False, "ignore_paths": ignore_paths}
    return msgspec.json.encode(
        {
            "_type": _STATEMENT_TYPE,
            "subject": [{"name": name, "digest": {"sha256": root.hexdigest()}}],
            "predicateType": _PREDICATE_TYPE,
            "predicate": {"serialization": how, "resources": resources},
        }
    )
