"""Filling a node cache from inside the test's process, and looking at what it holds."""

import asyncio
import contextlib
import os

from modelstage.pieces.cache import NodeCache
from modelstage.pieces.filler import fill
from modelstage.status.progress import Progress
from modelstage.stores.factory import open_store
from testbed import faults
from testbed.evidence import flipped, sealed
from testbed.pieces import pieces_of


def opened(root, size=None):
    """Always with a size, since the default would depend on how full this machine's disk is."""
    return contextlib.closing(NodeCache(root, size or 1 << 30, 10))


def shards_of(staged):
    return [pieces_of(staged, path) for path in staged.manifest.shards]


def fill_cache(root, staged, size=None):
    """As head start does it."""

    async def run(cache):
        manifest, pieces = staged.manifest, (p for each in shards_of(staged) for p in each if cache.takes(p))
        async with open_store(manifest.location, manifest.connection, 30, Progress()) as store:
            await fill(store, cache, pieces, lambda _: None)

    with opened(root, size) as cache:
        cache.admit(shards_of(staged))
        asyncio.run(run(cache))
    return staged


def piece_files(root, staged):
    return [root / "format-1" / p.identity / p.cached_name for each in shards_of(staged) for p in each]


def cached_share(root, staged, files):
    """How much of the weights it has. What it has must be right."""
    found = total = 0
    with opened(root) as cache:
        for path in staged.manifest.shards:
            for piece in pieces_of(staged, path):
                total += piece.size
                if cache.has(piece):
                    assert cache.read(piece) == files[path][piece.offset : piece.end], piece.name
                    found += piece.size
    return found / total


def bytes_on_volume(root):
    """A file with several links counts once."""
    return sum({found.st_ino: found.st_blocks * 512 for found in map(os.lstat, root.rglob("*"))}.values())


def copy_files(root, name="*"):
    """The pieces of small files, headers and manifests."""
    return sorted(root.glob(f"format-1/*.*/*-{name}.*.piece"))


def with_one_tensor_changed(files, path, offset):
    """Another version, with its own digest list."""
    return sealed(files | {path: flipped(files[path], offset)})


def forge(root, piece):
    """Zeros in its place, with the right trailer."""
    with opened(root) as cache:
        cache.discard(piece)
        claim = cache.claim(piece)
        claim.write(bytes(piece.size))
        claim.seal()


def reads_weights(request):
    """By the streamer or by our own client, which fills a cache where there is no digest list."""
    return faults.reads(".safetensors")(request) and bool(request.range and request.range[0])


def stale_answer(data):
    """A gateway that ignores If-Match answers a ranged read from this earlier version of the object."""

    def fault(exchange):
        first, last = exchange.request.range
        headers = {"ETag": '"earlier"', "Content-Range": f"bytes {first}-{last}/{len(data)}"}
        faults.answer(206, data[first : last + 1], headers)(exchange)

    return fault


def flip(path, offset=0):
    path.write_bytes(flipped(path.read_bytes(), offset))
