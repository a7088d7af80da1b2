"""From a name to a verified copy, against real stores."""

import asyncio
import contextlib
import re
import time

import pytest
import safetensors.numpy

from modelstage import ModelstageError, stage
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.stores.factory import connection_for
from modelstage.stores.sources import parse_source
from modelstage.system.tasks import BackgroundLoop
from modelstage_vllm.adapters.finder import FRESH_SECONDS, Finder, SharedStore, is_refusal
from modelstage_vllm.adapters.settings import STORE_SECONDS, AdapterSettings
from testbed import faults, models
from testbed.checkpoints import checkpoint, inside, write_files, write_hub_cache
from testbed.evidence import flipped, sealed
from testbed.process import wait_until
from testbed.signatures import key_pair

GOOD = models.lora()
WEIGHTS = "adapter_model.safetensors"
NO_NAMES = [
    *("", ".", "..", "../secret", "sql/", "/sql", "./sql", "team/sql", "sql/../../secret", "..\\secret"),
    *("%2e%2e", "%73ql", "s*", "sq?", "[s]ql", "sql\0", "sql\n", " sql", "a,b", "\ud800", "s" * 129),
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return stage(models.llama_weights(models.TINY), tmp_path_factory.mktemp("base"))


def settings_for(source, model, **changes):
    location = parse_source(source)
    settings = {"timeout": STORE_SECONDS, "policy": Policy(), "size": 10**6, "max_rank": 16}
    settings |= {"source": location, "connection": connection_for(location, Options.read()), **changes}
    return AdapterSettings(folder="", model=str(model), **settings)


@pytest.fixture
def lookup(base, bucket, relay, setenv, tmp_path):
    """lookup(source, **settings) gives a function from names to outcomes: a folder, None or an error."""
    setenv(relay.env)
    numbers = iter(range(10**6))

    def open_finder(source=None, **changes):
        finder = Finder(settings_for(source or bucket.uri("adapters"), base.path, **changes))
        loop = stack.enter_context(contextlib.closing(BackgroundLoop(finder)))

        async def one(name):
            try:
                if found := await finder.find(name):
                    return (await finder.stage(found, tmp_path / "staged" / str(next(numbers)))).staged.path
            except ModelstageError as error:
                return error
            return None

        async def together(names):
            return await asyncio.gather(*map(one, names))

        return lambda names: loop.submit(one(names) if isinstance(names, str) else together(names)).result()

    with contextlib.ExitStack() as stack:
        yield open_finder


def refused(outcome):
    assert is_refusal(outcome), outcome
    return outcome.reason.slug


@pytest.mark.parametrize("name", ["sql", "sql@v1.2", "Team_A:sql-2", "übersetzer", "s" * 128])
def test_a_name_is_staged_from_its_folder(lookup, bucket, name):
    bucket.upload(models.lora(seed=1), f"adapters/{name}-old")
    bucket.upload(GOOD, f"adapters/{name}")
    assert (lookup()(name) / WEIGHTS).read_bytes() == GOOD[WEIGHTS]


def test_text_that_is_no_name_never_reaches_the_store(lookup, bucket, relay):
    for folder in ("adapters/sql", "adapters/team/sql", "secret", "adapters/%73ql", "adapters/a,b"):
        bucket.upload(GOOD, folder)
    assert lookup()(NO_NAMES) == [None] * len(NO_NAMES)
    assert not relay.requests


def test_a_name_never_stands_for_a_folder_below_it_or_tells_of_its_neighbours(lookup, bucket, tmp_path):
    bucket.upload(GOOD, "adapters/team/secret")
    bucket.upload(write_hub_cache(GOOD, tmp_path / "cache"), "adapters/cache")
    bucket.upload(inside("secret", GOOD) | {"README.md": b"#"}, "adapters/notes")
    bucket.upload(checkpoint() | GOOD, "adapters/merged")
    team, cache, notes, merged = lookup()(["team", "cache", "notes", "merged"])
    assert (team, cache, refused(notes)) == (None, None, "file_missing")
    assert [path.name for path in merged.glob("*.safetensors")] == [WEIGHTS]
    assert "secret" not in notes.message


def test_a_link_is_followed_only_within_the_folder(lookup, tmp_path):
    root, outside = write_files(inside("v2", GOOD), tmp_path / "root"), write_files(GOOD, tmp_path / "root-2")
    (root / "alias").symlink_to("v2")
    (root / "away").symlink_to(outside)
    (write_files(GOOD, root / "file") / "notes.json").symlink_to(outside / "adapter_config.json")
    (write_files(GOOD, root / "twice") / "more").symlink_to("../file")
    (tmp_path / "mounted").symlink_to(root)
    alias, away, *others = lookup(tmp_path / "mounted")(["alias", "away", "file", "twice"])
    assert ((alias / WEIGHTS).read_bytes(), away) == (GOOD[WEIGHTS], None)
    assert list(map(refused, others)) == ["key_unsafe"] * 2


def test_a_flood_of_unknown_names_costs_one_listing_at_a_time_and_a_new_one_is_found(lookup, bucket, relay):
    bucket.upload(GOOD, "adapters/sql")
    find, began = lookup(), time.monotonic()
    for wave in range(5):
        assert set(find([f"{wave}-{number}" for number in range(1000)] + ["new"])) == {None}
    assert 1 <= len(relay.requests) <= 1 + (time.monotonic() - began) / FRESH_SECONDS
    bucket.upload(GOOD, "adapters/new")
    time.sleep(FRESH_SECONDS)
    assert find("new").is_dir()


def test_a_name_on_a_later_page_is_found(lookup, bucket, relay):
    def one_key_a_page(exchange):
        exchange.target = re.sub(r"&max-keys=\d+", "", exchange.target) + "&max-keys=1"

    for name in "abc":
        bucket.upload(GOOD, f"adapters/{name}")
    relay.inject(
        faults.rewrite(bucket.store, one_key_a_page),
        when=lambda request: faults.is_listing(request) and request.query.get("prefix") == "adapters/",
    )
    assert lookup()("c").is_dir()
    assert any("continuation-token" in request.query for request in relay.requests)


@pytest.mark.parametrize("fault", [faults.error(503), faults.stall(), faults.error(403, "AccessDenied")])
def test_an_outage_is_no_unknown_name_and_is_neither_waited_out_nor_remembered(lookup, bucket, relay, fault):
    bucket.upload(GOOD, "adapters/sql")
    find = lookup(timeout=1)
    assert find("new") is None
    bucket.upload(GOOD, "adapters/new")
    time.sleep(FRESH_SECONDS)
    outage, began = relay.inject(fault), time.monotonic()
    outcomes = find(["sql", "new", *map(str, range(100))])
    assert time.monotonic() - began < 30
    assert all(isinstance(error, ModelstageError) and not is_refusal(error) for error in outcomes)
    assert outage.hits < 40
    outage.times = outage.hits
    time.sleep(FRESH_SECONDS)
    assert all(folder.is_dir() for folder in find(["sql", "new"]))


def test_what_the_headers_refuse_is_never_downloaded(lookup, bucket, relay, tmp_path):
    module = "model.layers.0.self_attn.o_proj"
    bucket.upload(models.lora({module: (4096, 4096)}), "adapters/other")
    bucket.upload(models.lora(rank=32), "adapters/wide")
    bucket.upload(GOOD | {"tokenizer.model": bytes(10**6)}, "adapters/large")
    bucket.upload(GOOD | {WEIGHTS: GOOD[WEIGHTS][:-1]}, "adapters/cut")
    bucket.upload(GOOD, "adapters/text")
    outcomes = lookup()(["other", "wide", "large", "cut", "text"])
    slugs = ["adapter_incompatible", "adapter_incompatible", "limit_exceeded", "shard_corrupt", "key_unsafe"]
    assert list(map(refused, outcomes)) == slugs
    assert "'large'" in outcomes[2].problem
    assert "--adapters-size" in outcomes[2].remedy
    assert all(r.range and r.range[1] < 2048 for r in relay.requests if faults.reads(WEIGHTS)(r))
    assert not (tmp_path / "staged").exists()


def test_an_empty_adapter_is_called_that_and_one_that_diverged_is_refused(lookup, bucket, tmp_path):
    hollow = {name: values.ravel()[:0] for name, values in safetensors.numpy.load(GOOD[WEIGHTS]).items()}
    for name, tensors in (("none", {}), ("zero-3", hollow)):
        uri = bucket.upload(GOOD | {WEIGHTS: safetensors.numpy.save(tensors)}, f"adapters/{name}")
        assert "It is empty" in lookup()(name).problem
        with pytest.raises(ModelstageError, match="It is empty"):
            stage(uri, tmp_path / name)
    bucket.upload(models.lora(scale=float("nan")), "adapters/diverged")
    assert refused(lookup()("diverged")) == "adapter_incompatible"


def test_no_adapter_passes_unchecked_when_the_models_directory_is_gone(bucket, setenv, tmp_path):
    setenv(bucket.store.env)
    bucket.upload(GOOD, "adapters/sql")
    finder = Finder(settings_for(bucket.uri("adapters"), tmp_path / "gone"))
    with contextlib.closing(BackgroundLoop(finder)) as loop:
        error = loop.submit(finder.find("sql")).exception()
    assert ("No adapter can be checked" in error.problem, is_refusal(error)) == (True, False)


@pytest.mark.parametrize("fault", [faults.error(503), faults.error(403, "AccessDenied")])
def test_a_replacement_and_a_deletion_are_changes_and_an_outage_is_none(base, bucket, relay, setenv, fault):
    def change():
        return loop.submit(finder.change_of(found)).result()

    setenv(relay.env)
    bucket.upload(GOOD, "adapters/sql")
    finder = Finder(settings_for(bucket.uri("adapters"), base.path, timeout=2))
    with contextlib.closing(BackgroundLoop(finder)) as loop:
        found = loop.submit(finder.find("sql")).result()
        relay.requests.clear()
        assert (change(), len(relay.requests)) == (None, 1)
        bucket.upload(models.lora(seed=1), "adapters/sql")
        outage = relay.inject(fault)
        assert change() is None
        outage.times = outage.hits
        assert change() == "replaced"
        bucket.clear("adapters/sql")
        assert change() == "deleted"


def test_a_refusal_holds_without_another_download_until_the_files_change(lookup, bucket, relay):
    bucket.upload(sealed(GOOD) | {WEIGHTS: flipped(GOOD[WEIGHTS], 5000)}, "adapters/sql")
    find = lookup()
    assert refused(find("sql")) == "content_mismatch"
    relay.requests.clear()
    time.sleep(FRESH_SECONDS)
    assert {refused(find("sql")) for _ in range(50)} == {"content_mismatch"}
    assert 1 <= len(relay.requests) < 10
    assert all(map(faults.is_listing, relay.requests))
    bucket.put(f"adapters/sql/{WEIGHTS}", GOOD[WEIGHTS])
    wait_until(lambda: not isinstance(find("sql"), ModelstageError), 5 * FRESH_SECONDS)


def test_an_adapter_that_changes_after_it_was_judged_is_not_staged(lookup, bucket, relay):
    bucket.upload(GOOD, "adapters/sql")
    replace = faults.first(lambda: bucket.upload(models.lora(use_dora=True), "adapters/sql"))
    # The catalog, the folder, and the judgement each list once.
    relay.inject(replace, when=faults.is_listing, skip=3)
    outcome = lookup()("sql")
    assert (outcome.reason.slug, is_refusal(outcome)) == ("revision_mismatch", False)


def test_a_demanded_signature_is_demanded_of_each_adapter(lookup, bucket, tmp_path):
    (ours, public), (theirs, _) = key_pair(tmp_path), key_pair(tmp_path, "other")
    for name, key in (("signed", ours), ("foreign", theirs), ("unsigned", None)):
        bucket.upload(sealed(GOOD, key), f"adapters/{name}")
    find = lookup(policy=Policy.of(Options.read({"signed_by": public})))
    signed, *others = find(["signed", "foreign", "unsigned"])
    assert (signed.is_dir(), *map(refused, others)) == (True, "signer_untrusted", "signature_missing")


def test_the_store_is_shared_and_opened_anew_only_between_lookups(bucket, setenv):
    async def main(shared):
        async with shared.use() as first, shared.use() as second:
            await first.list_page("")
        async with shared.use() as third:
            await third.list_page("")
        await shared.close()
        return second is first, third is first

    setenv(bucket.store.env)
    settings = settings_for(bucket.uri("adapters"), "")
    assert asyncio.run(main(SharedStore(settings))) == (True, True)
    assert asyncio.run(main(SharedStore(settings, lifetime=0))) == (True, False)
