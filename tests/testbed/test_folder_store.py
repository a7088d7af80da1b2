"""The folder store answers as S3 does, as far as the benchmarks ask."""

import pytest
from botocore.exceptions import ClientError

from testbed.checkpoints import write_files
from testbed.folder_store import BUCKET, folder_server
from testbed.stores import Store
from testbed.tls import Authority


@pytest.mark.parametrize("tls", [False, True])
def test_a_folder_is_listed_and_read_in_ranges_which_are_counted(tmp_path, tls):
    data = bytes(range(256)) * 4096
    files = {"m/a b": data, "m/a b.head": b"HEAD", "m/sub/c": b"", "other": b"x"}
    certificate = Authority(tmp_path).issue() if tls else None
    with folder_server(write_files(files, tmp_path / "root"), certificate) as store:
        client = Store(store.name, store.endpoint, ca_bundle=certificate and certificate.bundle).client
        place = {"Bucket": BUCKET, "Key": "m/a b"}

        listing = client.list_objects_v2(Bucket=BUCKET, Prefix="m/", Delimiter="/")
        (entry,) = listing["Contents"]
        assert (entry["Key"], entry["Size"]) == ("m/a b", len(data))
        assert listing["CommonPrefixes"] == [{"Prefix": "m/sub/"}]
        head = client.head_object(**place)
        assert (head["ETag"], head["LastModified"]) == (entry["ETag"], entry["LastModified"])

        body = client.get_object(**place, Range="bytes=2-599999", IfMatch=entry["ETag"])["Body"]
        assert body.read() == b"AD" + data[4:600_000]
        with pytest.raises(ClientError, match="PreconditionFailed"):
            client.get_object(**place, IfMatch='"another"')
        with pytest.raises(ClientError, match="NoSuchKey"):
            client.get_object(Bucket=BUCKET, Key="m/absent")
        assert store.bytes_sent() == 599_998
