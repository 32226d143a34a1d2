"""Whatever befalls a run, no write happens twice or unapproved, and the run can be resumed to its end.

A seed decides a program (support/random_programs.py) and its fate: when it crashes or is cancelled, which
writes go wrong, what a person decides, and what is deployed between one stretch of the run and the next.

    FANJOIN_SEEDS=10000 pytest tests/kernel/replay/test_exactly_once.py     # the first 10,000 seeds
    FANJOIN_SEEDS=417:418 pytest tests/kernel/replay/test_exactly_once.py   # seed 417 alone
"""

import asyncio
import os
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from itertools import count
from random import Random

from fanjoin import Budget, JournalError, Kernel, OutcomeUnknown, ToolError
from fanjoin.adapters import FunctionModel
from fanjoin.bench import in_virtual_time
from support.journals import Notebook
from support.random_programs import A_DAY, SHARED, Release, draw_program, reply_to, tools_of
from support.sampling import sample_or_whole

MISHAPS = [TimeoutError, ConnectionResetError, OutcomeUnknown, KeyError]
FAULTS = 6
STRETCHES = 100


@sample_or_whole
def test_no_write_is_repeated_or_unapproved_and_every_run_ends(whole):
    chosen = os.environ.get("FANJOIN_SEEDS", "1000" if whole else "70")
    for seed in range(*map(int, chosen.split(":"))):
        world = World(seed)
        try:
            in_virtual_time(world.see_the_run_through())
        except Exception as error:
            error.add_note("\n".join([f"FANJOIN_SEEDS={seed}:{seed + 1}", *world.story]))
            raise


class World:
    """All that outlasts the processes of one run. It notes as `wrongs` what should never happen."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.program, self.delegated = draw_program(random)
        self.journal = Notebook(delay=random.choice([0, 0, 0.25]))
        self.person = Person(random)
        self.approver = random.choice([None, None, self.decide_in_place])
        self.release, self.has_deploys = Release(), random.random() < 0.5
        self._last_to_store = self.release
        self.story, self.wrongs = [f"{self.program}, delegating {self.delegated}"], []
        self._numbers, self._stored = count(), ""
        self._effects, self._calls, self._heard = defaultdict(list), Counter(), {}

    async def see_the_run_through(self):
        decisions, faults = None, self.random.randint(0, FAULTS)
        for _ in range(STRETCHES):
            fault = nullcontext
            if faults and self.random.random() < 0.8:
                fault, faults = self.random.choice([self.crash, self.crash, self.cancellation]), faults - 1
            result = await self.stretch(decisions, fault)
            if result and result.status != "paused":
                break
            if result:  # otherwise the decisions may not have been stored, and are sent again
                decisions = self.person.decide_on(result.pending)
                self.story.append(f"paused on {result.pending}, and got {decisions}")
            if self.has_deploys and not self.has_finished():
                self.release = Release(*(each + (self.random.random() < 0.4) for each in self.release))
                self.story.append(f"deployed {self.release}")
        assert result.status == "finished", result.reason

        # A crash just before the end loses nothing, so the answer is found again without a single call.
        self.journal, calls = self.journal.cut("r", -1), self._calls.copy()
        self.story.append("crashed before the last entry")
        again = await self.stretch(None, nullcontext)
        assert (again.answer, self._calls) == (result.answer, calls)

    async def stretch(self, decisions, fault):
        """One process's turn at the run. It has no result if the fault strikes."""
        self._stored = "".join(self.journal.lines.get("r", ()))
        kernel = Kernel(
            lambda run, _: self.program(run, "r", ""),
            model=FunctionModel(self.reply),
            tools=tools_of(self.release),
            journal=self.journal,
            approver=self.approver,
            budget=Budget(seconds=None),
        )
        self._running = running = asyncio.create_task(
            kernel.resume("r", context=self, **decisions)
            if decisions
            else kernel.run("?", run_id="r", context=self)
        )
        with fault():
            await asyncio.wait([running], timeout=A_DAY)
        assert running.done(), "the run hangs"
        for orphan in asyncio.all_tasks() - {asyncio.current_task()}:
            orphan.cancel()  # a child of `gather` that sleeps does not outlive its process
        error = None if running.cancelled() else running.exception()
        assert not self.wrongs
        if "".join(self.journal.lines.get("r", ())) != self._stored:
            self._last_to_store = self.release
        elif type(error) is JournalError and is_ambiguous(self._last_to_store, self.release):
            self.release, self.has_deploys = self._last_to_store, False
            self.story.append(f"rolled back, as {error}")
            return None
        return None if running.cancelled() or isinstance(error, Crash) else running.result()

    def has_finished(self):
        """A fault may strike after the end is stored."""
        return any('"status":"finished"' in line for line in self.journal.lines.get("r", ()))

    # Faults

    @contextmanager
    def crash(self):
        """The journal takes so many more entries. The process dies with the last, or on sending the next."""
        room, is_sudden = int(self.random.expovariate(1 / 8)), self.random.random() < 0.5
        claim = self.journal.claim

        async def doomed_claim(run_id, **options):
            lease = await claim(run_id, **options)
            append = lease.append

            async def append_what_fits(entries, status):
                nonlocal room
                await append(entries[: max(room, 0)], status)
                room -= len(entries)
                if room < is_sudden:
                    self.story.append(f"crashed after {len(self.journal.lines[run_id])} entries")
                    raise Crash

            lease.append = append_what_fits
            return lease

        self.journal.claim = doomed_claim
        yield
        del self.journal.claim

    @contextmanager
    def cancellation(self):
        """The run is cancelled after so many turns of the event loop, which has no public hook for this."""
        loop, turns, fatal = asyncio.get_running_loop(), count(), int(self.random.expovariate(1 / 100))
        run_once = loop._run_once

        def counted_turn():
            if next(turns) == fatal and self._running.cancel():
                self.story.append(f"cancelled in turn {fatal}")
            run_once()

        loop._run_once = counted_turn
        yield
        del loop._run_once

    # What the run reaches

    def fresh(self, kind):
        self._calls[kind] += 1
        return f"{kind}{next(self._numbers)}x"

    async def take_time(self):
        await asyncio.sleep(self.random.choice([0, 0, 0.5, 1, 1, 2]))  # round numbers, so that there are ties

    async def reply(self, request):
        for part in reply_to(request, self):
            await self.take_time()
            yield part

    async def decide_in_place(self, pending, context):
        await self.take_time()
        return self.person.decide(pending) if self.random.random() < 0.8 else None

    async def act(self, ctx, tool, **args):
        """Take effect, unless the call is refused. Then the answer may be lost."""
        await self.take_time()
        if self.random.random() < 0.1:
            raise ToolError("refused")
        self.story.append(f"{tool}({args}) took effect at {ctx.path}")
        self.check_effect(ctx, tool, args)
        await self.take_time()
        if self.random.random() < 0.2:
            raise self.random.choice(MISHAPS)("no answer")
        if tool != "ping" and self.random.random() < 0.03:
            await asyncio.sleep(A_DAY)  # until the kernel's own timeout
        return self.fresh("receipt")

    # What must hold

    def check_effect(self, ctx, tool, args):
        if tool == "pay" and (ctx.path, args) not in self.person.approved:
            self.wrongs.append(f"{tool}({args}) was not approved")
        # Only a write is known by its arguments. Any number of pings may be alike, each under its own key.
        name = ctx.idempotency_key if (tool, args["name"]) == ("ping", SHARED) else args["name"]
        effects = self._effects[tool, name]
        effects.append((ctx.idempotency_key, args))
        if effects[-1] != effects[0] or len(effects) > 1 + self.person.repeats[ctx.path]:
            self.wrongs.append(f"{tool}({args}) was repeated")

    def hear(self, at, value):
        """A place that was given a `fresh` value gets it again if it was stored, and no other place does."""
        if value.endswith("x") and self.release == Release():
            if (before := self._heard.get(at, value)) != value and before in self._stored:
                self.wrongs.append(f"{at} had {before}, and now has {value}")
            self._heard[at] = value
            if len(places := [place for place, each in self._heard.items() if each == value]) > 1:
                self.wrongs.append(f"{value} went to {places}")
        return value


def is_ambiguous(old, new):
    """Whether a resume may be refused after this deploy. It must store nothing, and a rollback must mend it.

    Nothing tells whether a model call with no record is an old one reworded, or a new one put before it.
    And reworded calls in sibling tasks are known only by their order, which an added call may shift.
    """
    is_reworded = old._replace(added_calls=0, lookalikes=0) != new._replace(added_calls=0, lookalikes=0)
    adds_calls = new.added_calls and not old.added_calls
    return (new.lookalikes and not old.lookalikes) or (adds_calls and is_reworded)


class Crash(JournalError):
    """To the kernel, a dead process is a journal that takes nothing more."""


class Person:
    """Approves, edits or denies at random, and stands by each decision."""

    def __init__(self, random):
        self._random, self._decisions = random, {}
        self.approved = []
        """Each path, with the arguments that it may have."""
        self.repeats = Counter()
        """How often each path may run again after an unknown outcome."""

    def decide(self, pending):
        if pending.id not in self._decisions:
            may_edit = (pending.tool, pending.reason) == ("pay", "approval")
            edit = {"amount": 7} if may_edit and self._random.random() < 0.3 else {}
            is_approved = self._random.random() < 0.75
            self._decisions[pending.id] = is_approved and (edit or True)
            if is_approved and pending.reason == "unknown":
                self.repeats[pending.path] += 1
            elif is_approved:
                self.approved.append((pending.path, pending.args | edit))
        return self._decisions[pending.id]

    def decide_on(self, pending):
        """The options for `resume`. Some calls are left for a later pause."""
        chosen = self._random.sample(pending, self._random.choice([1, len(pending), len(pending)]))
        decisions = {each.id: self.decide(each) for each in chosen}
        return {
            "approve": {id: {} if each is True else each for id, each in decisions.items() if each},
            "deny": [id for id, each in decisions.items() if not each],
        }
