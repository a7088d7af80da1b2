"""Whether a signer is trusted: the keys and certificates of --signed-by, and the names of --signer."""

import datetime
import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509 import verification
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from modelstage.errors import ModelstageError, Reason, abbreviate, file_limit_failure
from modelstage.integrity import pem
from modelstage.integrity.statement import invalid
from modelstage.system.redaction import safe_text

ANY_SIGNER = "*"
CURVE_HASHES = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}
_SIGNING_PURPOSES = {ExtendedKeyUsageOID.CODE_SIGNING, ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE}
_NAME_KINDS = (x509.DNSName, x509.RFC822Name, x509.UniformResourceIdentifier)
_FULCIO_OIDS = "1.3.6.1.4.1.57264.1."
_MAX_NAME = 200
_LIBRARY_NOISE = re.compile(
    r"validation failed: |candidates exhausted: |Python extension validator failed: ValueError: "
    r"|AlgorithmIdentifier \{.*? params: | \}| \(encountered.*"
)

_E = TypeVar("_E", bound=x509.ExtensionType)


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


def load_certificate(data: bytes, load: Callable[[bytes], x509.Certificate]) -> x509.Certificate:
    """Raises ValueError. The library parses fields when they are first read, so all are read here."""
    try:
        found = load(data)
        _ = found.extensions, found.subject.rfc4514_string(), found.issuer.rfc4514_string()
        _ = found.public_key(), found.not_valid_before_utc, found.not_valid_after_utc
    except Exception:  # Its errors share no base class.
        raise ValueError("a certificate in it is damaged, or of an unknown kind") from None
    return found


def _is_authority(certificate: x509.Certificate) -> bool:
    constraints = _extension(certificate, x509.BasicConstraints)
    return constraints is not None and constraints.ca


def is_keyless(certificate: x509.Certificate) -> bool:
    """Whether Sigstore's CA issued it."""
    return any(each.oid.dotted_string.startswith(_FULCIO_OIDS) for each in certificate.extensions)


def _describe(certificate: x509.Certificate) -> str:
    subject, issuer = (n.rfc4514_string()[:_MAX_NAME] for n in (certificate.subject, certificate.issuer))
    return f"the certificate '{subject}' (issued by '{issuer}')"


def _check_leaf(leaf: x509.Certificate) -> None:
    """It must be valid now: a signature has no trusted time, so an earlier one would be the signer's word."""
    if fault := _date_fault(leaf):
        raise _untrusted(leaf, f"which {fault}", "Have it signed with a valid certificate, or fix the clock.")
    usage = _extension(leaf, x509.KeyUsage)
    if usage is not None and not usage.digital_signature:
        fault = "its key usage lacks digitalSignature"
    elif not _allows_signing(_extension(leaf, x509.ExtendedKeyUsage)):
        fault = "its extended key usage lacks codeSigning"
    if fault:
        raise _untrusted(leaf, f"which is not for signing: {fault}", "Have it signed with one that is.")


def _verified_chain(
    sent: Sequence[x509.Certificate], authorities: Sequence[x509.Certificate]
) -> list[x509.Certificate]:
    """From the first certificate to one of `authorities`. The others that were sent are only candidates."""
    leaf, *others = sent
    remedy = "If you trust this signer, give its CA or the certificate itself as --signed-by."
    if not authorities:
        raise _untrusted(leaf, "which is not among --signed-by", remedy)
    # The library's defaults are the web's rules, which a company's own CA and `openssl` do not follow.
    anything, either = verification.ExtensionPolicy.permit_all(), verification.Criticality.AGNOSTIC
    for_authorities = (
        anything.require_present(x509.BasicConstraints, either, _must_be_authority)
        .may_be_present(x509.KeyUsage, either, _must_sign_certificates)
        .may_be_present(x509.ExtendedKeyUsage, either, _must_allow_signing)
    )
    verifier = (
        verification.PolicyBuilder()
        .store(verification.Store(list(authorities)))
        .extension_policies(ca_policy=for_authorities, ee_policy=anything)
        .build_client_verifier()
    )
    try:
        return verifier.verify(leaf, others).chain
    except (verification.VerificationError, ValueError, x509.UnsupportedGeneralNameType) as error:
        cause = _chain_fault(sent, authorities) or _LIBRARY_NOISE.sub("", str(error))[: 3 * _MAX_NAME]
        raise _untrusted(leaf, f"which no CA among --signed-by vouches for: {cause}", remedy) from None


def _matched_name(chain: Sequence[x509.Certificate], signers: Sequence[str]) -> str:
    """The first name of the chain's leaf that is among `signers`. Without them, any name will do."""
    leaf = chain[0]
    names = []
    # A CA's name constraints bind only the alternative names, so under them a common name proves nothing.
    if not any(_extension(each, x509.NameConstraints) for each in chain[1:]):
        names += [str(each.value) for each in leaf.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
    alternatives = _extension(leaf, x509.SubjectAlternativeName) or ()
    names += [each.value for each in alternatives if isinstance(each, _NAME_KINDS)]
    if matched := [name for name in names if name in signers]:
        return safe_text(matched[0])
    if not signers or ANY_SIGNER in signers:
        return safe_text(next(filter(None, names), f"serial:{leaf.serial_number:x}"))
    found = abbreviate([repr(name[:_MAX_NAME]) for name in names]) or "no name"
    raise _untrusted(
        leaf,
        f"which is for {found}, where --signer asks for {abbreviate([repr(s) for s in signers])}",
        "If you trust this signer, add its exact name as --signer.",
    )


def _chain_fault(sent: Sequence[x509.Certificate], authorities: Sequence[x509.Certificate]) -> str:
    """The usual causes, in plainer words than the library's. This only explains a refusal."""
    if sent[0].version is x509.Version.v1:
        return "it is an X.509 version 1 certificate, and must be issued again with a key usage"
    issuers = {each.issuer for each in sent}
    if not any(each.subject in issuers for each in authorities):
        return f"its chain ends at '{sent[-1].issuer.rfc4514_string()[:_MAX_NAME]}'"
    for each in (*sent[1:], *authorities):
        fault = _date_fault(each) if _is_authority(each) else "is not a CA"
        if fault and each.subject in issuers:
            return f"{_describe(each)} {fault}"
    links = [(each, ca) for each in sent for ca in authorities if each.issuer == ca.subject]
    if all(_has_other_issuer(*link) for link in links):
        return "the trusted CA has the name of its issuer, but another key"
    return ""


def _has_other_issuer(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (InvalidSignature, ValueError, TypeError, UnsupportedAlgorithm) as error:
        return isinstance(error, InvalidSignature)
    return False


def _date_fault(certificate: x509.Certificate) -> str:
    now = datetime.datetime.now(datetime.UTC)
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
    if now < certificate.not_valid_before_utc:
        return f"is not valid before {certificate.not_valid_before_utc:%Y-%m-%d %H:%M} UTC"
    return ""


def _extension(certificate: x509.Certificate, kind: type[_E]) -> _E | None:
    return next((each.value for each in certificate.extensions if isinstance(each.value, kind)), None)


def _allows_signing(purposes: x509.ExtendedKeyUsage | None) -> bool:
    return purposes is None or not _SIGNING_PURPOSES.isdisjoint(purposes)


def _must_be_authority(_: object, issuer: x509.Certificate, constraints: x509.BasicConstraints) -> None:
    if not constraints.ca:
        raise ValueError(f"{_describe(issuer)} is not a CA")


def _must_sign_certificates(_: object, issuer: x509.Certificate, usage: x509.KeyUsage | None) -> None:
    if usage is not None and not usage.key_cert_sign:
        raise ValueError(f"the key usage of {_describe(issuer)} lacks keyCertSign")


def _must_allow_signing(_: object, issuer: x509.Certificate, purposes: x509.ExtendedKeyUsage | None) -> None:
    if not _allows_signing(purposes):
        raise ValueError(f"the extended key usage of {_describe(issuer)} lacks codeSigning")


def _untrusted(leaf: x509.Certificate, fault: str, remedy: str) -> ModelstageError:
    return ModelstageError(
        Reason.SIGNER_UNTRUSTED, f"The model was signed with {_describe(leaf)}, {fault}.", remedy
    )


@dataclass(frozen=True)
class _Trusted:
    """Each of these is enough alone."""

    keys: list[ec.EllipticCurvePublicKey]
    pinned: list[x509.Certificate]
    """Signers' own certificates. They vouch for no other certificate."""
    authorities: list[x509.Certificate]


@dataclass(frozen=True)
class ClaimedSigner:
    """Who a bundle says has signed it. None of it is proved, except by `is_signed_with`."""

    hint: str
    chain: Sequence[x509.Certificate]
    is_signed_with: Callable[[ec.EllipticCurvePublicKey], bool]


def read_trusted(paths: Sequence[Path]) -> str:
    """The files' keys and certificates as one PEM text. It is encoded anew, so it holds nothing else."""
    texts: list[str] = []
    for path in paths:
        try:
            found = _parse(pem.read_blocks(path))
        except ValueError as error:
            raise file_limit_failure(error) or _unusable(pem.shown(path), error) from None
        texts += map(key_text, found.keys)
        for certificate in (*found.pinned, *found.authorities):
            texts.append(certificate.public_bytes(serialization.Encoding.PEM).decode())
    return "".join(dict.fromkeys(texts))


def identify(claim: ClaimedSigner, trusted: str, signers: Sequence[str]) -> str:
    """The name of the trusted party whose key made the signature."""
    known = check_signers(trusted, signers)
    for key in known.keys:
        if claim.is_signed_with(key):
            return _key_name(key_hint(key))

    refusals = []
    for certificate in known.pinned:
        if claim.is_signed_with(supported(certificate.public_key())):
            try:
                _check_leaf(certificate)
                return _matched_name([certificate], signers)
            except ModelstageError as error:
                refusals.append(error)  # It may have been renewed, with the same key.
    if refusals and not (claim.chain and known.authorities):
        raise refusals[0]
    if claim.chain:
        return _certified_name(claim, known, signers)

    keys = [*known.keys, *(supported(each.public_key()) for each in known.pinned)]
    hints = [key_hint(key) for key in keys]
    if claim.hint in hints:
        raise _altered()
    found = _key_name(claim.hint[:100]) if claim.hint else "a key that it does not name"
    expected = abbreviate([_key_name(hint) for hint in hints]) or "only CAs"
    raise ModelstageError(
        Reason.SIGNER_UNTRUSTED,
        f"The model was signed with {found}, and --signed-by has {expected}.",
        "If you trust this signer, give its public key as --signed-by.",
    )


def _certified_name(claim: ClaimedSigner, known: _Trusted, signers: Sequence[str]) -> str:
    leaf = claim.chain[0]
    try:
        key = supported(leaf.public_key())
    except ValueError as error:
        raise invalid(str(error)) from None
    if not claim.is_signed_with(key):
        raise _altered()
    _check_leaf(leaf)
    return _matched_name(_verified_chain(claim.chain, known.authorities), signers)


def check_signers(trusted: str, signers: Sequence[str]) -> _Trusted:
    try:
        known = _parse(pem.blocks(trusted.encode())) if trusted else _Trusted([], [], [])
    except ValueError as error:
        raise _unusable("the text that was kept", error) from None
    if signers and not (known.pinned or known.authorities):
        raise ModelstageError(
            Reason.BAD_SETTING,
            "--signer is a name in a certificate, and there is no certificate among --signed-by.",
            "Give the CA's certificate as --signed-by. With a public key, leave --signer out.",
        )
    if known.authorities and not signers:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"--signed-by has a CA, {_describe(known.authorities[0])}, and there is no --signer.",
            "Name the signer with --signer, or accept every certificate of this CA with --signer '*'.",
        )
    return known


def _parse(blocks: Sequence[tuple[str, str]]) -> _Trusted:
    """Raises ValueError with the cause."""
    found = _Trusted([], [], [])
    if any("PRIVATE KEY" in label for label, _ in blocks):
        raise ValueError("it holds a private key, which only the signer should have")
    for label, text in blocks:
        if label != "CERTIFICATE":
            try:
                key = serialization.load_pem_public_key(text.encode())
            except (ValueError, UnsupportedAlgorithm):
                raise ValueError(f"its {label} is damaged, or is no public key of a known kind") from None
            found.keys.append(supported(key))
            continue
        certificate = load_certificate(text.encode(), x509.load_pem_x509_certificate)
        if _is_authority(certificate):
            found.authorities.append(certificate)
        else:
            supported(certificate.public_key())
            found.pinned.append(certificate)
    if not blocks:
        raise ValueError("it holds no public key and no certificate")
    return found


def _key_name(hint: str) -> str:
    return f"key:sha256:{hint}"


def _altered() -> ModelstageError:
    return invalid("its signature does not match its contents, so it was changed after it was made")


def _unusable(what: str, cause: ValueError) -> ModelstageError:
    return ModelstageError(
        Reason.SIGNING_KEY_INVALID,
        f"Cannot use {what} as --signed-by: {cause}.",
        "Give a PEM file with a certificate or a public key. "
        "`openssl pkey -in key.pem -pubout -out key.pub` writes the public key of a private one.",
    )
