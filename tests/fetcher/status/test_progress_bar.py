"""What a terminal shows of a load."""

import asyncio

from modelstage.status.progress import Progress
from modelstage.status.progress_bar import draw_progress_bar
from modelstage.system.sizes import MIB
from modelstage.system.tasks import cancel


def test_the_bar_follows_the_load_and_then_leaves_the_terminal_to_vllm(capsys):
    async def main():
        progress = Progress()
        drawing = asyncio.create_task(draw_progress_bar(progress))
        with progress.loading("0", 1, 4 * MIB):
            progress.delivered(MIB)
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.3)
        await cancel(drawing)

    asyncio.run(main())
    _, first, *_, warming, last = capsys.readouterr().err.split("\r\x1b[K")
    assert first.startswith(f"loading [{'#' * 6}{'-' * 18}] 1.0 MiB of 4.0 MiB")
    assert (warming, last) == ("", "")
