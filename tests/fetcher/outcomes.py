"""What the fetcher should have left behind, and what the real streamer makes of it."""

from testbed.checkpoints import hash_tensors, header_of, read_files, shard_names, tensor_hashes
from testbed.faults import from_streamer


def staged_form(files):
    """`files` as they are on disk when all are staged: the top-level shards as headers."""
    return files | {path: header_of(files[path]) for path in shard_names(files)}


def on_disk(dest):
    """The directory's files, without modelstage's own."""
    return {
        path: data
        for path, data in read_files(dest).items()
        if path not in ("modelstage.json", ".modelstage/owned.json")
    }


def logged(caplog, name):
    """The log events called `name` that this process has written since the last call."""
    events = [record.modelstage for record in caplog.records if record.name == "modelstage"]
    caplog.clear()
    return [event for event in events if event["event"] == name]


def assert_streams(staged, files, relay):
    """The streamer's own client delivers exactly these tensors. Returns its requests."""
    # Late, because it imports torch.
    from tests.server.streaming.load import stream_model

    assert hash_tensors(stream_model(staged, timeout=30)) == tensor_hashes(files)
    requests = list(filter(from_streamer, relay.requests))
    assert requests
    return requests
