"""Pausing a run, and resuming it.

Python cannot store a coroutine, so a run is never saved and loaded. It is stopped, and later executed again
from its first line. What it had asked for by then is answered from its journal, and is not done again.

Recording. Each model call, task, step and branch has a path, which says where it stands among the nested
planners. As things happen, entries for their paths go to the journal in that order. A call that may not be
repeated gets one before it starts, too: if no outcome follows, the call is "in doubt", and only a person may
run it again.

Pausing (`pausing/`). A task that needs approval waits, and the rest of the run goes on. Once no call is at
work and only approvals are left, the supervisor halts the run. The journal is sealed first, so the
cancellations that follow count as nobody's outcome. A crash leaves a journal of the same kind. A kernel
without a journal gathers the entries all the same, and stores them in memory if the run pauses.

Replaying (here). `ReplayNamer` gives each call of a resumed run its recorded path, even if a deploy has
changed its prompt. `ReplayExecutor` then makes tasks and replies that look their paths up:

  - With a recorded outcome, they wait for its turn and end with it. `Replay` gives out the turns one by one,
    in the journal's order, and lets the run react to each. So a planner that acts on whatever comes first
    does what it did before.
  - Without one, they go on as their live base classes do, but wait until the run is live.

The run goes live once it has come to every recorded effect, that is every started call other than a read,
and to every request for approval that has not been denied. Until then nothing is stored, and nothing that
may have an effect is called. If the run can get no further, its new model calls, reads and steps are let
through, since a deploy may have added them. If that does not help, or an effect has other arguments now, the
program "diverges": it gets a `JournalError`, and has changed nothing. Any other record may be left out.

A task that has ended is not executed again, so nothing asks for the calls that were made within it. Those
are restored to the result as they are. Entries that a faithful replay may never ask for, such as those of a
cancelled call, are marked as optional. Time spent replaying or waiting for a decision is charged to no
budget, and all that was spent before is charged again.
"""
