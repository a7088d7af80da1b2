"""Filling a node cache from inside the test's process, and looking at what it holds."""

import asyncio
import contextlib

from modelstage.pieces.cache import NodeCache
from modelstage.pieces.head_start import fill
from modelstage.pieces.layout import cut
from modelstage.status.progress import Progress
from modelstage.stores.factory import open_store
from testbed.evidence import flipped


def opened(root, size=None):
    """Always with a size, since the default would depend on how full this machine's disk is."""
    return contextlib.closing(NodeCache(root, size or 1 << 30, 10))


def shards_of(staged):
    return [cut(staged, path) for path in staged.manifest.shards]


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
    return [root / "format-1" / piece.identity / piece.name for each in shards_of(staged) for piece in each]


def cached_share(root, staged, files):
    """How much of the weights it has. What it has must be right."""
    found = total = 0
    with opened(root) as cache:
        for path in staged.manifest.shards:
            for piece in cut(staged, path):
                total += piece.size
                if cache.has(piece):
                    assert cache.read(piece) == files[path][piece.offset : piece.end], piece.name
                    found += piece.size
    return found / total


def copy_files(root, name="*"):
    """The pieces of small files, headers and manifests."""
    return sorted(root.glob(f"format-1/*.*/*-{name}.*.piece"))


def flip(path, offset=0):
    path.write_bytes(flipped(path.read_bytes(), offset))
