"""`Flags` reads a command line and --config as vLLM's own command does."""

import pytest

from modelstage import ModelstageError, Reason
from modelstage_vllm.engine.flags import NAMES, Flags

pytestmark = [pytest.mark.contract, pytest.mark.engine]

EXTRA = "model-loader-extra-config"


@pytest.fixture(scope="module")
def parsers():
    """The parser of `vllm`, which reads --config, and that of `serve` below it."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    top = FlexibleArgumentParser()
    return top, ServeSubcommand().subparser_init(top.add_subparsers(dest="subparser"))


@pytest.fixture
def parse(parsers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: parsers[0].parse_args(["serve", "model", *line])


def test_we_know_each_spelling_of_the_flags_that_we_read_and_claim_no_other(parsers):
    actions = parsers[1]._option_string_actions
    ours = set(NAMES.values())
    assert {f"--{name}" for name in ours} <= actions.keys()
    for spelling in {flag[:end] for flag in actions for end in range(2, len(flag) + 1)} - {"--"}:
        matches = (
            [spelling] if spelling in actions else [m[1] for m in parsers[1]._get_option_tuples(spelling)]
        )
        if len(matches) == 1:  # vLLM refuses an ambiguous one, whatever we take it for.
            short = not matches[0].startswith("--")
            flags = actions[matches[0]].option_strings if short else matches
            meant = {flag[2:].replace("disable-", "no-enable-") for flag in flags} & ours
            assert {NAMES.get(spelling)} - {None} == meant, spelling


def test_config_has_no_abbreviation_that_vllm_would_accept_and_ignore(parsers):
    assert all(len(parsers[1]._get_option_tuples("--config"[:end])) > 1 for end in range(3, 8))


def test_each_switch_that_the_config_file_turns_off_is_off(parsers, parse, tmp_path):
    switches = [action for action in parsers[1]._actions if action.nargs == 0 and action.dest != "help"]
    names = {action.dest: action.option_strings[0][2:] for action in switches}
    (tmp_path / "c.yaml").write_text("api-key: key\n" + "".join(f"{n}: false\n" for n in names.values()))
    theirs = vars(parse(Flags(["--config=c.yaml"]).arguments))
    assert {theirs[name] for name in names} == {False}
    assert ("enable_prefix_caching" in names, theirs["api_key"]) == (True, ["key"])
    assert parse(Flags(["--enable-prefix-cach", "--config=c.yaml"]).arguments).enable_prefix_caching


CASES = [
    ("--tensor-parallel 2 --pipeline_par=3 --por 9000 --load dummy", ""),
    ("-tp 2 -t 4 -n2 -dp=+2", ""),
    ("--headless --served a b --lora-module a=x b=y", ""),
    ("--numa-bind --no-numa", ""),
    ("--no-numa-bind --numa-bind", ""),
    ("--uds None --seed -1 --tokenizer t", ""),
    ("-sc.model a -sc.num_speculative_tokens=2", ""),
    ("-sc.model a --speculative-config.method b", ""),
    ('--model-loader.memory_limit 2G --model-loader.distributed true --model-loader {"concurrency":4}', ""),
    ("--model_loader_extra_config.memory_limit=1.5g", ""),
    ("--config c.yaml", "served-model-name: 2025-01-31\ntensor_parallel: 2\nheadless: true"),
    ("--config c.yaml", "served-model-name: [2025-01-31, 1.10, yes]\nuds: null\nheadless: false"),
    ("--config c.yaml", "numa-bind: false\nlora-modules: []\nport: '9000'"),
    ("-tp 4 --config c.yaml --no-numa-bind", "tensor-parallel-size: 2\nnuma_bind: true\nlora-module: a=x"),
    ("--config c.yaml", f'{EXTRA}: {{distributed: true}}\nspeculative_config: \'{{"model": "a"}}\''),
    (f"--config c.yaml --{EXTRA}.concurrency 4", "model-loader.distributed: 'true'"),
    (f"--config c.yaml --{EXTRA}.concurrency 4", f"{EXTRA}.memory_limit: 1k"),
    ("--config=c.yaml", "tensor-parallel-size: 2"),
]


@pytest.mark.parametrize(("line", "config"), CASES)
def test_we_read_the_values_that_vllm_reads(line, config, parsers, parse, tmp_path):
    (tmp_path / "c.yaml").write_text(config)
    flags = Flags(line.split())
    theirs = parse(flags.arguments)
    for name in ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size", "nnodes"):
        assert flags.count(name) == getattr(theirs, name.replace("-", "_"))
    assert (flags.port, flags.headless) == (theirs.port, theirs.headless)
    binds = [value for name, value in (("numa-bind", True), ("no-numa-bind", False)) if flags.has(name)]
    default = False if "numa-bind: false" in config else parsers[1].get_default("numa_bind")
    assert (binds or [default]) == [theirs.numa_bind]
    assert (flags.value("tokenizer"), flags.value("uds")) == (theirs.tokenizer, theirs.uds)
    assert (flags.value("load-format") or "auto") == theirs.load_format
    assert flags.values("served-model-name") == theirs.served_model_name
    assert (flags.values("lora-modules") or []) == [f"{a.name}={a.path}" for a in theirs.lora_modules or []]
    assert flags.members("speculative-config") == (theirs.speculative_config or {})
    assert flags.members(EXTRA) == theirs.model_loader_extra_config


@pytest.mark.parametrize(("line", "config"), CASES)
def test_what_we_add_changes_nothing_else(line, config, parse, tmp_path):
    (tmp_path / "c.yaml").write_text(config)
    expected, flags = parse(line.replace("--config=", "--config ").split()), Flags(line.split())
    if "numa-bind: false" in config:
        expected.numa_bind = False
    expected.model_loader_extra_config = expected.model_loader_extra_config | {"modelstage": {"timeout": "7"}}
    flags.replace_member(EXTRA, "modelstage", {"timeout": "7"})
    assert parse(flags.arguments) == expected


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("--config c.yaml", "hf-overrides: {day: 2025-01-31}"),
        ("--config c.yaml", "served-model-name: 2025-13-45"),
        ("--config c.yaml", "2025-01-31: x"),
        ("--config c.yaml", "- port"),
        ("--config c.yaml", ""),
        ("--config c.yaml --config c.yaml", "port: 9000"),
        ("--config c.json", ""),
        ("--config missing.yaml", ""),
        ("--config", ""),
    ],
)
def test_a_config_that_would_crash_vllm_is_a_bad_setting(line, config, parse, tmp_path):
    (tmp_path / "c.yaml").write_text(config)
    (tmp_path / "c.json").write_text("{}")
    with pytest.raises((AssertionError, AttributeError, OSError, TypeError, ValueError)):
        parse(line.split())
    with pytest.raises(ModelstageError) as caught:
        Flags(line.split())
    assert caught.value.reason is Reason.BAD_SETTING
