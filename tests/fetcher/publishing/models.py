"""Models to publish, what should come of them, and ways to look at a push."""

import contextlib
import functools
import hashlib
import json

import blake3

from modelstage.integrity.digest_list import ListedFile, digest_of, part_sizes
from modelstage.model.headers import parse_header
from modelstage.system.sizes import MIB
from testbed.checkpoints import checkpoint, header_of, shard, shard_name, to_json

LIST, SIGNATURE = "modelstage.digests.json", "model.sig"
FIRST, LARGE = shard_name(1, 2), shard_name(2, 2)
ADAPTER = {"adapter_config.json": to_json({"r": 8}), "adapter_model.safetensors": shard(["lora_A"])}
DOCUMENTS = {"README.md": b"# A model\n", "LICENSE.pdf": b"%PDF-1.4"}
UNNEEDED = {"pytorch_model.bin": b"pickle", "onnx/model.onnx": b"graph", "logo.png": b"picture"}


def small_model(seed=0):
    return checkpoint(shards=2, seed=seed) | {"LICENSE": b"Apache", "empty.txt": b""}


@functools.cache
def large_model(seed=0):
    """LARGE takes three parts, whose edges lie inside tensors. Do not change the result."""
    names = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(4, 8)]
    return small_model(seed) | {LARGE: shard(names, tensor_bytes=9 * MIB, seed=seed)}


def digest_for(files):
    """From whole files in memory, with none of the code that publishes."""
    listed = {}
    for path, data in files.items():
        sizes, digests, at = (), "", 0
        if path.endswith(".safetensors"):
            sizes = part_sizes(len(header_of(data)), parse_header(header_of(data), len(data), path))
        for size in sizes:
            digests, at = digests + blake3.blake3(data[at : at + size]).hexdigest(), at + size
        listed[path] = ListedFile(len(data), hashlib.sha256(data).hexdigest(), sizes, digests)
    return digest_of(listed)


def printed_digest(result):
    assert result.code == 0, result
    return result.stdout.splitlines()[0]


def in_bucket(bucket, prefix="model"):
    return {key.removeprefix(f"{prefix}/"): bucket.get(key) for key in bucket.keys(f"{prefix}/")}


def assert_published(bucket, files, documents=None, prefix="model"):
    found = in_bucket(bucket, prefix)
    assert json.loads(found.pop(LIST))["digest"] == digest_for(files)
    found.pop(SIGNATURE, None)
    expected = files | (documents or {})
    assert found.keys() == expected.keys()
    assert [path for path in found if found[path] != expected[path]] == []


def flipped(data, at=-1):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def is_write(request):
    return request.method in ("PUT", "POST", "DELETE")


def is_part(request):
    return request.method == "PUT" and "partNumber" in request.query


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.query


def written(relay):
    """The paths below the model's folder that were written to, in order."""
    return list(dict.fromkeys(r.path.split("/", 3)[3] for r in relay.requests if r.method in ("PUT", "POST")))


def unfinished_uploads(bucket):
    """MinIO goes on listing one that was aborted while a part was arriving, so each is asked for."""
    client, key, alive = bucket.store.client, f"model/{LARGE}", []
    for upload in client.list_multipart_uploads(Bucket=bucket.name, Prefix=key).get("Uploads", []):
        with contextlib.suppress(client.exceptions.NoSuchUpload):
            alive.append(client.list_parts(Bucket=bucket.name, Key=key, UploadId=upload["UploadId"]))
    return alive
