"""What the KServe example claims. Its storage container is one for the whole cluster."""

import pytest

from testbed.checkpoints import checkpoint, read_files
from testbed.process import modelstage
from tests.cluster.kube import example

# Those of the ClusterStorageContainer that KServe installs, and those that it handles without one.
THEIRS = ("gs", "s3", "hdfs", "webhdfs", "hf", "modelscope", "http", "https", "pvc", "file", "oci")


@pytest.fixture
def claims():
    return example("kserve/storage-container.yaml")["spec"]["supportedUriFormats"]


def test_no_uri_of_another_predictor_matches_our_container(claims):
    """KServe takes any one of the containers that match, and other runtimes need whole weights."""
    assert all(claim.keys() == {"prefix"} for claim in claims)
    schemes = [claim["prefix"].partition("://") for claim in claims]
    assert all(separator and scheme not in THEIRS for scheme, separator, _ in schemes), schemes


def test_the_fetcher_stages_from_each_scheme_that_it_claims(claims, bucket, tmp_path):
    ours = example("kserve/inference-service.yaml")["spec"]["predictor"]["model"]["storageUri"]
    assert ours.startswith(tuple(claim["prefix"] for claim in claims))
    path = bucket.upload(checkpoint()).removeprefix("s3://")
    for number, claim in enumerate(claims):
        result = modelstage("fetch", claim["prefix"] + path, tmp_path / str(number), env=bucket.store.env)
        assert result.code == 0, result
        assert "modelstage.json" in read_files(tmp_path / str(number))
