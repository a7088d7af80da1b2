import asyncio
import json

import pytest

from modelstage import ModelstageError
from modelstage_vllm.engine.companions import stage_companions_in_flags
from modelstage_vllm.engine.flags import Flags


@pytest.mark.parametrize(
    "arguments",
    [
        ["-tp", "4"],
        ["-tp=4"],
        ["--tensor_parallel_size", "4"],
        ["--tensor-parallel", "4"],
        ["-tp", "2", "--tensor-parallel-size=4"],
    ],
)
def test_each_spelling_of_a_flag_is_read_and_passed_on_as_typed(arguments):
    flags = Flags([*arguments, "--seed", "-1", "-O3"])
    assert (flags.count("tensor-parallel-size"), flags.value("seed")) == (4, "-1")
    assert flags.arguments == [*arguments, "--seed", "-1", "-O3"]


def test_the_command_line_wins_over_the_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "nnodes: 3\ntensor_parallel_size: 8\nmodel-loader-extra-config: {distributed: true}"
    )
    flags = Flags(["--config", str(tmp_path / "c.yaml"), "-tp", "2"])
    assert (flags.count("nnodes"), flags.count("tensor-parallel-size")) == (3, 2)
    assert flags.members("model-loader-extra-config")["distributed"] is True


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("--config=c.yaml --config c.yaml", "port: 1"),
        ("--config.api_key key", ""),
        ("--config=", ""),
        ("--config c.yaml", "config: keys.yaml"),
        ("--config c.yaml", "api_key: []"),
        ("--config c.yaml", "model-loader-extra-config.distributed: false"),
    ],
)
def test_settings_that_vllm_would_drop_are_refused(line, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(config)
    with pytest.raises(ModelstageError, match=r"^bad_setting"):
        Flags(line.split())


def test_a_broken_config_file_is_refused_with_its_line_but_not_its_text(tmp_path):
    (tmp_path / "c.yaml").write_text("port: 1\napi-key: hunter2: x\n")
    with pytest.raises(ModelstageError, match="line 2") as caught:
        Flags(["--config", str(tmp_path / "c.yaml")])
    assert "hunter2" not in str(caught.value)


def test_a_date_in_the_config_file_is_text_or_is_refused_where_vllm_cannot_take_it(tmp_path):
    (tmp_path / "c.yaml").write_text("served-model-name: 2025-01-31")
    assert Flags(["--config", str(tmp_path / "c.yaml")]).value("served-model-name") == "2025-01-31"
    (tmp_path / "c.yaml").write_text("hf-overrides: {day: 2025-01-31}")
    with pytest.raises(ModelstageError, match=r"^bad_setting.*hf-overrides"):
        Flags(["--config", str(tmp_path / "c.yaml")])


def test_a_server_without_api_servers_is_headless():
    assert [Flags(["--api-server-count", count]).headless for count in "01"] == [True, False]


def rewritten(*arguments):
    async def prepare(name, kind):
        return name.replace("s3://", f"/{kind}/")

    flags = Flags(list(arguments))
    asyncio.run(stage_companions_in_flags(flags, prepare))
    return flags


def test_adapters_are_replaced_in_both_of_vllms_forms():
    as_json = json.dumps({"name": "b", "path": "s3://y", "base_model_name": "m"})
    first, second, third = rewritten("--lora-modules", "a=s3://x", as_json, "c=org/hub").values(
        "lora-modules"
    )
    assert json.loads(first) == {"name": "a", "path": "/adapter/x"}
    assert json.loads(second) == {"name": "b", "path": "/adapter/y", "base_model_name": "m"}
    assert third == "c=org/hub"


def test_an_abbreviated_companion_is_replaced_and_not_left_to_win():
    flags = rewritten("--lora-module", "a=s3://x")
    assert flags.arguments == ["--lora-modules", json.dumps({"name": "a", "path": "/adapter/x"})]


def test_a_draft_is_replaced_in_each_of_vllms_forms(tmp_path):
    config = {"model": "s3://d", "num_speculative_tokens": 2}
    expected = config | {"model": "/model/d"}
    assert json.loads(rewritten("-sc", json.dumps(config)).value("speculative-config")) == expected
    assert rewritten("-sc.model", "s3://d").arguments == ["--speculative-config.model", "/model/d"]
    assert rewritten("--spec-model=s3://d").arguments == ["--spec-model", "/model/d"]
    (tmp_path / "c.yaml").write_text(json.dumps({"speculative_config": config, "tokenizer": "s3://t"}))
    flags = rewritten("--config", str(tmp_path / "c.yaml"))
    assert json.loads(flags.value("speculative-config")) == expected
    assert flags.value("tokenizer") == "/tokenizer/t"


def test_adapters_for_a_modality_are_replaced_too():
    flags = rewritten("--default-mm-loras", json.dumps({"audio": "s3://a", "image": "org/hub"}))
    assert flags.members("default-mm-loras") == {"audio": "/adapter/a", "image": "org/hub"}


def test_what_names_no_companion_is_left_as_typed():
    line = ["--lora-modules", "{broken", "bare", '{"name":  "x"}', "-sc", "None", "--tokenizer=org/hub"]
    assert rewritten(*line).arguments == line


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("", 1),
        ("-tp 8", 8),
        ("-tp 8 -pp 2 -n 2", 8),
        ("-tp 2 -dp 4", 8),
        ("-tp 2 -dp 8 -dpl 2", 4),
        ("-dp 16 -n 2", 8),
    ],
)
def test_the_ranks_that_share_a_pod_are_counted(line, ranks):
    assert Flags(line.split()).local_ranks == ranks
