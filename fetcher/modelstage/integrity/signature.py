"""Verifies model.sig, offline: a Sigstore bundle around a DSSE envelope around a statement (OMS 1.0)."""

import base64
import codecs
import contextlib
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, utils

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity import trust
from modelstage.integrity.checks import Check
from modelstage.integrity.statement import WHOLE, decode, invalid, parse_statement
from modelstage.model import limits
from modelstage.model.paths import SIGNATURE
from modelstage.system.sizes import KIB

__all__ = ["MEDIA_TYPE", "PAYLOAD_TYPE", "WHOLE", "Signed", "signed_bytes", "verify_signature"]

MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_SIGNATURES = 8
MAX_CERTIFICATES = 8
MAX_CERTIFICATE_BYTES = 64 * KIB
MAX_OBJECTS = 1000  # The files are listed in the payload, which is one string.
_PREDICATE_BEFORE_OMS = b'"https://model_signing/Digests/v0.1"'
_MEDIA_TYPES = (MEDIA_TYPE, *(f"application/vnd.dev.sigstore.bundle+json;version=0.{n}" for n in (1, 2, 3)))


@dataclass(frozen=True)
class Signed:
    """What a trusted signer vouches for. Each file's checks begin at its first byte and follow each other."""

    signer: str
    files: dict[str, list[Check]]


class _Key(msgspec.Struct, rename="camel"):
    """Names the key. Before version 1.1, the reference tool wrote the key's PEM text instead of a hint."""

    hint: str | None = None
    raw_bytes: str | None = None


class _Certificate(msgspec.Struct, rename="camel"):
    """DER, in base64."""

    raw_bytes: str


class _Chain(msgspec.Struct):
    """The signer's certificate comes first."""

    certificates: list[_Certificate]


class _Material(msgspec.Struct, rename="camel"):
    """One member for each way to sign. `certificate` is that of keyless signing."""

    public_key: _Key | None = None
    x509_certificate_chain: _Chain | None = None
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


def signed_bytes(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def verify_signature(data: bytes, trusted: str, signers: Sequence[str]) -> Signed:
    """`trusted` comes from `read_trusted`. The statement is parsed only once its signer is trusted."""
    try:
        claim, payload = _open_bundle(data)
        signer = trust.identify(claim, trusted, signers)
        return Signed(signer, parse_statement(payload))
    except ModelstageError as error:
        raise error.replace(path=SIGNATURE) from None


def _open_bundle(data: bytes) -> tuple[trust.Claim, bytes]:
    limits.check(len(data), limits.MAX_SIGNATURE_BYTES, f"bytes in {SIGNATURE}")
    limits.check(data.count(b"{"), MAX_OBJECTS, f"JSON objects in {SIGNATURE}")
    bundle = decode(data.removeprefix(codecs.BOM_UTF8), _Bundle, "its Sigstore bundle")
    if bundle.media_type not in _MEDIA_TYPES:
        raise invalid(f"it has the unknown media type {bundle.media_type[:100]!r}")
    material, envelope = bundle.verification_material, bundle.dsse_envelope
    chain = _load_chain(material.x509_certificate_chain)
    # Bundles before version 0.3 hold a keyless certificate as a chain.
    if material.certificate or (chain and trust.is_keyless(chain[0])):
        raise ModelstageError(
            Reason.SIGNATURE_KEYLESS,
            f"{SIGNATURE} is a keyless Sigstore signature, which modelstage does not verify.",
            "Verify it with `model_signing verify sigstore`. "
            "Then sign the model with a key of your own: `modelstage push --sign-key`.",
        )
    if (material.public_key is None) == (not chain):
        raise invalid("it must name either a public key or a certificate chain")
    if envelope is None or not envelope.signatures:
        raise invalid("it has no DSSE envelope with a signature")
    if envelope.payload_type != PAYLOAD_TYPE:
        raise invalid(f"it has the unknown payload type {envelope.payload_type[:100]!r}")
    limits.check(len(envelope.signatures), MAX_SIGNATURES, f"signatures in {SIGNATURE}")
    signatures = [_from_base64(each.sig, "signature") for each in envelope.signatures]
    payload = _from_base64(envelope.payload, "payload")
    # That version signed other bytes than DSSE's, so it would be reported as altered.
    if _PREDICATE_BEFORE_OMS in payload:
        raise invalid("it has the format of model-signing 0.2, which came before OMS 1.0")

    @functools.cache  # So that a large payload is not hashed again for each trusted key.
    def digest(algorithm: str) -> bytes:
        return hashlib.new(algorithm, signed_bytes(payload)).digest()

    def is_signed_with(key: ec.EllipticCurvePublicKey) -> bool:
        algorithm = trust.CURVE_HASHES[key.curve.name]
        for signature in signatures:
            with contextlib.suppress(InvalidSignature):
                key.verify(signature, digest(algorithm.name), ec.ECDSA(utils.Prehashed(algorithm)))
                return True
        return False

    return trust.Claim(_hint(material.public_key or _Key()), chain, is_signed_with), payload


def _hint(key: _Key) -> str:
    if key.hint or not key.raw_bytes:
        return key.hint or ""
    return hashlib.sha256(_from_base64(key.raw_bytes, "public key")).hexdigest()


def _load_chain(chain: _Chain | None) -> list[x509.Certificate]:
    sent = chain.certificates if chain else []
    limits.check(len(sent), MAX_CERTIFICATES, f"certificates in {SIGNATURE}")
    loaded = []
    for each in sent:
        der = _from_base64(each.raw_bytes, "certificate")
        limits.check(len(der), MAX_CERTIFICATE_BYTES, f"bytes in a certificate in {SIGNATURE}")
        try:
            loaded.append(trust.load_certificate(der, x509.load_der_x509_certificate))
        except ValueError as error:
            raise invalid(str(error)) from None
    return loaded


def _from_base64(text: str, what: str) -> bytes:
    """DSSE allows both alphabets, and Protobuf's JSON allows the padding to be left out."""
    try:
        standard = text.replace("-", "+").replace("_", "/")
        return base64.b64decode(standard + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise invalid(f"its {what} is not base64") from None
