"""Makes model.sig, and verifies it offline.

It is written in the form that the reference tool can verify: whole files, SHA-256 and a bare key.
"""

import contextlib
import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from modelstage.errors import ModelstageError, Reason, file_limit_failure
from modelstage.integrity import pem, statement, trust
from modelstage.integrity.checks import Check
from modelstage.integrity.statement import Chain, Key, from_base64, invalid
from modelstage.model import limits
from modelstage.model.paths import SIGNATURE, folders_of
from modelstage.system.sizes import KIB

# The specification excludes these, and the reference tool calls them missing if they are signed.
NEVER_SIGNED = (".git", ".gitattributes", ".github", ".gitignore", SIGNATURE)

MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_SIGNATURES = 8
MAX_CERTIFICATES = 8
MAX_CERTIFICATE_BYTES = 64 * KIB
_PREDICATE_BEFORE_OMS = b'"https://model_signing/Digests/v0.1"'
_MEDIA_TYPES = (MEDIA_TYPE, *(f"application/vnd.dev.sigstore.bundle+json;version=0.{n}" for n in (1, 2, 3)))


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
    trust.supported(key.public_key())
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def public_pem(key: ec.EllipticCurvePrivateKey) -> str:
    return trust.key_text(key.public_key())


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
    payload = statement.encode_statement(name or "model", signed, sorted(ignored))
    signature = key.sign(signed_bytes(payload), ec.ECDSA(trust.CURVE_HASHES[key.curve.name]))
    data = msgspec.json.encode(  # It writes bytes as base64.
        {
            "mediaType": MEDIA_TYPE,
            "verificationMaterial": {
                "publicKey": {"hint": trust.key_hint(key.public_key())},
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


@dataclass(frozen=True)
class Signed:
    """What a trusted signer vouches for. Each file's checks begin at its first byte and follow each other."""

    signer: str
    files: dict[str, list[Check]]


def signed_bytes(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def verify_signature(data: bytes, trusted: str, signers: Sequence[str]) -> Signed:
    """`trusted` comes from `read_trusted`. The statement is parsed only once its signer is trusted."""
    try:
        claim, payload = _open_bundle(data)
        signer = trust.identify(claim, trusted, signers)
        return Signed(signer, statement.parse_statement(payload))
    except ModelstageError as error:
        raise error.replace(path=SIGNATURE) from None


def _open_bundle(data: bytes) -> tuple[trust.ClaimedSigner, bytes]:
    bundle = statement.parse_bundle(data)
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
    signatures = [from_base64(each.sig, "signature") for each in envelope.signatures]
    payload = from_base64(envelope.payload, "payload")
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

    return trust.ClaimedSigner(_hint(material.public_key or Key()), chain, is_signed_with), payload


def _hint(key: Key) -> str:
    if key.hint or not key.raw_bytes:
        return key.hint or ""
    return hashlib.sha256(from_base64(key.raw_bytes, "public key")).hexdigest()


def _load_chain(chain: Chain | None) -> list[x509.Certificate]:
    sent = chain.certificates if chain else []
    limits.check(len(sent), MAX_CERTIFICATES, f"certificates in {SIGNATURE}")
    loaded = []
    for each in sent:
        der = from_base64(each.raw_bytes, "certificate")
        limits.check(len(der), MAX_CERTIFICATE_BYTES, f"bytes in a certificate in {SIGNATURE}")
        try:
            loaded.append(trust.load_certificate(der, x509.load_der_x509_certificate))
        except ValueError as error:
            raise invalid(str(error)) from None
    return loaded
