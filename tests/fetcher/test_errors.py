"""A failure's facts are data, wherever it travels."""

import pickle

import pytest

from modelstage import ModelstageError, stage
from modelstage.status.progress import Progress
from modelstage.status.records import read_records
from testbed import faults
from testbed.process import modelstage

SHARD = "model-00002-of-00003.safetensors"


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (503, "SlowDown")])
def test_a_stores_refusal_has_its_object_status_and_code(status, code, uri, relay, dest, tmp_path):
    relay.inject(faults.error(status, code), when=faults.reads(SHARD))
    facts = {"uri": f"{uri}/{SHARD}", "http_status": status, "store_code": code}
    with pytest.raises(ModelstageError) as caught:
        stage(uri, dest, timeout=0.5)
    assert caught.value.facts == pickle.loads(pickle.dumps(caught.value)).facts == facts

    Progress(tmp_path, "rank-0", background=False).failed(caught.value)
    assert read_records(tmp_path)["rank-0"].failure.error.facts == facts
    (event,) = modelstage("fetch", uri, dest, "--timeout", 0.5, env=relay.env).named("failed")
    assert event.items() >= facts.items()
