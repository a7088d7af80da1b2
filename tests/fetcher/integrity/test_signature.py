"""Model signatures: with the reference tool in both directions, damaged, malformed and oversized."""

import base64
import hashlib
import json
import subprocess
import sys
import traceback
import tracemalloc
from pathlib import Path

import blake3
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import Check
from modelstage.integrity.signature import Signed, public_pem, read_signing_key, sign, verify_signature
from modelstage.integrity.statement import WHOLE, parse_statement, payload_of
from modelstage.integrity.trust import read_trusted
from modelstage.model import limits
from modelstage.model.paths import is_safe
from modelstage.stores.s3.hosts import private_certificates
from testbed import signatures
from testbed.signatures import P256, P384, P521, authority, key_pair, reference_sign, reference_verify

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

# By their parts, "a/b" sorts before "a.txt". By their text, it sorts after.
FILES = {"a.txt": b"text", "a/b": bytes(range(250)), "empty": b"", "z:1:é.safetensors": b"weights" * 100}
HASHERS = {"sha256": hashlib.sha256, "blake2b": hashlib.blake2b, "blake3": blake3.blake3}
SHA256 = {path: hashlib.sha256(data).hexdigest() for path, data in FILES.items()}
REFUSALS = {
    Reason.SIGNATURE_INVALID,
    Reason.SIGNER_UNTRUSTED,
    Reason.SIGNATURE_KEYLESS,
    Reason.LIMIT_EXCEEDED,
}
KEY = ec.generate_private_key(P256)
TRUSTED = public_pem(KEY)
DIGEST = "ab" * 32


@pytest.fixture
def model(tmp_path):
    for path, data in FILES.items():
        (tmp_path / "model" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / path).write_bytes(data)
    return tmp_path / "model"


def whole_files(algorithm="sha256"):
    return {p: [Check(0, WHOLE, algorithm, HASHERS[algorithm](data).digest())] for p, data in FILES.items()}


def b64(data):
    return base64.b64encode(data).decode()


def resource(name, algorithm="sha256", digest=DIGEST):
    return {"name": name, "algorithm": algorithm, "digest": digest}


def statement(*resources, **how):
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": "model", "digest": {"sha256": DIGEST}}],
        "predicateType": "https://model_signing/signature/v1.0",
        "predicate": {
            "serialization": {"method": "files", "hash_type": "sha256", "allow_symlinks": False} | how,
            "resources": list(resources),
        },
    }


def shards(*names, shard_size=10):
    return statement(*map(resource, names), method="shards", shard_size=shard_size)


def bundle_of(payload, key=KEY):
    """The least that the specification asks for, around any payload."""
    payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    signed = f"DSSEv1 28 application/vnd.in-toto+json {len(payload)} ".encode() + payload
    return {
        "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
        "verificationMaterial": {"publicKey": {"hint": hashlib.sha256(public_pem(key).encode()).hexdigest()}},
        "dsseEnvelope": {
            "payload": b64(payload),
            "payloadType": "application/vnd.in-toto+json",
            "signatures": [{"sig": b64(key.sign(signed, ec.ECDSA(hashes.SHA256())))}],
        },
    }


def outcome(bundle, trusted=TRUSTED, signers=()):
    """What was signed, or a refusal that is named and names the file."""
    data = bundle if isinstance(bundle, bytes) else json.dumps(bundle).encode()
    try:
        return verify_signature(data, trusted, signers)
    except ModelstageError as error:
        refusal = error
    assert refusal.reason in REFUSALS
    assert refusal.facts["path"] == "model.sig"
    return refusal


def assert_refused(bundle, reason, words):
    refusal = outcome(bundle)
    assert isinstance(refusal, ModelstageError)
    assert refusal.reason is reason
    assert words in refusal.problem


def reference_cli(*arguments):
    command = [sys.executable, "-m", "model_signing", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("curve", [P256, P384, P521], ids=lambda curve: curve.name)
@pytest.mark.parametrize("algorithm", HASHERS)
def test_what_the_reference_signed_with_a_key_is_verified(tmp_path, model, curve, algorithm):
    private, public = key_pair(tmp_path, curve=curve)
    data = reference_sign(model, private, algorithm=algorithm)
    hint = json.loads(data)["verificationMaterial"]["publicKey"]["hint"]

    assert outcome(data, read_trusted([public])) == Signed(f"key:sha256:{hint}", whole_files(algorithm))


@pytest.mark.parametrize("algorithm", ["sha256", "blake2b"])
def test_the_references_shards_become_sorted_ranges(tmp_path, model, algorithm):
    private, public = key_pair(tmp_path)
    signed = outcome(reference_sign(model, private, shard_size=64, algorithm=algorithm), public.read_text())

    assert signed.files == {
        path: [
            Check(at, min(at + 64, len(data)), algorithm, HASHERS[algorithm](data[at : at + 64]).digest())
            for at in range(0, len(data), 64)
        ]
        for path, data in FILES.items()
        if data
    }


@pytest.mark.parametrize("curve", [P256, P384, P521], ids=lambda curve: curve.name)
def test_the_reference_verifies_our_signature_until_a_file_changes(tmp_path, model, curve):
    private, public = key_pair(tmp_path, curve=curve)
    (model / "model.sig").write_bytes(sign("model", SHA256, read_signing_key(private)))

    reference_verify(model, public)
    assert outcome((model / "model.sig").read_bytes(), public.read_text()).files == whole_files()
    (model / "a/b").write_bytes(b"other")
    with pytest.raises(ValueError, match=r"Hash mismatch for \W+a/b"):
        reference_verify(model, public)


def test_both_directions_work_with_the_references_command(tmp_path, model):
    private, public = key_pair(tmp_path)
    inside = ("--signature", model / "model.sig")
    done = reference_cli("sign", "key", "--private_key", private, *inside, model)
    assert done.returncode == 0, done.stderr
    assert outcome((model / "model.sig").read_bytes(), read_trusted([public])).files == whole_files()

    for path in ("pytorch_model.bin", "a/notes", ".gitattributes"):
        (model / path).write_bytes(b"")
    files = SHA256 | {".gitattributes": SHA256["empty"]}
    # Ignoring "a/" or "a.txt" would hide signed files from the tool.
    ignored = ["pytorch_model.bin", "a/notes", "a/", "a.txt"]
    (model / "model.sig").write_bytes(sign("model", files, read_signing_key(private), ignored))
    done = reference_cli("verify", "key", "--public_key", public, *inside, model)
    assert done.returncode == 0, done.stdout + done.stderr


def test_verifying_and_signing_do_not_import_the_reference():
    program = "import sys, modelstage.integrity.signature; sys.exit('model_signing' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


@pytest.mark.filterwarnings("ignore:Parsed a serial number")
@pytest.mark.parametrize("kind", ["key", pytest.param("certificate", marks=pytest.mark.slow)])
def test_a_flipped_bit_changes_nothing_or_is_named(tmp_path, kind):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/a").write_bytes(b"a")
    if kind == "key":
        (signer, trusted), names = key_pair(tmp_path), []
    else:
        root = authority(tmp_path)
        signer, trusted, names = root.intermediate().leaf(), root.certificate, ["*"]
    data, trusted = reference_sign(tmp_path / "model", signer), read_trusted([trusted])
    sound = verify_signature(data, trusted, names)

    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        result = outcome(bytes(damaged), trusted, names)
        assert isinstance(result, ModelstageError) or result == sound, bit


def test_another_key_and_altered_contents_are_told_apart():
    other = ec.generate_private_key(P256)
    foreign = bundle_of(statement(resource("a")), other)
    assert_refused(foreign, Reason.SIGNER_UNTRUSTED, foreign["verificationMaterial"]["publicKey"]["hint"])

    altered = bundle_of(statement(resource("a")))
    altered["dsseEnvelope"]["payload"] = bundle_of(statement(resource("b")))["dsseEnvelope"]["payload"]
    assert_refused(altered, Reason.SIGNATURE_INVALID, "changed after it was made")


def test_a_strangers_payload_is_not_parsed():
    assert_refused(bundle_of(b"[", ec.generate_private_key(P256)), Reason.SIGNER_UNTRUSTED, "was signed with")


def test_the_signer_is_the_key_that_verified_and_not_the_hint():
    other = public_pem(ec.generate_private_key(P256))
    bundle = bundle_of(statement(resource("a")))
    honest = outcome(bundle).signer
    bundle["verificationMaterial"]["publicKey"]["hint"] = hashlib.sha256(other.encode()).hexdigest()

    assert outcome(bundle, other + TRUSTED).signer == honest
    assert isinstance(outcome(bundle, other), ModelstageError)


def test_other_writers_and_older_versions_are_accepted():
    bundle = bundle_of(statement(resource("a", digest=DIGEST.upper()) | {"annotations": {"x": "?>~" * 9}}))
    expected = outcome(bundle)
    assert expected.files == {"a": [Check(0, WHOLE, "sha256", bytes.fromhex(DIGEST))]}

    envelope = bundle["dsseEnvelope"]
    url_safe = base64.urlsafe_b64encode(base64.b64decode(envelope["payload"])).decode().rstrip("=")
    assert {"-", "_"} & set(url_safe)
    envelope["payload"] = url_safe
    envelope["signatures"] = [{"sig": b64(b"another party's")}, envelope["signatures"][0] | {"keyid": None}]
    bundle["verificationMaterial"]["publicKey"] = {"rawBytes": b64(TRUSTED.encode()), "keyDetails": "PKIX"}
    assert outcome(saved := b"\xef\xbb\xbf" + json.dumps(bundle, indent=2).encode()) == expected
    assert parse_statement(payload_of(saved)) == expected.files  # As `seal` reads it, without a trusted key.


def test_a_key_that_comes_in_the_bundle_is_not_trusted():
    other = ec.generate_private_key(P256)
    bundle = bundle_of(statement(resource("a")), other)
    hint = bundle["verificationMaterial"]["publicKey"]["hint"]
    bundle["verificationMaterial"]["publicKey"] = {"rawBytes": b64(public_pem(other).encode())}
    assert_refused(bundle, Reason.SIGNER_UNTRUSTED, hint)


def test_shards_in_the_specifications_order_are_sorted_by_their_start():
    names = sorted(["a:0:5", "a:5:10", "a:10:12"])
    checks = outcome(bundle_of(shards(*names, shard_size=5))).files["a"]
    assert [(check.start, check.end) for check in checks] == [(0, 5), (5, 10), (10, 12)]


@pytest.mark.parametrize(
    ("payload", "words"),
    [
        (b"\xff", "statement is malformed"),
        (statement(resource("a")) | {"_type": "other"}, "unknown type 'other'"),
        (statement(resource("a")) | {"predicateType": "https://slsa.dev/v1"}, "predicate is 'https://slsa"),
        (statement() | {"predicateType": "https://model_signing/Digests/v0.1"}, "model-signing 0.2"),
        (statement(resource("a"), method="tree"), "unknown method 'tree'"),
        (statement(resource("a", "md5", "ab" * 16), hash_type="md5"), "unknown algorithm 'md5'"),
        (statement(resource("a", "blake3")), "has the algorithm 'blake3'"),
        (statement(resource("a", "sha256-sharded-0")), "has the algorithm"),
        (statement(resource("a", digest="ab")), "not 64 hex digits"),
        (statement(resource("a", digest="ab " * 20 + "abab")), "not 64 hex digits"),
        (statement(resource("a", "blake2b"), hash_type="blake2b"), "not 128 hex digits"),
        (statement(), "lists no file"),
        (statement(resource("a"), resource("a")), "duplicate or overlapping entries for 'a'"),
        *((statement(resource(name)), "names no file") for name in ("", ".", "../a", "/a", "a//b", "a\0")),
        (shards("a:0:10", "a:9:12"), "duplicate or overlapping"),
        (shards("a:0:10", "a:20:30"), "leaves out bytes 10-19 of 'a'"),
        (shards("a:10:20"), "leaves out bytes 0-9 of 'a'"),
        *((shards(name), "not PATH:START:END") for name in ("a", "a:-1:5", "a:0:" + "9" * 5000)),
        *((shards(name), "empty, or longer") for name in ("a:0:0", "a:5:1", "a:0:11")),
        *((shards("a:0:1", shard_size=size), "shard_size is not") for size in (0, -1, 1.5, 1e300, 10**400)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_trusted_signers_unsound_statement_is_refused(payload, words):
    assert_refused(bundle_of(payload), Reason.SIGNATURE_INVALID, words)


def changed(document, path, value):
    """A copy with one member replaced."""
    if not path:
        return value
    copy = document.copy()
    copy[path[0]] = changed(document[path[0]], path[1:], value)
    return copy


def chain_of(*certificates):
    return {"x509CertificateChain": {"certificates": [{"rawBytes": b64(der)} for der in certificates]}}


def der_of(identity):
    return x509.load_pem_x509_certificate(identity.certificate.read_bytes()).public_bytes(
        serialization.Encoding.DER
    )


SOUND = bundle_of(statement(resource("a")))


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ([], b"", "bundle is malformed"),
        ([], b"-----BEGIN PGP SIGNATURE-----", "bundle is malformed"),
        (["mediaType"], "text/plain", "unknown media type"),
        (["verificationMaterial"], {}, "either a public key or a certificate chain"),
        (["verificationMaterial"], chain_of(), "either a public key or a certificate chain"),
        (["verificationMaterial"], chain_of(b"no DER"), "certificate in it is damaged"),
        (["dsseEnvelope"], None, "no DSSE envelope"),
        (["dsseEnvelope", "signatures"], [], "no DSSE envelope"),
        (["dsseEnvelope", "payloadType"], "text/plain", "unknown payload type"),
        (["dsseEnvelope", "payload"], "é", "payload is not base64"),
        (["dsseEnvelope", "signatures", 0, "sig"], "", "does not match"),
    ],
)
def test_a_malformed_bundle_is_refused(path, value, words):
    assert_refused(changed(SOUND, path, value), Reason.SIGNATURE_INVALID, words)


def test_keyless_bundles_of_both_layouts_are_refused_by_name(tmp_path):
    issuer = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.3.6.1.4.1.57264.1.1"), b"https://id.example")
    der = der_of(authority(tmp_path).leaf(extensions=[issuer], key=KEY))
    for material in ({"certificate": {"rawBytes": b64(der)}}, chain_of(der)):
        assert_refused(
            changed(SOUND, ["verificationMaterial"], material), Reason.SIGNATURE_KEYLESS, "keyless"
        )


def test_a_certificate_with_another_kind_of_key_is_refused(tmp_path):
    der = der_of(authority(tmp_path).leaf(key=ed25519.Ed25519PrivateKey.generate()))
    other = bundle_of(statement(resource("a")), ec.generate_private_key(P256))
    assert_refused(
        changed(other, ["verificationMaterial"], chain_of(der)), Reason.SIGNATURE_INVALID, "Ed25519"
    )


def members(document, path=()):
    yield path
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            yield from members(document[key], (*path, key))


any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)


@seeded
@given(st.sampled_from(list(members(SOUND))), any_json)
def test_any_member_of_a_bundle_may_hold_anything(path, value):
    result = outcome(changed(SOUND, path, value))
    assert isinstance(result, ModelstageError) or result == outcome(SOUND)


@seeded
@given(st.sampled_from(list(members(shards("a:0:10", "a:10:12")))), any_json)
def test_any_member_of_a_statement_may_hold_anything(path, value):
    result = outcome(bundle_of(changed(shards("a:0:10", "a:10:12"), path, value)))
    assert isinstance(result, ModelstageError) or [check.end for check in result.files["a"]] == [10, 12]


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=3))
def test_ranges_are_accepted_only_if_they_hold_each_byte_once(ranges):
    held = sorted(byte for start, end in ranges for byte in range(start, end))
    sound = all(start < end for start, end in ranges) and held == list(range(len(held)))
    result = outcome(bundle_of(shards(*(f"a:{start}:{end}" for start, end in ranges))))
    assert isinstance(result, Signed) == sound


@seeded
@given(st.dictionaries(st.text(min_size=1).filter(is_safe), st.binary(min_size=32, max_size=32), min_size=1))
def test_any_names_survive_signing(files):
    files = {f"folder/{path}": digest for path, digest in files.items()}
    signed = outcome(sign("", {path: digest.hex() for path, digest in files.items()}, KEY))
    assert signed.files == {path: [Check(0, WHOLE, "sha256", digest)] for path, digest in files.items()}


def test_the_size_limit_is_exact():
    largest = json.dumps(SOUND).encode().ljust(limits.MAX_SIGNATURE_BYTES)
    assert outcome(largest) == outcome(SOUND)
    assert_refused(largest + b" ", Reason.LIMIT_EXCEEDED, "bytes in model.sig")


def test_a_signature_that_no_reader_would_take_is_not_written():
    with pytest.raises(ModelstageError, match=r"limit_exceeded: Too many bytes in model\.sig"):
        sign("model", {f"{number:0250}": DIGEST for number in range(37_000)}, KEY)


def test_signatures_and_certificates_are_counted(tmp_path):
    root = authority(tmp_path)
    [signature], leaf = SOUND["dsseEnvelope"]["signatures"], der_of(root.leaf(key=KEY))

    def with_signatures(count):
        return changed(SOUND, ["dsseEnvelope", "signatures"], [signature] * count)

    def with_chain(*certificates):
        return changed(SOUND, ["verificationMaterial"], chain_of(*certificates))

    assert outcome(with_signatures(8)) == outcome(SOUND)
    assert_refused(with_signatures(9), Reason.LIMIT_EXCEEDED, "signatures in")
    longest = with_chain(leaf, *[der_of(root)] * 7)
    assert outcome(longest, read_trusted([root.certificate]), ["*"]).signer == "Example Release"
    assert_refused(with_chain(*[leaf] * 9), Reason.LIMIT_EXCEEDED, "certificates in")
    assert_refused(with_chain(bytes(65_537)), Reason.LIMIT_EXCEEDED, "bytes in a certificate")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b'{"dsseEnvelope":{"signatures":[' + b'{"sig":""},' * 1_400_000, "JSON objects"),
        (lambda: b'{"other":[' + b"0," * 5_000_000, "JSON items"),
        (lambda: b'{"other":' + b"[" * 1_000_000, "nested too deeply"),
    ],
)
def test_a_bundle_that_would_fill_memory_is_refused_without_any(make, words):
    data = make()
    tracemalloc.start()
    try:
        assert_refused(data, Reason.LIMIT_EXCEEDED, words)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_statement_is_bounded_too():
    assert_refused(bundle_of(b'{"other":' + b"[" * 1_000_000), Reason.LIMIT_EXCEEDED, "nested too deeply")
    assert_refused(
        bundle_of(statement(resource("a/" * 2048 + "a"))), Reason.SIGNATURE_INVALID, "names no file"
    )


def private_pem(key, layout=serialization.PrivateFormat.PKCS8, passphrase=None):
    cipher = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    return key.private_bytes(signatures.PEM, layout, cipher)


@pytest.mark.parametrize(
    "command",
    ["genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256", "ecparam -genkey -name secp384r1"],
)
def test_the_keys_that_openssl_makes_can_sign(tmp_path, command):
    for each in (f"{command} -out key.pem", "pkey -in key.pem -pubout -out key.pub"):
        subprocess.run(["openssl", *each.split()], cwd=tmp_path, check=True)
    key = read_signing_key(tmp_path / "key.pem")

    assert public_pem(key) == (tmp_path / "key.pub").read_text()
    assert outcome(sign("model", SHA256, key), read_trusted([tmp_path / "key.pub"])).files == whole_files()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: None, "No such file"),
        (lambda: b"", "it is empty"),
        (lambda: TRUSTED.encode(), "it holds a public key, and no private key"),
        (lambda: private_pem(KEY, passphrase=b"secret"), "it is encrypted"),
        (lambda: private_pem(KEY, serialization.PrivateFormat.TraditionalOpenSSL, b"x"), "it is encrypted"),
        (lambda: private_pem(KEY, serialization.PrivateFormat.OpenSSH), "OpenSSH"),
        (lambda: private_pem(rsa.generate_private_key(65537, 1024)), "its key is RSA"),
        (lambda: private_pem(ed25519.Ed25519PrivateKey.generate()), "its key is Ed25519"),
        (lambda: private_pem(ec.generate_private_key(ec.SECP256K1())), "curve secp256k1"),
        (lambda: private_pem(KEY) * 2, "2 private keys"),
        (lambda: private_pem(KEY)[:-40], "no END line"),
        (lambda: private_pem(KEY).replace(b"\nMIG", b"\nAAA"), "damaged"),
    ],
)
def test_an_unusable_signing_key_is_named_with_its_cause(tmp_path, make, words):
    if (data := make()) is not None:
        (tmp_path / "key.pem").write_bytes(data)
    with pytest.raises(ModelstageError) as caught:
        read_signing_key(tmp_path / "key.pem")

    assert caught.value.reason is Reason.SIGNING_KEY_INVALID
    assert str(tmp_path / "key.pem") in caught.value.problem
    assert words in caught.value.problem
    assert "openssl genpkey" in caught.value.remedy


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", " ").encode(),
        lambda text: text.replace("\n", "\n    ").encode(),
        lambda text: f"Bag Attributes: caf\xe9\n{TRUSTED}{text}".encode("latin-1"),
    ],
    ids=["bom", "PowerShell", "one line", "indented", "after other things"],
)
def test_a_signing_key_is_read_as_people_save_it(tmp_path, saved):
    (tmp_path / "key.pem").write_bytes(saved(private_pem(KEY).decode()))
    assert public_pem(read_signing_key(tmp_path / "key.pem")) == TRUSTED


@pytest.mark.parametrize(
    "read", [read_signing_key, lambda path: read_trusted([path]), lambda path: private_certificates([path])]
)
@pytest.mark.parametrize(
    "written",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\\n"),
        lambda text: "\n".join(text.splitlines()[1:-1]),
        lambda text: "".join(text.splitlines()[1:-1]),
        lambda text: base64.b64encode(text.encode()).decode(),
        lambda _: json.dumps({"kty": "EC", "d": "0123456789-abcdefghij_" * 2}),
    ],
    ids=["PEM", "escaped", "body", "body on one line", "as in a Secret", "JWK"],
)
def test_a_key_given_in_place_of_its_file_is_not_shown(read, written):
    text = written(private_pem(KEY).decode())
    with pytest.raises(ModelstageError, match="PEM text, where the name of a file") as caught:
        read(Path(text).absolute())
    shown = "".join(traceback.format_exception(caught.value))
    assert not [at for at in range(len(text) - 12) if text[at : at + 12] in shown]
