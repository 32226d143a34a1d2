"""One run as a page or a picture."""

from collections.abc import Iterable, Sequence

from fanjoin.bench.pages.picture import run_picture
from fanjoin.bench.pages.run import run_page
from fanjoin.kernel.trace.reading import Source, Trace, read_traces


def view(trace: Source | Trace | Iterable[Source], *, run_id: str | None = None, svg: bool = False) -> str:
    """Give a self-contained page of HTML, to be saved as UTF-8.

    Args:
        trace: A result, its trace, or a file or folder of traces.
        run_id: Which of several to show, or how its id begins. By default, the slowest.
        svg: Give only the timeline, as a picture.
    """
    return (run_picture if svg else run_page)(choose(read_traces(trace), run_id))


def choose(traces: Sequence[Trace], run_id: str | None) -> Trace:
    if run_id is None:
        return max(traces, key=lambda trace: trace.seconds)
    # Of a run that was saved again after it was resumed, the last trace is the whole.
    found = {trace.run_id: trace for trace in traces if trace.run_id.startswith(run_id)}
    if run_id in found:
        return found[run_id]
    if len(found) != 1:
        raise ValueError(f"{len(found) or 'no'} runs have an id that begins with {run_id!r}")
    return next(iter(found.values()))
