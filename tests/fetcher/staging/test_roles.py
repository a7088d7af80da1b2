"""Where an adapter is asked for, it is taken from beside its merged model, as torchtune saves them."""

import asyncio
import dataclasses

import pytest

from modelstage import ModelstageError
from modelstage.options import Options
from modelstage.staging.request import StageRequest
from modelstage.staging.stage import obtain
from modelstage.status.progress import Progress
from modelstage.stores.sources import parse_source
from testbed.checkpoints import checkpoint, write_files
from testbed.evidence import sealed
from testbed.models import lora

ADAPTER = lora()
EPOCH = checkpoint() | ADAPTER


@pytest.fixture
def taken(tmp_path, dest):
    def taken(files, role, **options):
        source = parse_source(write_files(files, tmp_path / "source"))
        request = dataclasses.replace(StageRequest.for_model(source, Options.read(options)), role=role)
        manifest = asyncio.run(obtain(request, dest, Progress())).staged.manifest
        return manifest.kind, set(manifest.files)

    return taken


def test_one_folder_gives_the_adapter_or_the_model(taken):
    assert taken(EPOCH, "adapter") == ("adapter", {*ADAPTER})
    assert taken(EPOCH, "model") == ("model", {*EPOCH})


def test_a_pickled_adapter_is_no_copy_of_the_merged_model(taken):
    pickled = {"adapter_config.json": ADAPTER["adapter_config.json"], "adapter_model.bin": b"x"}
    assert taken(checkpoint() | pickled, "adapter") == ("adapter", {*pickled})


def test_the_digest_list_of_the_whole_folder_proves_the_adapter(taken):
    files = sealed(EPOCH)
    assert taken(files, "adapter", verify="require") == ("adapter", {*ADAPTER, "modelstage.digests.json"})
    with pytest.raises(ModelstageError, match=r"^content_mismatch"):
        taken(files | lora(seed=1), "adapter", verify="require")
