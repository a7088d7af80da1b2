"""What is left out of the error of vLLM's that becomes the cause."""

import argparse

import pydantic
import pytest

from modelstage_vllm.boot.steps import complaint_of, describe, masked


def test_secrets_from_flags_and_variables_are_masked(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "from-a-variable")
    flags = ["--api-key", "first-key", "second-key", "--hf_token=hf_of_ours"]
    text = "first-key second-key hf_of_ours from-a-variable redis://user:word@cache \x1b[2J"
    assert masked(text, flags) == r"*** *** *** *** redis://***@cache \x1b[2J"


def test_what_is_named_as_a_secret_is_masked():
    text = """{'password': 'abc', "api_key":"d e"} token='f' https://h/o?X-Amz-Signature=1 Missing key: x"""
    assert (
        masked(text, [])
        == """{'password': '***', "api_key":"***"} token='***' https://h/o?*** Missing key: x"""
    )


def test_a_json_flag_that_vllm_cannot_read_is_not_echoed():
    error = ValueError('Value {"redis": "hunter2",} cannot be converted to dict.')
    assert describe(error) == "ValueError: Value cannot be converted to dict."


def test_the_input_that_pydantic_echoes_is_left_out():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.TypeAdapter(dict[str, int]).validate_python({"port": {"password": "hunter2"}})
    assert "hunter2" in str(raised.value)
    assert describe(raised.value) == (
        "ValidationError: 1 validation error for dict[str,int] port Input should be a valid integer"
    )


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--api=hunter2"], "ambiguous option: --api could match --api-key, --api-count"),
        (["--api-count", "x"], "argument --api-count: invalid int value: 'x'"),
        (["-tpp", "--kye", "-xunter2"], "unrecognized arguments: -tpp --kye"),
        (["hunter2"], "unrecognized arguments: a value without a flag"),
        (["--help"], None),
    ],
)
def test_a_complaint_of_argparse_is_found(arguments, complaint):
    parser = argparse.ArgumentParser()
    parser.add_argument("--api-key")
    parser.add_argument("--api-count", type=int)
    with pytest.raises(SystemExit) as raised:
        parser.parse_args(arguments)
    assert complaint_of(raised.value) == complaint
