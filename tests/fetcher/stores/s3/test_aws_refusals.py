"""What AWS answers for features that cannot be streamed, as its documentation words it."""

import pytest

from modelstage import ModelstageError, stage
from modelstage.stores.sources import parse_source
from testbed import faults
from testbed.checkpoints import write_files
from tests.fetcher.outcomes import on_disk, staged_form

CUSTOMER_KEY = (
    "The object was stored using a form of Server Side Encryption. "
    "The correct parameters must be provided to retrieve the object."
)
UNSIGNED_KMS = (
    "Requests specifying Server Side Encryption with AWS KMS managed keys require AWS Signature Version 4."
)


@pytest.mark.parametrize(
    ("status", "code", "text", "advice"),
    [
        (400, "InvalidRequest", CUSTOMER_KEY, "SSE-C"),
        (400, "KMS.DisabledException", "The key is disabled.", "KMS key is enabled"),
        (400, "KMS.NotFoundException", "Invalid keyId", "KMS key is enabled"),
        (403, "AccessDenied", "User is not authorized to perform: kms:Decrypt", "KMS key is enabled"),
        (400, "InvalidArgument", UNSIGNED_KMS, "KMS key is enabled"),
        (403, "AccessDenied", "Access Denied", "Requester Pays"),
        (403, "AccessDenied", "User is not authorized to perform: s3express:CreateSession", "directory"),
        (403, "AccessDenied", "User is not authorized to read the bucket kms-models", "s3:ListBucket"),
    ],
)
def test_a_lasting_refusal_gets_its_own_remedy(uri, relay, dest, status, code, text, advice):
    rule = relay.inject(faults.error(status, code, text), when=faults.reads("index.json"))
    with pytest.raises(ModelstageError, match=r"^access_denied") as caught:
        stage(uri, dest)
    assert advice in caught.value.remedy
    assert rule.hits == 1


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "KMS.ThrottlingException"),
        (400, "KMS.KMSInternalException"),
        (400, "KMS.DependencyTimeoutException"),
        (400, "TooManyRequestsException"),
        (403, "RequestLimitExceeded"),
    ],
)
def test_throttling_is_retried_under_any_status(uri, files, relay, dest, status, code):
    rule = relay.inject(faults.error(status, code), when=faults.reads("index.json"), times=1)
    stage(uri, dest)
    assert (rule.hits, on_disk(dest)) == (1, staged_form(files))


@pytest.mark.parametrize(
    "text",
    [
        "arn:aws:s3:us-west-2:123456789012:accesspoint/models/llama",
        "s3://arn:aws:s3:us-west-2:123456789012:accesspoint/models/llama",
        "s3://arn:aws-us-gov:s3:us-gov-west-1:123456789012:accesspoint:models/llama",
        "arn:aws:s3::123456789012:accesspoint/mfzwi23gnjvgw.mrap",
        "https://models-123456789012.s3-accesspoint.us-west-2.amazonaws.com/llama",
        "https://models-123456789012.s3-object-lambda.us-west-2.amazonaws.com/llama",
        "https://mfzwi23gnjvgw.mrap.accesspoint.s3-global.amazonaws.com/llama",
    ],
)
def test_an_access_point_is_to_be_named_by_its_alias(text):
    with pytest.raises(ModelstageError, match=r"^bad_source.*s3://ALIAS/FOLDER"):
        parse_source(text)


@pytest.mark.parametrize("setting", [b"s3 =\n  signature_version = s3", b"auth_scheme_preference = sigv4a"])
def test_a_profile_cannot_choose_a_signature_that_the_streamer_lacks(uri, relay, home, dest, setting):
    write_files({".aws/config": b"[default]\n" + setting}, home)
    stage(uri, dest)
    assert {request.headers["Authorization"].split()[0] for request in relay.requests} == {"AWS4-HMAC-SHA256"}
