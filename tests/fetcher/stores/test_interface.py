"""What every store promises. A new store joins by adding itself to the `place` fixture."""

import asyncio
import os
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from modelstage import ModelstageError, Reason
from modelstage.options import Options
from modelstage.staging.listing import list_tree
from modelstage.status.progress import Progress
from modelstage.stores.factory import connection_for, open_store
from modelstage.stores.interface import KeyTaken
from modelstage.stores.location import Location
from modelstage.stores.sources import parse_source
from modelstage.system.sizes import MIB
from testbed.checkpoints import write_files

DATA = random.Random(0).randbytes(5 * MIB + 3)


@dataclass
class Place:
    """A folder in a store, which the test changes behind the store's back."""

    location: Location
    upload: object
    delete: object

    def use(self, work):
        """Runs `await work(s)`, where `s` has the open store, its progress and the listed objects."""

        async def main():
            progress, connection = Progress(), connection_for(self.location, Options())
            async with open_store(self.location, connection, 5, progress) as store:
                listing = await list_tree(store, self.location.prefix, lambda _: None)
                return await work(
                    SimpleNamespace(store=store, progress=progress, listing=listing, **listing.objects)
                )

        return asyncio.run(main())

    def listing(self):
        return self.use(lambda s: asyncio.sleep(0, s.listing))


@pytest.fixture(params=["s3", "folder"])
def place(request, tmp_path, setenv):
    if request.param == "folder":
        root = tmp_path / "root"
        return Place(
            parse_source(root), lambda files: write_files(files, root), lambda p: (root / p).unlink()
        )
    bucket = request.getfixturevalue("bucket")
    setenv(bucket.store.env)
    location = parse_source(bucket.uri("root"))
    return Place(location, lambda files: bucket.upload(files, "root"), lambda p: bucket.delete(f"root/{p}"))


def test_a_listing_has_every_object_with_its_key_and_size(place):
    files = {"a": b"1", "empty": b"", "sub/deep/b": b"22", "sp ace/100%20é+#?": b"333"}
    place.upload(files)
    listing = place.listing()
    expected = {path: (place.location.prefix + path, len(data)) for path, data in files.items()}
    assert {path: (stored.key, stored.size) for path, stored in listing.objects.items()} == expected
    assert listing.folders == {"sub/", "sub/deep/", "sp ace/"}
    assert listing == place.listing()


def test_a_missing_folder_is_empty(place):
    assert place.listing().objects == {}


def test_a_long_listing_is_whole(place):
    place.upload(files := {f"f{number:04}": b"x" for number in range(1010)})
    assert list(place.listing().objects) == list(files)


def test_a_peek_shows_one_level(place):
    place.upload({"a": b"1", "sub/b": b"2"})
    prefix = place.location.prefix
    assert sorted(place.use(lambda s: s.store.peek(prefix))) == [f"{prefix}a", f"{prefix}sub/"]


@pytest.mark.parametrize(
    ("start", "end"), [(0, None), (7, 19), (MIB, None), (1, 4 * MIB + 1), (9, 9), (9, 4)]
)
def test_a_read_gives_exactly_its_range_and_is_counted(place, start, end):
    async def read(s):
        return await s.store.read(s.data, start, end), s.progress.snapshot().fetch_bytes

    place.upload({"data": DATA})
    assert place.use(read) == (DATA[start:end], len(DATA[start:end]))


@pytest.mark.parametrize("use", ["read", "probe"])
@pytest.mark.parametrize("change", ["rewritten", "shortened", "deleted"])
def test_an_object_that_changed_since_it_was_listed_is_refused_with_its_uri(place, use, change):
    async def work(s):
        if change == "deleted":
            place.delete("a")
        else:
            await asyncio.sleep(0.02)  # A file system's clock moves in ticks.
            place.upload({"a": b"other" if change == "rewritten" else b"fir"})
        await getattr(s.store, use)(s.a)

    place.upload({"a": b"first"})
    with pytest.raises(ModelstageError) as caught:
        place.use(work)
    assert (caught.value.reason, caught.value.facts["uri"]) == (Reason.SOURCE_CHANGED, f"{place.location}/a")


def test_a_probe_shows_an_object_that_was_written_again_as_it_was(place):
    async def work(s):
        before = [(await s.store.probe(s.a)).modified for _ in range(2)]
        times = os.stat(path) if (path := place.location.path and place.location.path / "a") else None
        await asyncio.sleep(1.1)  # S3 gives its times in seconds.
        place.upload({"a": b"same"})
        if times:
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        return *before, (await s.store.probe(s.a)).modified

    place.upload({"a": b"same"})
    first, second, third = place.use(work)
    assert first == second != third


def test_what_is_written_replaces_what_was_there_and_leaves_nothing_else(place, tmp_path):
    for data in (b"first", DATA):
        (tmp_path / "upload").write_bytes(data)
        place.use(lambda s: s.store.write(f"{place.location.prefix}new", tmp_path / "upload"))
        assert place.use(lambda s: s.store.read(s.new)) == data
    assert list(place.listing().objects) == ["new"]


def test_a_put_replaces_an_object_only_when_asked_to(place):
    def put(data, **how):
        place.use(lambda s: s.store.put(f"{place.location.prefix}new", memoryview(data), **how))
        return place.use(lambda s: s.store.read(s.new))

    assert put(b"first") == b"first"
    with pytest.raises(KeyTaken):
        put(b"second")
    assert put(b"third", replace=True) == b"third"


def test_a_buffer_is_filled_from_where_it_is_asked(place):
    place.upload({"data": DATA})
    buffer = bytearray(3 * MIB)
    place.use(lambda s: s.store.read_into(s.data, memoryview(buffer), 7))
    assert buffer == DATA[7 : 7 + 3 * MIB]


def test_the_streamer_reads_what_the_store_lists(place, setenv):
    from runai_model_streamer import FileChunks, FileStreamer
    from runai_model_streamer.s3_utils.s3_utils import S3Credentials

    async def work(s):
        with s.store.streamer_access() as access:
            setenv({name: value for name, value in access.variables.items() if value is not None})
            with FileStreamer() as streamer:
                chunks = FileChunks(0, access.root + s.data.key, [5], [MIB])
                streamer.stream_files([chunks], S3Credentials(**access.credentials))
                return [chunk[2].numpy().tobytes() for chunk in streamer.get_chunks()]

    place.upload({"data": DATA})
    assert place.use(work) == [DATA[5 : 5 + MIB]]
