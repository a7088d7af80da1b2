"""Keys and certificates in PEM files, as people save them. No message shows what a file holds."""

import base64
import codecs
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from modelstage.system.sizes import KIB

MAX_PEM_BYTES = 256 * KIB
CURVE_HASHES: dict[str, hashes.HashAlgorithm] = {
    "secp256r1": hashes.SHA256(),
    "secp384r1": hashes.SHA384(),
    "secp521r1": hashes.SHA512(),
}
_BEGIN = re.compile("-----BEGIN ([A-Z0-9 ]{1,40})-----")


class Block(NamedTuple):
    """What lies between one BEGIN line and its END line."""

    label: str
    body: str

    def der(self) -> bytes:
        return base64.b64decode("".join(self.body.split()), validate=True)


def shown(path: Path) -> str:
    """The path, unless a key's text was given in place of one."""
    return "the value given" if "-----" in str(path) else str(path)


def read_text(path: Path) -> str:
    """Raises ValueError with the cause."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PEM_BYTES + 1)
    except OSError as error:
        if "-----" in str(path):
            raise ValueError("it is PEM text, where the name of a file is expected") from None
        raise ValueError(f"it cannot be read ({error.strerror})") from error
    if len(data) > MAX_PEM_BYTES:
        raise ValueError(f"it is larger than {MAX_PEM_BYTES // KIB} KiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>` writes this.
    return data.decode("utf-16" if wide else "utf-8-sig", "replace")


def blocks(text: str) -> Iterator[Block]:
    """Text around the blocks is ignored. Raises ValueError if there is none, or one is cut short."""
    _, *pieces = _BEGIN.split(text)
    if not pieces:
        raise ValueError("it is not PEM: it has no BEGIN line" if text.strip() else "it is empty")
    for label, rest in zip(pieces[::2], pieces[1::2], strict=True):
        body, end, _ = rest.partition(f"-----END {label}-----")
        if not end:
            raise ValueError(f"its {label} has no END line")
        if label != "EC PARAMETERS":  # `openssl ecparam -genkey` writes these before the key.
            yield Block(label, body)


def supported(key: object) -> ec.EllipticCurvePublicKey:
    """The public key, if a model signature can be made with its kind. Else raises ValueError."""
    if not isinstance(key, ec.EllipticCurvePublicKey):
        kind = type(key).__name__.removesuffix("PublicKey")
    elif key.curve.name not in CURVE_HASHES:
        kind = f"on the curve {key.curve.name}"
    else:
        return key
    raise ValueError(f"its key is {kind}, and model signatures use ECDSA with P-256, P-384 or P-521")


def key_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def key_hint(key: ec.EllipticCurvePublicKey) -> str:
    """How a bundle names its key. The reference tool hashes the PEM text, not the DER."""
    return hashlib.sha256(key_text(key).encode()).hexdigest()
