"""An archive stays within its folder and its share of the disk, with tarfile's data filter or without."""

import gzip
import os
import tarfile
import threading

import pytest

from modelstage.system.sizes import GIB, MIB
from modelstage_vllm.warm_cache.folder import pack, unpack
from testbed.checkpoints import read_files, write_files


@pytest.fixture(autouse=True, params=["data filter", "Debian 12"])
def _python(request, monkeypatch):
    if request.param == "Debian 12":
        monkeypatch.delattr(tarfile, "data_filter", raising=False)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder"


@pytest.fixture
def archive_of(tmp_path):
    def archive_of(name="file", **attributes):
        member = tarfile.TarInfo(name)
        for attribute, value in attributes.items():
            setattr(member, attribute, value)
        (tmp_path / "archive").write_bytes(gzip.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(1024)))
        return tmp_path / "archive"

    return archive_of


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../outside", tarfile.REGTYPE),
        ("{root}/outside", tarfile.REGTYPE),
        ("a/../../outside", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_an_archive_cannot_reach_outside_its_folder(name, kind, archive_of, folder, tmp_path):
    with pytest.raises(ValueError, match="not a plain file inside"):
        unpack(archive_of(name.format(root=tmp_path), type=kind, linkname=str(tmp_path)), folder)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["archive", "folder"]


def test_a_file_past_the_limit_is_refused_before_it_is_written(archive_of, folder):
    with pytest.raises(ValueError, match="more than there is room"):
        unpack(archive_of(size=17 * GIB), folder)
    assert read_files(folder) == {}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_file_keeps_its_time_and_stays_executable_but_is_closed_to_others(archive_of, folder):
    unpack(archive_of(mode=0o6777, mtime=1234), folder)
    found = (folder / "file").stat()
    assert (found.st_mode & 0o7777, found.st_mtime) == (0o750, 1234)


def test_unpacking_stops_when_it_is_called_off(archive_of, folder):
    (stop := threading.Event()).set()
    with pytest.raises(TimeoutError):
        unpack(archive_of(), folder, stop)
    assert read_files(folder) == {}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_long_names_and_large_files_of_kernel_caches_travel(folder, tmp_path):
    files = {"/".join(["é" * 127] * 6): b"x", "empty": b"", "large": os.urandom(3 * MIB + 1), "last": b"y"}
    pack(write_files(files, tmp_path / "cache"), tmp_path / "archive")
    unpack(tmp_path / "archive", folder)
    assert read_files(folder) == files
