"""Writes model.sig, in the form that the reference tool can verify: whole files, SHA-256 and a bare key."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from modelstage.errors import ModelstageError, Reason, file_limit_failure
from modelstage.integrity import pem
from modelstage.integrity.signature import MEDIA_TYPE, PAYLOAD_TYPE, signed_bytes
from modelstage.integrity.statement import encode_statement
from modelstage.integrity.trust import CURVE_HASHES, key_hint, key_text, supported
from modelstage.model import limits
from modelstage.model.paths import SIGNATURE, folders_of

# The specification excludes these, and the reference tool calls them missing if they are signed.
NEVER_SIGNED = (".git", ".gitattributes", ".github", ".gitignore", SIGNATURE)


def read_signing_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        return _parse_key(pem.read_blocks(path))
    except ValueError as error:
        raise file_limit_failure(error) or ModelstageError(
            Reason.SIGNING_KEY_INVALID,
            f"Cannot use {pem.shown(path)} as --sign-key: {error}.",
            "Give an ECDSA private key in PEM, without a passphrase. "
            "`openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out key.pem` makes one.",
        ) from None


def _parse_key(blocks: Sequence[tuple[str, str]]) -> ec.EllipticCurvePrivateKey:
    private = [text for label, text in blocks if "PRIVATE KEY" in label]
    if not private:
        raise ValueError(f"it holds a {blocks[0][0].lower() if blocks else 'curve'}, and no private key")
    if len(private) > 1:
        raise ValueError(f"it holds {len(private)} private keys")
    try:
        key = serialization.load_pem_private_key(private[0].encode(), None)
    except TypeError:
        raise ValueError("it is encrypted (`openssl pkey -in FILE` decrypts it)") from None
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError("its private key is damaged, or in another format, such as OpenSSH's") from None
    supported(key.public_key())
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def public_pem(key: ec.EllipticCurvePrivateKey) -> str:
    return key_text(key.public_key())


def sign(
    name: str, files: Mapping[str, str], key: ec.EllipticCurvePrivateKey, ignore_paths: Sequence[str] = ()
) -> bytes:
    """`files` has each path's SHA-256 in hex, and `ignore_paths` what else lies in the folder.

    Files in NEVER_SIGNED are left out. A signed digest list still covers them.
    """
    signed = {path: digest for path, digest in files.items() if path.split("/")[0] not in NEVER_SIGNED}
    # A verifier that is told to ignore a signed file, or its folder, calls it missing.
    needed = {*signed, *(folder.rstrip("/") for path in signed for folder in folders_of(path))}
    ignored = {path.rstrip("/") for path in (*NEVER_SIGNED, *ignore_paths)} - needed
    payload = encode_statement(name or "model", signed, sorted(ignored))
    signature = key.sign(signed_bytes(payload), ec.ECDSA(CURVE_HASHES[key.curve.name]))
    data = msgspec.json.encode(  # It writes bytes as base64.
        {
            "mediaType": MEDIA_TYPE,
            "verificationMaterial": {
                "publicKey": {"hint": key_hint(key.public_key())},
                "tlogEntries": [],
            },
            "dsseEnvelope": {
                "payload": payload,
                "payloadType": PAYLOAD_TYPE,
                "signatures": [{"sig": signature, "keyid": ""}],
            },
        }
    )
    limits.check(len(data), limits.MAX_SIGNATURE_BYTES, f"bytes in {SIGNATURE}")
    return data
