"""The window's places, against a model that knows who has each page."""

import mmap
import os
import random

import pytest

from modelstage.streaming.window import Window, in_pages

PAGE = mmap.PAGESIZE


@pytest.fixture
def window_for():
    made = []
    yield lambda sizes: made.append(Window(sizes)) or made[-1]
    for window in made:
        os.close(window.descriptor)


def test_each_piece_gets_the_lowest_place_that_is_free_and_large_enough(window_for):
    for seed in range(100):
        chance = random.Random(seed)
        sizes = [
            chance.choice([1, PAGE, PAGE + 1, 3 * PAGE, 16 * PAGE]) for _ in range(chance.randint(1, 30))
        ]
        window, places = window_for(sizes), {}
        pages = bytearray(window.length // PAGE)
        for piece in chance.choices(range(len(sizes)), k=300):
            count = in_pages(sizes[piece]) // PAGE
            if piece in places:
                window.give_back(address := places.pop(piece), sizes[piece])
            else:
                address = places[piece] = window.take(sizes[piece])
                assert address == PAGE * pages.index(bytes(count)), seed
            pages[address // PAGE : address // PAGE + count] = [piece in places] * count
        for piece, address in places.items():
            window.give_back(address, sizes[piece])
        assert window.take(window.length) == 0, seed


def test_freeing_the_unused_pages_leaves_the_pieces_that_still_have_a_place(window_for):
    window = window_for([size := 2 * PAGE + 1] * 8)
    addresses = [window.take(size) for _ in range(8)]
    assert os.fstat(window.descriptor).st_blocks == 0
    for address in addresses:
        window.view(address, size)[:] = b"x" * size
    for address in addresses[::2]:
        window.give_back(address, size)
    window.free_unused_pages()
    assert os.fstat(window.descriptor).st_blocks * 512 == 4 * in_pages(size)
    assert [window.view(address, size) for address in addresses[1::2]] == [b"x" * size] * 4


def test_places_that_are_taken_together_lie_side_by_side_and_pass_over_small_holes():
    window = Window([PAGE] * 16, run=4 * PAGE)
    assert [window.take(PAGE) // PAGE for _ in range(12)] == list(range(12))
    for page in (0, 2, 3, 5, 6, 7, 8):
        window.give_back(page * PAGE, PAGE)
    assert [window.take(PAGE) // PAGE for _ in range(6)] == [5, 6, 7, 8, 12, 13]
    os.close(window.descriptor)


def test_a_sample_that_is_far_smaller_than_a_run_finds_places():
    window = Window([1, 1], run=100 * PAGE + 1)
    assert [window.take(1), window.take(1)] == [0, PAGE]
    os.close(window.descriptor)
