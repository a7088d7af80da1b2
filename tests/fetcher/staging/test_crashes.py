"""Killed, run many times at once or read meanwhile, the directory has no manifest or a whole revision."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelstage import StagedModel, stage
from testbed import faults
from testbed.checkpoints import checkpoint
from testbed.process import run, start_modelstage, wait_until
from tests.fetcher.outcomes import on_disk, staged_form

# Between them a file changes, one goes, one comes, and a file and a folder swap places.
OLD = checkpoint(shards=1, index=False) | {"gone/a.txt": b"old", "x": b"file", "y/z": b"nested"}
NEW = checkpoint(shards=1, index=False, tensor_bytes=64) | {"x/z": b"nested", "y": b"file"}
FOREIGN = {"notes.txt": b"mine"}


def replace(bucket, files):
    bucket.clear()
    return bucket.upload(files)


@pytest.mark.parametrize("repaired_to", ["new", pytest.param("third", marks=pytest.mark.slow)])
def test_sigkill_at_each_step_of_an_update_is_repaired_by_the_next_run(
    uri, bucket, relay, dest, tmp_path, repaired_to
):
    whole = {stage(replace(bucket, OLD), dest).revision: OLD}
    (dest / "notes.txt").write_bytes(FOREIGN["notes.txt"])
    whole[stage(replace(bucket, NEW), tmp_path / "new").revision] = NEW

    killer = Path(__file__).with_name("killer.py")
    result = run([sys.executable, killer, uri, dest, tmp_path / "killed"], env=relay.env, timeout=600)
    assert result.code == 0, result

    # A third revision shows whether files of both others are still known to be ours.
    final = NEW if repaired_to == "new" else checkpoint(shards=2)
    replace(bucket, final)
    states = set()
    for folder in (tmp_path / "killed").iterdir():
        revision = StagedModel.open(folder).revision if (folder / "modelstage.json").exists() else None
        states.add(revision)
        if revision:
            visible = {p: data for p, data in on_disk(folder).items() if not p.startswith(".modelstage/")}
            assert visible == staged_form(whole[revision]) | FOREIGN, folder
        stage(uri, folder)
        assert on_disk(folder) == staged_form(final) | FOREIGN, folder
    assert states == {None, *whole}


def test_sigkill_during_a_first_download_leaves_nothing_behind_after_a_rerun(uri, files, relay, dest):
    rule = relay.inject(faults.stall(after=10), when=faults.reads("/config.json"), times=1)
    with start_modelstage("fetch", uri, dest, env=relay.env) as fetcher:
        wait_until(lambda: rule.hits, 60, process=fetcher)
        assert fetcher.stop(9).code == -9
    assert not (dest / "modelstage.json").exists()
    stage(uri, dest)
    assert on_disk(dest) == staged_form(files)


def test_eight_fetchers_on_one_directory_all_succeed_and_download_once(uri, files, relay, dest):
    fetchers = []

    def all_have_met():
        return sum(bool(each.result().named("waiting_for_other_fetcher")) for each in fetchers) == 7

    relay.inject(faults.error(503), when=lambda _: not met)
    met = False
    with contextlib.ExitStack() as cleanup:
        for _ in range(8):
            fetchers.append(cleanup.enter_context(start_modelstage("fetch", uri, dest, env=relay.env)))
        met = wait_until(all_have_met, 110)
        results = [fetcher.wait(120) for fetcher in fetchers]
    assert {(result.code, result.stdout) for result in results} == {(0, results[0].stdout)}
    assert on_disk(dest) == staged_form(files)
    assert sum(map(faults.reads("/config.json"), relay.requests)) == 1


def test_a_reader_during_updates_always_gets_a_whole_revision(uri, bucket, dest):
    sources = [bucket.upload(OLD, "old"), bucket.upload(NEW, "new")]
    manifests = [stage(source, dest).manifest for source in sources]
    seen = []
    with ThreadPoolExecutor(1) as pool:
        updates = pool.submit(lambda: [stage(source, dest) for source in sources * 3])
        while not updates.done():
            seen.append(StagedModel.open(dest).manifest)
        updates.result()
    assert all(manifest in manifests for manifest in seen)
    assert len({manifest.revision for manifest in seen}) == 2
