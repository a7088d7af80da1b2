"""An archive takes bounded time, memory and disk, whatever its headers claim."""

import gzip
import os
import tarfile
import tracemalloc

import pytest

from modelstage.system.sizes import GIB, MIB
from modelstage_vllm.warm_cache.archive import pack, unpack
from testbed.checkpoints import read_files, write_files


def header(name="file", size=0, kind=tarfile.REGTYPE, **pax):
    member = tarfile.TarInfo(name)
    member.size, member.type, member.pax_headers = size, kind, pax
    return member.tobuf(tarfile.PAX_FORMAT if pax else tarfile.GNU_FORMAT)


def extension(kind, data):
    return header(size=len(data), kind=kind) + data + bytes(-len(data) % 512)


ARCHIVES = {
    "a huge pax header": lambda: header(comment="x" * 16 * MIB),
    "a pax header that is slow to parse": lambda: extension(tarfile.XHDTYPE, b"1" * 30_000) + header(),
    "a long name": lambda: header("x" * 16 * MIB),
    "a long link": lambda: extension(tarfile.GNUTYPE_LONGLINK, b"x" * 16 * MIB) + header(),
    "a chain of headers": lambda: extension(tarfile.GNUTYPE_LONGNAME, b"name") * 100 + header(),
    "a global header": lambda: extension(tarfile.XGLTYPE, b"6 a=b\n") + header(),
    "a negative size": lambda: header(size=-1),
    "a negative header": lambda: header(size=-1024, kind=tarfile.XHDTYPE) + bytes(16 * MIB),
    "a false size": lambda: header(size=16 * MIB, **{"GNU.sparse.realsize": "0"}) + bytes(16 * MIB),
    "an old sparse file": lambda: header(kind=tarfile.GNUTYPE_SPARSE),
    "a sparse file": lambda: header(**{"GNU.sparse.map": "0,0", "GNU.sparse.realsize": str(16 * MIB)}),
    "a bomb": lambda: header(size=17 * GIB) + bytes(16 * MIB),
    "a deep path": lambda: header("a/" * 500 + "file"),
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_past_a_limit_is_refused_before_it_costs_anything(kind, tmp_path):
    archive, folder = tmp_path / "archive", tmp_path / "folder"
    archive.write_bytes(gzip.compress(ARCHIVES[kind]() + bytes(1024), compresslevel=1))
    folder.mkdir()
    tracemalloc.start()
    try:
        # From Python 3.14, tarfile itself refuses a negative size.
        why = r"too long|not a plain file|more than there is room|invalid offset"
        with pytest.raises((ValueError, tarfile.ReadError), match=why):
            unpack(archive, folder)
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()
    assert not any(read_files(folder).values())


def test_folders_count_as_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("modelstage_vllm.warm_cache.archive._MAX_ENTRIES", 100)
    deep = b"".join(header(f"{number}/" * 60 + "file") for number in range(2))
    (tmp_path / "archive").write_bytes(gzip.compress(deep + bytes(1024)))
    (tmp_path / "folder").mkdir()
    with pytest.raises(ValueError, match="more than there is room"):
        unpack(tmp_path / "archive", tmp_path / "folder")


def test_the_long_names_and_large_files_of_kernel_caches_are_within_the_limits(tmp_path):
    files = {"/".join(["é" * 127] * 6): b"x", "empty": b"", "large": os.urandom(3 * MIB + 1), "last": b"y"}
    pack(write_files(files, tmp_path / "cache"), tmp_path / "archive")
    (tmp_path / "folder").mkdir()
    unpack(tmp_path / "archive", tmp_path / "folder")
    assert read_files(tmp_path / "folder") == files
