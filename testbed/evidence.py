"""Models in a bucket with each kind of evidence, and ways to damage them.

uri = upload_with_crc(bucket, files, "composite")
relay.inject(flip_in_transit(offset), when=faults.reads("00002-of"), times=1)
"""

import base64
import hashlib
from collections.abc import Mapping, Sequence

import blake3

from modelstage.integrity.checks import CRCS
from modelstage.integrity.digest_list import ListedFile, digest_of, encode_list, part_sizes
from modelstage.integrity.signature import read_signing_key, sign
from modelstage.model.headers import parse_header
from modelstage.model.paths import DIGEST_LIST, EVIDENCE_FILES, SIGNATURE
from modelstage.system.sizes import MIB
from testbed.checkpoints import Files, header_of
from testbed.exchange import Exchange, Request
from testbed.faults import Fault, Predicate, reads
from testbed.stores import Bucket


def listed(files: Mapping[str, bytes]) -> dict[str, ListedFile]:
    entries = {}
    for path, data in files.items():
        sizes, digests, at = (), "", 0
        if path.endswith(".safetensors"):
            sizes = part_sizes(len(header := header_of(data)), parse_header(header, len(data), path))
        for size in sizes:
            digests += blake3.blake3(data[at : (at := at + size)]).hexdigest()
        entries[path] = ListedFile(len(data), hashlib.sha256(data).hexdigest(), sizes, digests)
    return {path: entry for path, entry in entries.items() if path not in EVIDENCE_FILES}


def digest(files: Mapping[str, bytes]) -> str:
    return digest_of(listed(files))


def sealed(files: Mapping[str, bytes], key=None) -> Files:
    """With a digest list and, given a private key's file, a signature. It is quicker than the command."""
    files = {**files, DIGEST_LIST: encode_list(listed(files))}
    if key:
        digests = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
        files[SIGNATURE] = sign("model", digests, read_signing_key(key))
    return files


def upload_with_crc(
    bucket: Bucket, files: Mapping[str, bytes], kind: str, parts: Sequence[int] = (5 * MIB,)
) -> str:
    """`kind` is a CRC's name, or `composite`. Parts have these sizes, of which the last repeats."""
    client = bucket.store.client
    for path, data in files.items():
        place = {"Bucket": bucket.name, "Key": f"model/{path}"}
        if kind != "composite" or len(data) <= parts[0]:
            name = "crc32" if kind == "composite" else kind
            client.put_object(**place, Body=data, **{f"Checksum{name.upper()}": _crc(name, data)})
            continue
        place["UploadId"] = client.create_multipart_upload(**place, ChecksumAlgorithm="CRC32")["UploadId"]
        sent = []
        while data:
            size = parts[min(len(sent), len(parts) - 1)]
            part = {"PartNumber": len(sent) + 1, "ChecksumCRC32": _crc("crc32", data[:size])}
            sent.append(part | {"ETag": client.upload_part(**place, **part, Body=data[:size])["ETag"]})
            data = data[size:]
        client.complete_multipart_upload(**place, MultipartUpload={"Parts": sent})
    return bucket.uri("model")


def flipped(data: bytes, offset: int, bit: int = 0) -> bytes:
    changed = bytearray(data)
    changed[offset] ^= 1 << bit
    return bytes(changed)


def reads_byte(path: str, offset: int) -> Predicate:
    def chosen(request: Request) -> bool:
        first, last = request.range or (0, None)
        return reads(path)(request) and first <= offset and (last is None or offset <= last)

    return chosen


def flip_in_transit(offset: int, bit: int = 0) -> Fault:
    """Of the object's byte. Use it with `reads_byte`."""

    def fault(exchange: Exchange) -> None:
        first = (exchange.request.range or (0, None))[0]
        exchange.edit_body = lambda body: flipped(body, offset - first, bit)

    return fault


def _crc(name: str, data: bytes) -> str:
    return base64.b64encode(CRCS[name].of(data).to_bytes(CRCS[name].size)).decode()
