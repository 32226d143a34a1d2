import json
import re
import shutil

import pytest
from typer.testing import CliRunner

from fanjoin.bench.tuning import forecast, tuner
from fanjoin.cli import app
from support import real_time
from support.command import FANJOIN, execute
from support.provider import provider
from support.traces import FORMAT_1

GOAL = "--rate 1 --p95 12"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forecast, "_MOST_RUNS", 20)
    shutil.copy(FORMAT_1, "run.json")
    return tmp_path


def fanjoin(arguments, **options):
    return CliRunner().invoke(app, arguments.split(), catch_exceptions=False, **options)


@real_time
async def test_what_run_prints_can_be_viewed(folder):
    async with provider('1. calculate("6 * 7")', "Final Answer: 42") as (url, _):
        ran = await execute(*FANJOIN, "run", "6 times 7?", "--model", "openai:m", "--base-url", url, "--json")
    assert fanjoin("view -", input=ran.out).stdout == "trace.html\n"
    assert '1. calculate("6 * 7")' in (folder / "trace.html").read_text(encoding="utf-8")


def test_view_writes_a_page_beside_the_trace_or_a_picture(folder):
    assert (fanjoin("view run.json").stdout, fanjoin("view run.json -o a.svg").stdout) == (
        "run.html\n",
        "a.svg\n",
    )
    assert (folder / "run.html").read_text(encoding="utf-8").startswith("<!doctype html>")
    assert (folder / "a.svg").read_text(encoding="utf-8").startswith("<svg")


def test_view_says_which_of_several_runs_it_shows():
    shutil.copy(FORMAT_1, "again.json")
    assert "showing the slowest of 2 runs" in fanjoin("view .").stderr


def test_tune_gives_each_class_of_a_mix(folder, monkeypatch):
    monkeypatch.setattr(forecast, "_MOST_RUNS", 5)
    monkeypatch.setattr(tuner, "_LOADS", ())
    shutil.copy(FORMAT_1, "a,b.json")
    mix = "--class chat:traces=a,b.json,traces=run.json,rate=0.1,p95=30,priority=1"
    outcome = fanjoin(f"tune {mix} --class batch:traces=run.json --concurrency 1 --html t.html")
    assert re.search(r"chat +1 +0.1 +0.10 .* 30 s, met\nbatch +0 +batch +0\.\d+ ", outcome.stdout)
    assert (outcome.exit_code, "from 3 runs" in outcome.stdout) == (0, True)
    assert "batch: runs a second" in (folder / "t.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_tune_ends_with_limits_to_paste(folder):
    outcome = fanjoin(
        f"tune run.json {GOAL} --rpm 1,000 --tool-quota wait:concurrency=40,rpm=9000 --html t.html"
    )
    assert outcome.exit_code == 0
    assert outcome.stdout.splitlines()[-1].startswith("Limits(concurrency=")
    assert outcome.stdout.endswith("rpm=1000)\n")
    assert "wait:rpm" in (folder / "t.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_tune_exits_with_1_when_a_workload_s_goal_is_out_of_reach():
    outcome = fanjoin(f"tune --workload two-lookups {GOAL} --rpm 100 --json")
    report = json.loads(outcome.stdout)
    assert (outcome.exit_code, report["reachable"], report["limits"]) == (1, False, None)
    assert (report["simulated"], report["binding"], report["uses"][0]["needed"]) == (
        True,
        "rpm",
        pytest.approx(120),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("view absent.json", "cannot read absent.json"),
        ("view run.json -o run.json", "a name for traces"),
        ("view run.json -o absent/a.html", "there is no folder absent"),
        ("view run.json -o .", "cannot write to ."),
        ("view run.json --run-id x", "no runs have an id"),
        (f"tune {GOAL}", "give either saved traces or a --workload"),
        (f"tune run.json {GOAL} --workload chain", "give either"),
        (f"tune {GOAL} --workload chains", "must be one of"),
        (f"tune run.json {GOAL} --planner react", "--planner needs --workload"),
        (f"tune run.json {GOAL} --rpm 0", "rpm must be a whole number"),
        (f"tune run.json {GOAL} --tool-quota wait=8", "takes such as search:"),
        (f"tune run.json {GOAL} --tool-quota wait:tpm=8", "must be one of"),
        (f"tune run.json {GOAL} --html run.json", "a name for traces"),
        ("tune run.json --rate 1", "give --rate and --p95, or a --class"),
        ("tune run.json --class a:traces=run.json,rate=1", "each class has its own traces"),
        ("tune --class run.json", "--class takes such as chat:"),
        ("tune --class a:rate=1", "--class a: give either traces, or a workload"),
        ("tune --class a:traces=run.json,rat=1", "--class a: each setting must be one of"),
        ("tune --class a:traces=run.json,priority=high", "priority must be a whole number"),
        ("tune --class a:traces=absent.json,rate=1", "--class a: cannot read absent.json"),
        ("tune --class a:workload=chain --class a:workload=chain", "two classes are named 'a'"),
    ],
)
def test_bad_input_gets_one_line_and_costs_no_trace(folder, arguments, message):
    outcome = fanjoin(arguments)
    assert (outcome.exit_code, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert message in outcome.stderr
    assert (folder / "run.json").read_bytes() == FORMAT_1.read_bytes()
