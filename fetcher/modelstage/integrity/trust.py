"""Whom the operator trusts: the keys and certificates of --signed-by, and the names of --signer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from modelstage.errors import ModelstageError, Reason, abbreviate, file_limit_failure
from modelstage.integrity import certificates, pem
from modelstage.integrity.certificates import key_hint, key_text, supported
from modelstage.integrity.statement import invalid


@dataclass(frozen=True)
class _Trusted:
    """Each of these is enough alone."""

    keys: list[ec.EllipticCurvePublicKey]
    pinned: list[x509.Certificate]
    """Signers' own certificates. They vouch for no other certificate."""
    authorities: list[x509.Certificate]


@dataclass(frozen=True)
class Claim:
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


def check_signers(trusted: str, signers: Sequence[str]) -> None:
    _checked(trusted, signers)


def identify(claim: Claim, trusted: str, signers: Sequence[str]) -> str:
    """The name of the trusted party whose key made the signature."""
    known = _checked(trusted, signers)
    for key in known.keys:
        if claim.is_signed_with(key):
            return _key_name(key_hint(key))

    refusals = []
    for certificate in known.pinned:
        if claim.is_signed_with(supported(certificate.public_key())):
            try:
                certificates.check_leaf(certificate)
                return certificates.matched_name([certificate], signers)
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


def _certified_name(claim: Claim, known: _Trusted, signers: Sequence[str]) -> str:
    leaf = claim.chain[0]
    try:
        key = supported(leaf.public_key())
    except ValueError as error:
        raise invalid(str(error)) from None
    if not claim.is_signed_with(key):
        raise _altered()
    certificates.check_leaf(leaf)
    return certificates.matched_name(certificates.verified_chain(claim.chain, known.authorities), signers)


def _checked(trusted: str, signers: Sequence[str]) -> _Trusted:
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
            f"--signed-by has a CA, {certificates.describe(known.authorities[0])}, and there is no --signer.",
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
        certificate = certificates.load_certificate(text.encode(), x509.load_pem_x509_certificate)
        if certificates.is_authority(certificate):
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
