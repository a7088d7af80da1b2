"""Each command says once what it runs with, and gives no secret away."""

import base64
import json

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from modelstage import ModelstageError, stage
from modelstage.system.redaction import safe_text
from testbed.checkpoints import checkpoint, write_files
from testbed.process import modelstage
from tests.support.terminal import seen

REFUSED = "gs://refused/before-any-request"
KEY = ec.generate_private_key(ec.SECP256R1())
PEM = KEY.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
BODY = PEM.splitlines()[1:-1]
SCALAR = KEY.private_numbers().private_value.to_bytes(32)
KEY_TEXTS = {
    "pem": PEM,
    "crlf": PEM.replace("\n", "\r\n"),
    "escaped": PEM.replace("\n", "\\n"),
    "on one line": PEM.replace("\n", " "),
    "cut short": PEM[:150],
    "body": "\n".join(BODY),
    "der in base64": "".join(BODY),
    "pem in base64": base64.b64encode(PEM.encode()).decode(),
    "wrapped base64": base64.encodebytes(PEM.encode()).decode(),
}
BARE_KEYS = {"hex": SCALAR.hex(), "bare base64": base64.b64encode(SCALAR).decode()}


def leaked(secret, text):
    parts = (secret[at : at + 12] for at in range(len(secret) - 11))
    return [part for part in parts if part.isalnum() and part in text]


@pytest.mark.parametrize("command", ["fetch", "prefetch", "check", "serve", "bench", "push", "seal"])
def test_flags_variables_and_defaults_are_logged_once_and_first(command):
    arguments = [REFUSED] * (2 if command in ("fetch", "push") else 1)
    env = {"MODELSTAGE_TIMEOUT": "7", "MODELSTAGE_REGION": "overruled", "AWS_PROFILE": "team"}
    result = modelstage(command, *arguments, "--region", "eu-west-1", env=env)
    (event,) = result.named("settings")
    assert event == result.events[0]
    assert (event["command"], event["arguments"]) == (command, arguments)
    assert (event["region"], event["timeout"], event["addressing"]) == ("eu-west-1", 7, "auto")
    assert event["environment"]["AWS_PROFILE"] == "team"
    assert ("boot" in event) == (command == "serve")


def test_a_terminal_gets_only_what_is_not_a_default():
    first = seen("seal", REFUSED, "--timeout", "7", code=2).lines[0]
    assert " timeout=7.0" in first
    assert "addressing" not in first


@pytest.mark.parametrize(
    ("address", "masked"),
    [
        ("http://me:hunter2@127.0.0.1:1", "http://***@127.0.0.1:1"),
        ("http://me:a/b @hunter2@127.0.0.1:1", "http://***@127.0.0.1:1"),
        ("http://hunter2@127.0.0.1:1", "http://***@127.0.0.1:1"),
        ("me:hunter2@127.0.0.1:1", "***@127.0.0.1:1"),
        ("http://127.0.0.1:1/?token=hunter2", "http://127.0.0.1:1/?***"),
    ],
)
def test_an_address_loses_its_secret(address, masked):
    env = {"https_proxy": address, "AWS_ENDPOINT_URL": address}
    env |= dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN"), "hunter2")
    result = modelstage("seal", REFUSED, "--endpoint-url", address, env=env)
    (event,) = result.named("settings")
    assert {event["endpoint_url"], *map(event["environment"].get, ("https_proxy", "AWS_ENDPOINT_URL"))} == {
        masked
    }
    assert "hunter2" not in result.stderr


def test_a_revision_and_a_signer_are_no_passwords():
    (event,) = modelstage("check", "hf://org/name@v1", "--signer", "ci@example.com").named("settings")
    assert (event["arguments"], event["signer"]) == (["hf://org/name@v1"], ["ci@example.com"])


@pytest.mark.parametrize(
    "flags",
    [
        ["--api-key", "one", "pw9z"],
        ["--api_key=pw9z"],
        ["--api-k", "pw9z"],
        ["--apikey", "pw9z"],
        ["--api-kye=pw9z"],
        ["--seed=1", "--api-key pw9z"],
        ["--kv-transfer-config", "{'password': 'pw9z'}"],
        ["--additional-config", '{"passphrase": "pw9z"}'],
        ["--hf-token", "pw9z"],
        ["--hf-t=pw9z"],
        ["--kv-transfer-config", json.dumps({"extra": {"password": "pw9z", "url": "redis://:pw9z@cache"}})],
        ["--kv-transfer-config", '{"password": "pw9z"'],
        ["--kv-transfer-config.extra.auth_token", "pw9z"],
        ["--config", "secret.yaml"],
        ["--a-flag-of-the-future", "pw9z"],
        ["--additional-config", '{"sas": "pw9z"}'],
        ["--port", "8000", "pw9z"],
    ],
)
def test_vllms_flags_are_logged_without_their_secrets(flags, tmp_path):
    (tmp_path / "secret.yaml").write_text("api_key: pw9z")
    result = modelstage(
        "serve", REFUSED, "--tokenizer", "t", "--max-num-batched-tokens=9", *flags, cwd=tmp_path
    )
    vllm = result.named("settings")[0]["vllm"]
    assert (vllm.pop("tokenizer"), vllm.pop("max-num-batched-tokens")) == ("t", "9")
    assert "***" in json.dumps(vllm)
    assert "pw9z" not in result.stdout + result.stderr


def test_only_the_streamers_numbers_are_logged():
    env = {"RUNAI_STREAMER_CONCURRENCY": "8", "RUNAI_STREAMER_AZURE_SAS": "hunter2"}
    result = modelstage("seal", REFUSED, env=env)
    assert result.named("settings")[0]["environment"]["RUNAI_STREAMER_CONCURRENCY"] == "8"
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize("form", ["pem", "der in base64", *BARE_KEYS])
def test_a_key_in_place_of_its_file_is_refused_and_never_printed(form, tmp_path):
    text = (KEY_TEXTS | BARE_KEYS)[form]
    result = modelstage("seal", write_files(checkpoint(), tmp_path), env={"MODELSTAGE_SIGN_KEY": text})
    assert result.code == 2
    assert leaked(text, result.stdout + result.stderr) == []


@pytest.mark.parametrize("option", ["signed_by", "expect_digest", "timeout"])
@pytest.mark.parametrize("form", KEY_TEXTS)
def test_no_error_quotes_a_key_that_was_given_as_another_setting(form, option, bucket, setenv, dest):
    setenv(bucket.store.env)
    with pytest.raises(ModelstageError) as refused:
        stage(bucket.uri("model"), dest, **{option: KEY_TEXTS[form]})
    assert refused.value.reason.exit_code == 2
    assert leaked(KEY_TEXTS[form], f"{refused.value} {refused.value.facts}") == []


@pytest.mark.parametrize("flag", ["--node-cache", "--state-dir", "--ca-bundle", "--include"])
def test_the_event_has_no_key_that_was_given_as_another_setting(flag, tmp_path):
    result = modelstage("fetch", REFUSED, "dest", flag, KEY_TEXTS["pem in base64"], cwd=tmp_path)
    assert result.named("settings")
    assert leaked(KEY_TEXTS["pem in base64"], result.stderr) == []


def test_a_key_that_the_shell_split_into_words_is_not_printed():
    result = modelstage("seal", REFUSED, "--sign-key", *BODY)
    assert (result.code, leaked(PEM, result.stderr)) == (2, [])


@pytest.mark.parametrize(
    "address", ["https://store/m?X-Amz-Signature=hunter2", "s3://b/m?sig=hunter2", "ftp://hunter2@store/m"]
)
@pytest.mark.parametrize("command", ["check", "seal"])
def test_a_source_is_refused_without_its_signature(command, address):
    result = modelstage(command, address, "--endpoint-url", "http://127.0.0.1:1", "--timeout", "0.2")
    assert result.code != 0
    assert "hunter2" not in result.stdout + result.stderr


def test_a_key_file_that_is_missing_is_named(tmp_path):
    result = modelstage("seal", write_files(checkpoint(), tmp_path), "--sign-key", "/etc/keys/signing")
    assert result.named("settings")[0]["sign_key"] == "/etc/keys/signing"
    assert "/etc/keys/signing" in result.events[-1]["message"]


@pytest.mark.parametrize(
    "text",
    [
        f"sha256:{'0123456789abcdef' * 4}",
        "/home/alice/projects/models/TheBloke/CodeLlama34BInstruct/finetuned/checkpoint500",
        "s3://models/RedHatAI/Meta-Llama-3.1-405B-Instruct-FP8-Dynamic/Qwen3VLMoeForConditionalGeneration",
        "its checksum is 47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=",
        "hf://gpt2@main and s3://models/llama@v2 by ci@example.com",
        "Is it s3://models/llama? Then say so.",
    ],
)
def test_what_is_no_secret_stays(text):
    assert safe_text(text) == text
