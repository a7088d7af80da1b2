"""Which adapter makes room for another, and which never does."""

import asyncio

import pytest

from modelstage import ModelstageError
from modelstage_vllm.adapters.on_demand import MAX_ADAPTERS, Space


class Disk:
    """A space of 100 bytes, and what has been let go of."""

    def __init__(self, folder, wait=0.0):
        self.folder, self.busy, self.released = folder, set(), []
        self.space = Space(folder, 100, lambda slot: slot.name in self.busy, self._release, wait=wait)

    async def _release(self, slot):
        await asyncio.sleep(0)
        assert slot.path.is_dir()
        self.released.append(slot.name)

    async def put(self, name, size):
        slot = await self.space.reserve(name, size)
        slot.path.mkdir()
        (slot.path / "weights").write_bytes(bytes(size))
        assert sum(path.stat().st_size for path in self.folder.glob("*/weights")) <= 100
        return slot


def test_the_longest_idle_go_and_no_more_than_needed(tmp_path):
    async def main():
        first, *_ = [await disk.put(name, 25) for name in "abcd"]
        first.used_at += 100
        disk.busy = {"b"}
        await disk.put("e", 40)

    disk = Disk(tmp_path)
    asyncio.run(main())
    assert (disk.released, list(disk.space.places)) == (["c", "d"], ["a", "b", "e"])


def test_nothing_goes_in_vain_where_busy_adapters_leave_too_little(tmp_path):
    disk = Disk(tmp_path)
    disk.busy = {"a"}
    asyncio.run(disk.put("a", 60))
    asyncio.run(disk.put("b", 30))
    with pytest.raises(ModelstageError, match="no room for the adapter 'c'"):
        asyncio.run(disk.put("c", 50))
    assert (disk.released, list(disk.space.places)) == ([], ["a", "b"])


@pytest.mark.parametrize(("name", "size"), [("b", 60), ("a", 10)], ids=["for room", "for its name"])
def test_a_busy_adapter_is_waited_for(tmp_path, name, size):
    async def main():
        first = await disk.put("a", 60)
        second = asyncio.create_task(disk.put(name, size))
        await asyncio.sleep(0.3)
        assert (second.done(), disk.released) == (False, [])
        disk.busy.clear()
        assert (await second).path != first.path

    disk = Disk(tmp_path, wait=60)
    disk.busy = {"a"}
    asyncio.run(main())
    assert disk.released == ["a"]


def test_many_at_once_stay_within_the_limit(tmp_path):
    async def main():
        await asyncio.gather(*(disk.put(str(number), 30) for number in range(20)))

    disk = Disk(tmp_path)
    asyncio.run(main())
    assert (len(disk.released), len(list(tmp_path.iterdir()))) == (17, 3)


def test_their_number_is_bounded_too(tmp_path):
    async def main():
        (await disk.space.reserve("first", 0)).path.mkdir()
        for number in range(MAX_ADAPTERS):
            await disk.space.reserve(str(number), 0)

    disk = Disk(tmp_path)
    asyncio.run(main())
    assert disk.released == ["first"]
