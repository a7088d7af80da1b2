"""Whom --signed-by and --signer trust. The reference tool makes every signature."""

import base64
import subprocess
import textwrap

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID
from hypothesis import given, settings
from hypothesis import strategies as st

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.signature import verify_signature
from modelstage.integrity.trust import check_signers, read_trusted
from testbed.signatures import (
    FOR_CA,
    FOR_LEAF,
    IS_CA,
    P256,
    P384,
    P521,
    SIGNS_CERTIFICATES,
    SIGNS_DATA,
    Identity,
    authority,
    key_pair,
    reference_sign,
    reference_verify,
    write_key,
)

FOR_TLS = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
NAMES = ["ci.example.com", "ci@example.com", "spiffe://example.com/ci"]


@pytest.fixture
def root(tmp_path):
    return authority(tmp_path)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    return tmp_path / "model"


@pytest.fixture
def signer_of(model):
    """The name under which a signature is accepted. `trusted` has files and identities."""

    def verify(signer, trusted, names=()):
        paths = [each.certificate if isinstance(each, Identity) else each for each in trusted]
        return verify_signature(reference_sign(model, signer), read_trusted(paths), names).signer

    return verify


def untrusted(words):
    return pytest.raises(ModelstageError, match=f"^signer_untrusted: .*{words}")


@pytest.mark.parametrize("curve", [P256, P384, P521], ids=lambda curve: curve.name)
def test_a_chain_is_trusted_through_its_root_or_its_intermediate(root, model, signer_of, curve):
    issuer = root.intermediate()
    leaf = issuer.leaf(key=ec.generate_private_key(curve))

    assert signer_of(leaf, [root], ["Example Release"]) == "Example Release"
    assert signer_of(leaf, [issuer], ["*"]) == "Example Release"
    reference_verify(model, root)


@pytest.mark.parametrize("name", NAMES)
def test_an_alternative_name_is_matched(root, signer_of, name):
    assert signer_of(root.leaf(names=NAMES), [root], ["nobody", name]) == name


@pytest.mark.parametrize("name", ["example release", "Example", "*.example.com", "Example Root CA", ""])
def test_only_the_leafs_exact_name_matches(root, signer_of, name):
    with untrusted("is for 'Example Release', 'ci.example.com'"):
        signer_of(root.leaf(names=NAMES), [root], [name])


def test_a_wildcard_in_a_certificate_matches_no_other_name(root, signer_of):
    with untrusted("--signer asks for 'ci.example.com'"):
        signer_of(root.leaf("*", names=["*.example.com"]), [root], ["ci.example.com"])


def test_a_signers_name_cannot_act_on_a_terminal(root, signer_of):
    assert signer_of(root.leaf("a\x1b[2J\nb"), [root], ["*"]) == r"a\x1b[2J\nb"


def test_a_root_that_comes_with_the_signature_is_not_trusted(tmp_path, root, signer_of):
    with untrusted("its chain ends at 'CN=Other CA'"):
        signer_of(authority(tmp_path, "Other CA").intermediate().leaf(), [root], ["*"])
    with untrusted("has the name of its issuer, but another key"):
        signer_of(authority(tmp_path, "Example Root CA").leaf(), [root], ["*"])


def test_the_systems_roots_are_not_trusted(tmp_path, root, signer_of, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(root.certificate))
    with untrusted("not among --signed-by"):
        signer_of(root.leaf(), [key_pair(tmp_path)[1]])
    with untrusted("no CA among --signed-by vouches"):
        signer_of(root.leaf(), [authority(tmp_path, "Other CA")], ["*"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"days": (-9, -1)}, "expired on 20"),
        ({"days": (1, 9)}, "is not valid before 20"),
        ({"extensions": [SIGNS_CERTIFICATES]}, "lacks digitalSignature"),
        ({"extensions": [SIGNS_DATA, FOR_TLS]}, "lacks codeSigning"),
    ],
)
def test_a_leaf_that_may_not_sign_now_is_refused_even_if_pinned(root, signer_of, options, words):
    leaf = root.leaf(**options)
    with untrusted(words):
        signer_of(leaf, [root], ["*"])
    with untrusted(words):
        signer_of(leaf, [leaf])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"days": (-9, -1)}, "Issuer.* expired on 20"),
        ({"extensions": FOR_LEAF}, "Issuer.* is not a CA"),
        ({"extensions": [FOR_LEAF[0], SIGNS_CERTIFICATES]}, "Issuer.* is not a CA"),
        ({"extensions": []}, "Issuer.* is not a CA"),
        ({"extensions": [IS_CA, SIGNS_DATA]}, "lacks keyCertSign"),
        ({"extensions": [*FOR_CA, FOR_TLS]}, "lacks codeSigning"),
    ],
)
def test_an_issuer_that_may_not_issue_is_refused(root, signer_of, options, words):
    with untrusted(words):
        signer_of(root.intermediate("Issuer", **options).leaf(), [root], ["*"])


def test_an_expired_root_is_refused(tmp_path, signer_of):
    root = authority(tmp_path, days=(-9, -1))
    with untrusted("Root CA.* expired on"):
        signer_of(root.leaf(), [root], ["*"])


def test_a_limit_on_the_chains_length_holds(root, signer_of):
    last = root.intermediate(extensions=[x509.BasicConstraints(ca=True, path_length=0)])
    assert signer_of(last.leaf(), [root], ["*"])
    with untrusted("path length"):
        signer_of(last.intermediate("One more").leaf(), [root], ["*"])


def test_an_unknown_critical_extension_is_refused(root, signer_of):
    unknown = x509.UnrecognizedExtension(x509.ObjectIdentifier("2.999.1"), b"\5\0")
    with untrusted("critical"):
        signer_of(root.leaf(extensions=[unknown]), [root], ["*"])


def test_a_constrained_ca_cannot_issue_other_names(root, signer_of):
    team = root.intermediate(extensions=[IS_CA, x509.NameConstraints([x509.DNSName("team.example")], None)])

    assert signer_of(team.leaf(names=["ci.team.example"]), [root], ["*"]) == "ci.team.example"
    with untrusted("name constraint"):
        signer_of(team.leaf(names=["ci.example.com"]), [root], ["ci.example.com"])
    with untrusted("is for 'ci.team.example'"):
        signer_of(team.leaf("ci.example.com", names=["ci.team.example"]), [root], ["ci.example.com"])


def test_a_pinned_certificate_trusts_its_own_key_and_no_other(root, signer_of):
    leaf = root.leaf()

    assert signer_of(leaf, [leaf]) == "Example Release"
    assert signer_of(leaf.key, [leaf]) == "Example Release"
    for other in (root.leaf(), leaf.leaf()):
        with untrusted("not among --signed-by"):
            signer_of(other, [leaf])
    with untrusted("--signer asks for 'Other'"):
        signer_of(leaf, [leaf], ["Other"])


def test_an_expired_pin_does_not_hide_its_renewal(root, signer_of):
    key = ec.generate_private_key(P256)
    old, new = root.leaf("old", key=key, days=(-9, -1)), root.leaf("new", key=key)

    assert signer_of(new, [old, new]) == "new"
    assert signer_of(new, [old, root], ["new"]) == "new"


def test_keys_and_cas_can_be_trusted_together(tmp_path, root, signer_of):
    private, public = key_pair(tmp_path)
    leaf = root.leaf()

    assert signer_of(private, [root, public], ["Example Release"]).startswith("key:sha256:")
    assert signer_of(leaf, [root, public], ["Example Release"]) == "Example Release"
    assert signer_of(leaf, [leaf.public_key]).startswith("key:sha256:")
    with untrusted("--signed-by has only CAs"):
        signer_of(leaf.key, [root], ["*"])


def test_certificates_as_openssl_makes_them(tmp_path, signer_of):
    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)

    key, public = key_pair(tmp_path)
    (tmp_path / "usage").write_text("keyUsage=digitalSignature\n")
    openssl("req -x509 -newkey rsa:2048 -nodes -keyout ca.key -subj /O=Example/CN=Root -out ca.crt")
    openssl("req -new -key key.pem -subj /O=Example/CN=ci -out leaf.csr")
    openssl("x509 -req -in leaf.csr -CA ca.crt -CAkey ca.key -CAcreateserial -extfile usage -out leaf.crt")
    openssl("req -x509 -key key.pem -subj /CN=myself -out self.crt")
    leaf = Identity(tmp_path / "leaf.crt", key, public, (tmp_path / "ca.crt",))
    own = Identity(tmp_path / "self.crt", key, public, ())

    assert signer_of(leaf, [tmp_path / "ca.crt"], ["ci"]) == "ci"
    assert signer_of(own, [own], ["myself"]) == "myself"


def test_settings_that_would_trust_too_much_are_refused(tmp_path, root, signer_of):
    key, ca, pin = (read_trusted([p]) for p in (root.public_key, root.certificate, root.leaf().certificate))
    for trusted, signers in [("", []), (key, []), (pin, []), (pin, ["ci"]), (ca, ["*"]), (key + ca, ["ci"])]:
        check_signers(trusted, signers)
    for trusted, signers in [("", ["ci"]), (key, ["ci"]), (key, ["*"]), (ca, []), (pin + ca, [])]:
        with pytest.raises(ModelstageError, match=r"^bad_setting: "):
            check_signers(trusted, signers)
    with pytest.raises(ModelstageError, match=r"^bad_setting: .*no --signer"):
        signer_of(root.leaf(), [root])


def test_trusting_nothing_accepts_nothing(root, model):
    for signer in (root.key, root.leaf()):
        with untrusted(""):
            verify_signature(reference_sign(model, signer), "", [])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", " ").encode(),
        lambda text: textwrap.indent(text, "    ").encode(),
        lambda text: f"subject=Caf\xe9\n{text}token: hunter2".encode("latin-1"),
        lambda text: 2 * text.encode(),
        lambda text: text.encode().ljust(256 * 1024),
    ],
    ids=["bom", "utf-16", "crlf", "one line", "indented", "text around", "twice", "largest"],
)
def test_pem_is_read_as_people_save_it_and_nothing_else_is_kept(tmp_path, root, saved):
    text = root.public_key.read_text() + root.certificate.read_text()
    (tmp_path / "saved").write_bytes(saved(text))
    assert read_trusted([tmp_path / "saved"]) == text


def public_of(folder, key):
    return write_key(folder, "other", key)[1].read_bytes()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda *_: None, "No such file"),
        (lambda *_: b"\n", "it is empty"),
        (lambda *_: b"\x30\x82\x01\x0a", "it is not PEM"),
        (lambda _, root: root.public_key.read_bytes().ljust(256 * 1024 + 1), "larger than 256 KiB"),
        (lambda _, root: root.certificate.read_bytes()[:-30], "no END line"),
        (lambda _, root: root.certificate.read_bytes().replace(b"\nMII", b"\nAAA"), "damaged"),
        (lambda _, root: root.public_key.read_bytes().replace(b"\nMF", b"\n!!"), "damaged"),
        (lambda _, root: root.certificate.read_bytes().replace(b"CERTIFICATE", b"X509 CRL"), "X509 CRL"),
        (lambda folder, _: public_of(folder, rsa.generate_private_key(65537, 1024)), "its key is RSA"),
        (lambda folder, _: public_of(folder, ed25519.Ed25519PrivateKey.generate()), "its key is Ed25519"),
        (lambda folder, _: public_of(folder, ec.generate_private_key(ec.SECP256K1())), "secp256k1"),
        (
            lambda _, root: root.leaf(key=rsa.generate_private_key(65537, 1024)).certificate.read_bytes(),
            "RSA",
        ),
    ],
)
def test_an_unusable_file_is_named_with_its_cause(tmp_path, root, make, words):
    if (data := make(tmp_path, root)) is not None:
        (tmp_path / "given").write_bytes(data)
    with pytest.raises(ModelstageError) as caught:
        read_trusted([root.certificate, tmp_path / "given"])

    assert caught.value.reason is Reason.SIGNING_KEY_INVALID
    assert str(tmp_path / "given") in caught.value.problem
    assert words in caught.value.problem


def test_a_private_key_is_refused_and_not_shown(tmp_path, root):
    (tmp_path / "both").write_text(root.certificate.read_text() + root.key.read_text())
    with pytest.raises(ModelstageError, match=r"^signing_key_invalid: .*holds a private key") as caught:
        read_trusted([tmp_path / "both"])
    assert not [line for line in root.key.read_text().splitlines() if line[:12] in str(caught.value)]


@pytest.mark.filterwarnings("ignore")  # The library warns of odd serial numbers and names.
def test_a_damaged_key_or_certificate_is_read_or_named(tmp_path, root):
    files = {"PUBLIC KEY": root.public_key, "CERTIFICATE": root.leaf(names=NAMES).certificate}

    @settings(derandomize=True, database=None, deadline=None, max_examples=300)
    @given(st.sampled_from(sorted(files)), st.integers(0, 500), st.binary(min_size=1, max_size=3))
    def check(label, at, noise):
        der = bytearray(base64.b64decode("".join(files[label].read_text().splitlines()[1:-1])))
        der[at % len(der) : at % len(der) + len(noise)] = noise
        body = base64.b64encode(der).decode()
        (tmp_path / "given").write_text(f"-----BEGIN {label}-----\n{body}\n-----END {label}-----\n")
        try:
            text = read_trusted([tmp_path / "given"])
        except ModelstageError as error:
            reasons.add(error.reason)
        else:
            (tmp_path / "given").write_text(text)
            assert read_trusted([tmp_path / "given"]) == text

    reasons = set()
    check()
    assert reasons == {Reason.SIGNING_KEY_INVALID}
