"""Throw-away certificate authorities, and server certificates from them.

ca = Authority(tmp_path, "Example Corp CA")
relay.use_tls(ca.issue())  # a client trusts it through ca.bundle
"""

import datetime
import ipaddress
import ssl
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Certificate:
    """A server's PEM files, and the `bundle` of the authority that issued them."""

    cert: Path
    key: Path
    bundle: Path

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.cert, self.key)
        return context


class Authority:
    """A self-signed CA whose common name is `name`. `bundle` is its certificate, under `directory`."""

    def __init__(self, directory: Path, name: str = "modelstage test CA") -> None:
        self.name = name
        self._directory = Path(tempfile.mkdtemp(prefix="ca-", dir=directory))
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.bundle = self._directory / "ca.pem"
        signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        builder = (
            self._builder(name, self._key, days=30)
            .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
            .add_extension(signs_certificates, critical=True)
        )
        self.bundle.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(PEM))

    def issue(
        self, hosts: Sequence[str] = ("127.0.0.1", "localhost", "*.localhost"), *, days: int = 30
    ) -> Certificate:
        """A certificate for `hosts` (names or addresses). With negative `days` it has expired."""
        key = ec.generate_private_key(ec.SECP256R1())
        builder = (
            self._builder(hosts[0], key, days)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        folder = Path(tempfile.mkdtemp(dir=self._directory))
        # MinIO looks for these two names in its certificate folder.
        issued = Certificate(folder / "public.crt", folder / "private.key", self.bundle)
        issued.cert.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(PEM))
        issued.key.write_bytes(
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return issued

    def _builder(self, subject: str, key: ec.EllipticCurvePrivateKey, days: int) -> x509.CertificateBuilder:
        now = datetime.datetime.now(datetime.UTC)
        return (
            x509.CertificateBuilder()
            .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
            .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, self.name)]))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now + datetime.timedelta(days=min(days, 0) - 1))
            .not_valid_after(now + datetime.timedelta(days=days))
            # Python 3.13 verifies strictly, and wants both key identifiers.
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False
            )
        )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
