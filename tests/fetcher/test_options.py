"""Flags, MODELSTAGE_ variables and keywords: one meaning, and mistakes refused before any work."""

import dataclasses
import os
from pathlib import Path

import pytest

from modelstage import ModelstageError
from modelstage.cli import commands
from modelstage.options import Options, flag_of, variable_of
from modelstage.system.environment import tidy_environment
from testbed.process import modelstage
from tests.fetcher.outcomes import on_disk


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("timeout", "30", 30.0),
        ("timeout", " 1.5s\r\n", 1.5),
        ("timeout", "", 120.0),
        ("region", '"eu-west-1"', "eu-west-1"),
        ("region", "\ufeffeu-west-1\u200b", "eu-west-1"),
        ("addressing", "Virtual", "virtual"),
        ("anonymous", "True", True),
        ("anonymous", "0", False),
        ("max_staged_size", "2G", 2 * 10**9),
        ("max_staged_size", "1.5 GiB", 3 << 29),
        ("head_start", "auto", None),
        ("head_start", "0", 0),
        ("listen", ":9400", ("", 9400)),
        ("listen", "[::1]:80", ("::1", 80)),
        ("expect_revision", "ABCDEF12", "abcdef12"),
        ("state_dir", "/run/a/../b", Path("/run/b")),
    ],
)
def test_a_keyword_and_a_variable_mean_the_same(setenv, name, text, value):
    assert getattr(Options.read({name: text}), name) == value
    setenv({variable_of(name): text})
    assert getattr(Options.read(), name) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("timeout", text) for text in ("0", "-1", "nan", "inf", "2m")),
        *(("max_staged_size", text) for text in ("lots", "-1", "1,5G", "9" * 400)),
        *(("listen", text) for text in ("host", ":0", ":70000", "tcp://10.0.0.1:9400")),
        ("addressing", "dns"),
        ("anonymous", "maybe"),
        ("expect_revision", "main"),
    ],
)
def test_a_bad_value_is_refused_under_the_name_it_came_by(setenv, name, text):
    with pytest.raises(ModelstageError, match=f"^bad_setting: {flag_of(name)} is '{text}'"):
        Options.read({name: text})
    setenv({variable_of(name): text})
    with pytest.raises(ModelstageError, match=f"^bad_setting: {variable_of(name)} is '{text}'"):
        Options.read()


def test_what_is_given_wins_over_the_variable(setenv):
    setenv({"MODELSTAGE_EXCLUDE": "a, b/*,", "MODELSTAGE_ANONYMOUS": "1"})
    assert Options.read().exclude == ("a", "b/*")
    options = Options.read({"exclude": ["c,d"], "anonymous": False})
    assert (options.exclude, options.anonymous) == (("c,d",), False)


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(ModelstageError, match="no option 'timout'"):
        Options.read({"timout": 3})


def test_every_option_is_a_flag_of_some_command():
    flags = {flag for command in commands.commands.values() for p in command.params for flag in p.opts}
    assert {flag_of(option.name) for option in dataclasses.fields(Options)} <= flags


def test_flags_and_variables_reach_the_fetcher_and_service_links_do_no_harm(uri, bucket, relay, dest):
    bucket.put("model/README.md", b"# Model")
    links = dict.fromkeys(["MODELSTAGE_PORT", "VLLM_PORT", "S3_PORT", "AWS_PORT"], "tcp://127.0.0.1:9")
    env = (
        bucket.store.env | links | {"MODELSTAGE_SERVICE_HOST": "127.0.0.1", "MODELSTAGE_INCLUDE": "README.md"}
    )
    flags = ["--endpoint-url", relay.endpoint, "--exclude", "tokenizer*", "--exclude=generation_config.json"]

    result = modelstage("fetch", uri, dest, *flags, env=env)

    assert result.code == 0, result
    assert relay.requests
    assert {path for path in on_disk(dest) if "model" not in path} == {"README.md", "config.json"}


def test_a_service_link_is_kept_from_vllm(setenv):
    setenv({"VLLM_PORT": "8000"})
    tidy_environment()
    assert os.environ["VLLM_PORT"] == "8000"
    setenv({"VLLM_PORT": "tcp://127.0.0.1:8000"})
    tidy_environment()
    assert "VLLM_PORT" not in os.environ


@pytest.mark.parametrize(
    ("arguments", "slug", "fact"),
    [
        (["s3://b/m"], "bad_setting", "SRC DEST pairs"),
        (["s3://b/m", "d", "s3://b/n", "./d"], "bad_setting", "its own directory"),
        (["s3://b/m", "s3://b/n"], "bad_setting", "cannot be a destination"),
        (["s3://b/m", "d", "--time-out", "3"], "bad_setting", "--time-out"),
        (["s3://b/m", "d", "--timeout", "soon"], "bad_setting", "'soon'"),
        (["gs://b/m", "d"], "bad_source", "gs://b/m"),
    ],
)
def test_bad_arguments_exit_2_and_write_nothing(tmp_path, arguments, slug, fact):
    result = modelstage("fetch", *arguments, cwd=tmp_path)
    assert (result.code, result.reason) == (2, slug)
    assert fact in result.named("failed")[0]["message"]
    assert list(tmp_path.iterdir()) == []
