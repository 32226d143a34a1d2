import asyncio

from fanjoin.cli.batch.progress import BatchProgress


async def test_without_a_terminal_a_line_gives_the_rate_and_time_left(capsys):
    progress = BatchProgress(2000, earlier=1000)
    async with progress.shown():
        await asyncio.sleep(15)
        progress.counts.update(finished=39, failed=1)
        await asyncio.sleep(10)
    assert capsys.readouterr().err == (
        "fanjoin: 1,000/2,000\nfanjoin: 1,040/2,000, 1 failed, 120.0/min, 0:08:00 left\n"
    )
