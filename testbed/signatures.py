"""Throw-away signing keys and certificates, and OpenSSF's reference tool as the other party.

private, public = key_pair(tmp_path)
reference_sign(model, private)  # writes model/model.sig
reference_verify(model, public)

root = authority(tmp_path)
reference_sign(model, root.intermediate().leaf("release@example.com"))
reference_verify(model, root)
"""

import datetime
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PEM = serialization.Encoding.PEM
P256, P384, P521 = ec.SECP256R1(), ec.SECP384R1(), ec.SECP521R1()
SIGNS_DATA = x509.KeyUsage(True, False, False, False, False, False, False, False, False)
SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
IS_CA = x509.BasicConstraints(ca=True, path_length=None)
FOR_CA = (IS_CA, SIGNS_CERTIFICATES)
FOR_LEAF = (
    x509.BasicConstraints(ca=False, path_length=None),
    SIGNS_DATA,
    x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CODE_SIGNING]),
)


def key_pair(folder: Path, name: str = "key", curve: ec.EllipticCurve = P256) -> tuple[Path, Path]:
    """Writes NAME.pem and NAME.pub, and returns them: the private key first."""
    return write_key(folder, name, ec.generate_private_key(curve))


def write_key(folder: Path, name: str, key) -> tuple[Path, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    private, public = folder / f"{name}.pem", folder / f"{name}.pub"
    private.write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    public.write_bytes(key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo))
    return private, public


@dataclass(frozen=True)
class Identity:
    """The PEM files of a certificate and its keys. `chain` has those of its issuers, the root last."""

    certificate: Path
    key: Path
    public_key: Path
    chain: tuple[Path, ...]

    def intermediate(self, name: str = "Example Issuing CA", *, extensions=FOR_CA, **options) -> "Identity":
        return certify(self.certificate.parents[1], name, self, extensions, **options)

    def leaf(
        self, name: str = "Example Release", *, names: Sequence[str] = (), extensions=FOR_LEAF, **options
    ) -> "Identity":
        """`name` is the common name. `names` are alternative ones: URIs, email addresses or DNS names."""
        alternatives = [x509.SubjectAlternativeName(map(_general_name, names))] if names else []
        return certify(self.certificate.parents[1], name, self, [*extensions, *alternatives], **options)


def authority(folder: Path, name: str = "Example Root CA", *, extensions=FOR_CA, **options) -> Identity:
    return certify(folder, name, None, extensions, **options)


def certify(
    folder: Path,
    name: str,
    issuer: Identity | None,
    extensions: Sequence[x509.ExtensionType],
    *,
    key=None,
    days: tuple[int, int] = (-1, 30),
) -> Identity:
    """Self-signed without an issuer. It is valid between `days`, counted from now."""
    key = key or ec.generate_private_key(P256)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer_name, issuer_key = subject, key
    if issuer:
        issuer_name = x509.load_pem_x509_certificate(issuer.certificate.read_bytes()).subject
        issuer_key = serialization.load_pem_private_key(issuer.key.read_bytes(), None)
    start, end = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=day) for day in days)
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), x509.random_serial_number(), start, end
    )
    for each in extensions:
        builder = builder.add_extension(each, critical=not isinstance(each, x509.SubjectAlternativeName))
    folder.mkdir(parents=True, exist_ok=True)
    own = Path(tempfile.mkdtemp(prefix="identity-", dir=folder))
    (own / "certificate.pem").write_bytes(builder.sign(issuer_key, hashes.SHA256()).public_bytes(PEM))
    chain = (issuer.certificate, *issuer.chain) if issuer else ()
    return Identity(own / "certificate.pem", *write_key(own, "key", key), chain)


def _general_name(name: str) -> x509.GeneralName:
    if "://" in name:
        return x509.UniformResourceIdentifier(name)
    return x509.RFC822Name(name) if "@" in name else x509.DNSName(name)


def reference_sign(
    folder: Path,
    signer: Path | Identity,
    *,
    shard_size: int | None = None,
    algorithm: str = "sha256",
    ignore: Sequence[str] = (),
) -> bytes:
    """Writes folder/model.sig with a private key or a certificate, and returns its bytes."""
    from model_signing import hashing, signing  # Late, because it takes most of a second.

    how = hashing.Config().set_ignored_paths(paths=["model.sig", *ignore])
    algorithm = {"blake2b": "blake2"}.get(algorithm, algorithm)
    if shard_size:
        how.use_shard_serialization(hashing_algorithm=algorithm, shard_size=shard_size)
    else:
        how.use_file_serialization(hashing_algorithm=algorithm)
    config = signing.Config().set_hashing_config(how)
    if isinstance(signer, Identity):
        config.use_certificate_signer(
            private_key=signer.key,
            signing_certificate=signer.certificate,
            certificate_chain=signer.chain or [signer.certificate],  # It takes no empty chain.
        )
    else:
        config.use_elliptic_key_signer(private_key=signer)
    config.sign(folder, folder / "model.sig")
    return (folder / "model.sig").read_bytes()


def reference_verify(folder: Path, trusted: Path | Identity) -> None:
    """Verifies folder/model.sig with a public key or a CA, and raises what the tool raises."""
    from model_signing import verifying

    config = verifying.Config()
    if isinstance(trusted, Identity):
        config.use_certificate_verifier(certificate_chain=[trusted.certificate])
    else:
        config.use_elliptic_key_verifier(public_key=trusted)
    config.verify(folder, folder / "model.sig")
