"""Pausing a run, and resuming it.

Python cannot store a coroutine, so a run is never saved and loaded. It is stopped, and later executed again
from its first line. What it had asked for by then is answered from its journal, and is not done again.

Recording. Each model call, task, step and branch has a path, which is made from its place among the nested
planners and from what it asks for. A planner that does the same again gets the same paths. As things
happen, entries for their paths go to the journal in that order. A call that may not be repeated gets one
before it starts, too: if no outcome follows, the call is "in doubt", and only a person may run it again.

Pausing (`pausing/`). A task that needs approval waits, and the rest of the run goes on. Once no call is at
work and only approvals are left, the supervisor halts the run. The journal is sealed first, so the
cancellations that follow count as nobody's outcome. A crash leaves a journal of the same kind. A kernel
without a journal gathers the entries all the same, and stores them in memory if the run pauses.

Replaying (here). A resumed run gets a `ReplayExecutor`, whose tasks and replies look up their paths:

  - With a recorded outcome, they wait for its turn and end with it. `Replay` gives out the turns one by one,
    in the journal's order, and lets the run react to each. So a planner that acts on whatever comes first
    does what it did before.
  - Without one, they go on as their live base classes do. But the run is not live yet: no tool or model is
    called, and nothing is stored, until every recorded path has been asked for. A program that no longer
    fits its journal has then changed nothing. It "diverges", and gets a `JournalError`.

A task that has ended is not executed again, so nothing asks for the calls that were made within it. Those
are restored to the result as they are. Entries that a faithful replay may never ask for, such as those of a
cancelled call, are marked as optional. Time spent replaying or waiting for a decision is charged to no
budget, and all that was spent before is charged again.
"""
