"""Buckets that demand or refuse something of a write, as their documentation words it."""

import pytest

from modelstage.system.sizes import MIB
from testbed import faults
from tests.fetcher.publishing.models import is_completion, is_part, is_write
from tests.fetcher.stores.opened import failure, use

PARTS = [b"1" * 5 * MIB, b"2"]
CRC, MD5, ENCRYPTION = "x-amz-checksum-crc64nvme", "Content-MD5", "x-amz-server-side-encryption"
KEY, KEY_ID = "arn:aws:kms:us-east-1:123456789012:key/1", f"{ENCRYPTION}-aws-kms-key-id"
DENIED = faults.error(403, "AccessDenied", "Access Denied")


@pytest.fixture
def files():
    return {}


async def fill(send):
    for number, part in enumerate(PARTS):
        await send(number, memoryview(part))


def put(store, _=None):
    return store.put("model/small", memoryview(b"small"))


def put_in_parts(store, _=None):
    return store.put_in_parts("model/large", fill)


@pytest.fixture
def write_each_way(uri, bucket, tmp_path):
    async def work(store, _):
        await store.check_writable("model/small")
        await put(store)
        await put_in_parts(store)
        await store.write("model/file", tmp_path / "file")

    def write_each_way():
        (tmp_path / "file").write_bytes(b"file")
        use(uri, work)
        stored = [bucket.get(f"model/{name}") for name in ("small", "large", "file")]
        assert stored == [b"small", b"".join(PARTS), b"file"]

    return write_each_way


def creates(request):
    return (request.method == "PUT" and not is_part(request)) or (
        request.method == "POST" and "uploads" in request.query
    )


@pytest.mark.parametrize(
    ("answer", "refused"),
    [
        (faults.error(501, "NotImplemented", "This bucket does not support Content Md5 header"), [MD5]),
        (
            faults.error(400, "InvalidRequest", "You can only specify one non-default checksum at a time."),
            [MD5, CRC],
        ),
    ],
    ids=["directory bucket", "R2"],
)
def test_a_store_that_refuses_the_md5_keeps_the_crc(store, relay, write_each_way, answer, refused):
    rule = relay.inject(answer, when=lambda request: all(name in request.headers for name in refused))
    write_each_way()
    assert rule.hits == 1
    assert all(CRC in request.headers for request in relay.requests if request.method == "PUT")


def test_a_file_is_written_with_the_checksum_that_object_lock_demands(uri, bucket, relay, tmp_path):
    def is_bare(request):
        return is_write(request) and not (
            MD5 in request.headers or "x-amz-sdk-checksum-algorithm" in request.headers
        )

    async def work(store, _):
        for name in "ab":  # The second may go without the MD5.
            await store.write(f"model/{name}", tmp_path / "file")

    relay.inject(faults.error(400, "InvalidRequest", "Required with Object Lock parameters"), when=is_bare)
    (tmp_path / "file").write_bytes(b"file")
    use(uri, work)
    assert bucket.get("model/a") == bucket.get("model/b") == b"file"


def encrypt_with_key(bucket):
    default = {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": KEY}
    rules = {"Rules": [{"ApplyServerSideEncryptionByDefault": default}]}
    bucket.store.client.put_bucket_encryption(Bucket=bucket.name, ServerSideEncryptionConfiguration=rules)


@pytest.mark.parametrize(("name", "value"), [(ENCRYPTION, "AES256"), (ENCRYPTION, "aws:kms"), (KEY_ID, KEY)])
def test_a_policy_that_demands_encryption_is_met(moto, bucket, relay, write_each_way, name, value):
    if name == KEY_ID:
        encrypt_with_key(bucket)
    rule = relay.inject(DENIED, when=lambda request: creates(request) and request.headers[name] != value)
    write_each_way()
    assert rule.hits <= 2  # It is found out once.


def test_a_writer_who_may_not_use_the_buckets_key_takes_no_other(moto, uri, bucket, relay):
    rule = relay.inject(
        faults.error(403, "AccessDenied", "User is not authorized to perform: kms:GenerateDataKey"),
        when=lambda request: creates(request) and ENCRYPTION not in request.headers,
    )
    assert "KMS key" in failure(uri, put).remedy
    relay.heal(rule)
    encrypt_with_key(bucket)
    relay.inject(DENIED, when=lambda r: creates(r) and (ENCRYPTION not in r.headers or KEY_ID in r.headers))
    assert "s3:PutObject" in failure(uri, put).remedy
    assert bucket.keys() == []


def test_no_encryption_is_guessed_where_the_buckets_default_cannot_be_read(moto, uri, bucket, relay):
    encrypt_with_key(bucket)
    relay.inject(
        DENIED, when=lambda r: "encryption" in r.query or (creates(r) and ENCRYPTION not in r.headers)
    )
    assert "s3:GetEncryptionConfiguration" in failure(uri, put).remedy
    assert bucket.keys() == []


def test_an_upload_whose_completion_meets_a_conflict_begins_again(uri, bucket, relay):
    def is_first_upload(request):
        return is_completion(request) and request.query == next(filter(is_completion, relay.requests)).query

    rule = relay.inject(faults.error(409, "ConditionalRequestConflict"), when=is_first_upload)
    use(uri, put_in_parts)
    assert (rule.hits, bucket.get("model/large")) == (1, b"".join(PARTS))
    assert "Uploads" not in bucket.store.client.list_multipart_uploads(
        Bucket=bucket.name, Prefix="model/large"
    )


def test_conflicts_without_end_are_named(uri, relay):
    rule = relay.inject(faults.error(409, "ConditionalRequestConflict"), when=is_completion)
    error = failure(uri, put_in_parts)
    assert (rule.hits, error.facts["http_status"], "keeps writing" in error.remedy) == (3, 409, True)


@pytest.mark.parametrize(
    "answer",
    [
        (507, "XMinioStorageFull"),
        (400, "XMinioAdminBucketQuotaExceeded"),
        (403, "QuotaExceeded"),
        (403, "AccessDenied", "Cannot upload files, storage cap exceeded."),
        (500, "InternalError", "write /data/x: no space left on device"),
    ],
    ids=lambda answer: answer[1],
)
def test_a_full_store_is_named_at_once(uri, relay, answer):
    rule = relay.inject(faults.error(*answer), when=is_write)
    error = failure(uri, put)
    assert (error.reason.slug, "is full" in error.remedy, rule.hits) == ("store_refused", True, 1)


@pytest.mark.parametrize(
    ("work", "when"),
    [(put, is_write), (put_in_parts, creates), (put_in_parts, is_part), (put_in_parts, is_completion)],
)
def test_a_login_page_is_not_taken_for_a_write_that_succeeded(uri, relay, work, when):
    relay.inject(faults.answer(200, b"<HTML><body>Log in</body></HTML>"), when=when)
    assert "login page" in failure(uri, work).remedy
