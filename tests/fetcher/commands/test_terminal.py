"""What a person sees of each command. tests/end_to_end/test_terminal.py has `serve` with an engine."""

import json
import re
import sys

import pytest

from modelstage.system.sizes import MIB
from testbed import faults
from testbed.checkpoints import checkpoint, write_files
from testbed.hub import Hub
from testbed.link import Link
from testbed.process import MODELSTAGE, modelstage
from tests.support.terminal import Terminal, seen

COMMANDS = ("fetch", "prefetch", "push", "seal", "bench", "serve")


@pytest.fixture
def arguments(bucket, tmp_path):
    def arguments(command, source):
        cache = ["--node-cache", tmp_path / "cache", "--node-cache-size", "1Gi"]
        more = {"fetch": [tmp_path / "dest"], "prefetch": cache, "push": [bucket.uri("copy")]}
        return [command, source, *more.get(command, [])]

    return arguments


@pytest.fixture
def heavy():
    return checkpoint(shards=24, tensors_per_shard=1, tensor_bytes=MIB // 2)


@pytest.fixture
def slow_model(bucket, relay, heavy):
    """Its weights take three seconds, and meet a fault on the way."""
    relay.link = Link(4 * MIB)

    def reads_to_the_end(request):
        return faults.reads("00012-of")(request) and (not request.range or request.range[1] > MIB // 2)

    relay.inject(faults.cut(after=MIB // 4), when=reads_to_the_end, times=1)
    return bucket.upload(heavy)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_failure_reads_as_it_does_from_check(command, arguments, bucket, files):
    del files["model-00002-of-00003.safetensors"]
    uri, env = bucket.upload(files), bucket.store.env
    expected = modelstage("check", uri, env=env).stdout.splitlines()[-2:]
    view = seen(*arguments(command, uri), env=env, code=4)
    assert view.lines[-3:] == ["", *expected]
    assert expected[0].startswith("shard_missing: ")
    assert (view.text.count("shard_missing"), view.leftovers) == (1, [])


def test_the_termination_message_is_the_same_with_a_terminal_and_without(tmp_path):
    command = ["fetch", tmp_path / "none", tmp_path / "dest", "--termination-log"]
    seen(*command, tmp_path / "with", code=4)
    modelstage(*command, tmp_path / "without")
    assert (tmp_path / "with").read_text() == (tmp_path / "without").read_text() != ""


def test_a_usage_error_names_the_help_to_read():
    _, problem, remedy = seen("seal", "x", "--sing-key", "k", code=2).lines
    assert problem.startswith("bad_setting: No such option")
    assert remedy == "To fix: See `modelstage seal --help`."
    assert modelstage("seal").events[-1]["message"] == "Missing argument 'SRC'. See --help."


def test_a_bug_has_its_traceback_in_lines():
    script = "from modelstage import cli; cli.Options.read = lambda given: {}['Key']; cli.main()"
    view = seen("-c", script, "seal", "x", program=sys.executable, code=1)
    assert view.lines[1] == "internal_error: Unexpected KeyError: 'Key'."
    assert {"Traceback (most recent call last):", "KeyError: 'Key'"} <= set(view.lines)


def test_fetch_shows_its_phase_and_leaves_its_log_and_its_result(uri, relay, dest):
    relay.inject(faults.error(503), times=3)
    view = seen("fetch", uri, dest, env=relay.env)
    assert "listing: 0 B read" in view.erased
    assert re.search(r"\[warning *\] retrying: ", view.text)
    assert all(re.match(r"\d\d:\d\d:\d\d \[\w", line) for line in view.lines[:-1]), view
    assert json.loads(view.lines[-1])["dest"] == str(dest)


@pytest.mark.parametrize(
    ("command", "verb", "columns"),
    [
        ("prefetch", "prefetching", 100),
        ("push", "pushing", 100),
        ("seal", "sealing", 100),
        ("seal", "sealing", 30),
        ("seal", "sealing", 0),
    ],
)
def test_one_bar_moves_tears_no_line_and_goes(command, verb, columns, arguments, slow_model, relay):
    view = seen(*arguments(command, slow_model), env=relay.env, columns=columns)
    assert any(0 < percent < 100 for percent in view.percentages(verb)), view.erased
    assert re.search(r"^\d\d:\d\d:\d\d \[warning *\] retrying", view.text, re.MULTILINE)
    assert not view.leftovers
    assert max(map(len, view.erased)) < (columns or 80)
    first = next(number for number, bar in enumerate(view.erased) if bar.startswith(verb))
    assert all(bar.startswith(verb) for bar in view.erased[first:])


def test_the_bar_of_prefetch_moves_within_a_shard(arguments, bucket, relay):
    relay.link = Link(4 * MIB)
    uri = bucket.upload(checkpoint(shards=1, tensors_per_shard=12, tensor_bytes=MIB))
    view = seen(*arguments("prefetch", uri), env=relay.env)
    assert any(0 < percent < 100 for percent in view.percentages("prefetching")), view.erased


def test_a_push_from_the_hub_has_only_our_bar(bucket, heavy):
    with Hub() as hub:
        hub.commit("org/name", heavy)
        view = seen("push", "hf://org/name", bucket.uri("copy"), env=bucket.store.env | hub.env)
    assert view.percentages("pushing")
    assert "%|" not in view.raw


@pytest.mark.slow
def test_bench_has_a_bar_for_each_trial_and_leaves_only_its_table(tmp_path):
    view = seen("bench", write_files(checkpoint(), tmp_path))
    assert view.percentages("trial 1")
    assert (view.leftovers, view.lines[-1].split()[0]) == ([], "export")


@pytest.mark.slow
def test_the_bar_of_bench_follows_its_child(slow_model, relay):
    with Terminal("bench", slow_model, env=relay.env) as terminal:
        terminal.wait_for("warming up [#", 120)
        terminal.press_ctrl_c()
        assert not terminal.wait(130).leftovers


def test_ctrl_c_leaves_no_bar(slow_model, relay):
    relay.link = Link(MIB / 4)
    with Terminal("seal", slow_model, env=relay.env, columns=40) as terminal:
        terminal.wait_for("sealing [")
        terminal.press_ctrl_c()
        assert not terminal.wait(130).leftovers


def test_redirected_results_have_nothing_of_the_terminal(arguments, slow_model, relay, tmp_path):
    with (tmp_path / "out").open("w") as out:
        view = seen(*arguments("prefetch", slow_model), env=relay.env, stdout=out)
    assert view.percentages("prefetching")
    assert json.loads((tmp_path / "out").read_text())["bytes"] == 12 * MIB


@pytest.mark.parametrize(
    ("env", "colours", "draws"),
    [({}, True, True), ({"NO_COLOR": "1"}, False, True), ({"TERM": "dumb"}, False, False)],
)
def test_a_terminal_gets_only_what_it_wants(env, colours, draws, bucket, relay, dest):
    relay.inject(faults.error(503), times=2)
    view = seen("fetch", bucket.uri("none"), dest, env=relay.env | env, code=4)
    assert bool(re.search(r"\x1b\[[\d;]*m", view.raw)) == colours
    assert bool(re.search(r"\x1b\[K|\r(?!\n)", view.raw)) == draws
    assert view.lines[-1].startswith("To fix: ")


@pytest.mark.slow
def test_a_dumb_terminal_gets_a_line_now_and_then(slow_model, relay):
    relay.link = Link(MIB / 4)
    with Terminal("seal", slow_model, env=relay.env | {"TERM": "dumb"}) as terminal:
        terminal.wait_for("sealing [")
        assert "\x1b" not in terminal.view.raw


def test_serve_draws_no_bar_since_vllm_writes_to_the_terminal_too(relay, bucket):
    relay.inject(faults.error(503), times=2)
    view = seen("serve", bucket.uri("none"), env=relay.env, code=4)
    assert "retrying" in view.text
    assert not re.search(r"\x1b\[K|\r(?!\n)", view.raw)


@pytest.mark.slow
def test_serve_writes_a_line_now_and_then(relay, bucket):
    relay.inject(faults.error(503))
    with Terminal("serve", bucket.uri("none"), env=relay.env) as terminal:
        terminal.wait_for("listing: 0 B read")
        terminal.press_ctrl_c()
        assert terminal.wait().leftovers == ["listing: 0 B read"]


def test_a_background_job_does_not_draw_over_the_prompt(uri, relay, dest):
    relay.inject(faults.error(503), times=2)
    view = seen("-mc", '"$@" & wait $!', "-", MODELSTAGE, "fetch", uri, dest, program="bash", env=relay.env)
    assert "retrying" in view.text
    assert "\x1b[K" not in view.raw
