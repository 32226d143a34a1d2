"""Each way of installing works outside the checkout, and adds one name to site-packages."""

import json
import sys

import pytest

from support import REPOSITORY, real_time
from support.command import execute
from support.provider import provider

pytestmark = [real_time, pytest.mark.slow]


async def succeed(*command, **options):
    code, out, err = await execute(*command, **options)
    assert code == 0, err
    return out


@pytest.mark.parametrize("way", ["wheel", "git URL"])
async def test_fanjoin_installs_and_runs(way, tmp_path):
    source = f"git+{REPOSITORY.as_uri()}"
    if way == "wheel":  # built from a source distribution, so that is tested too
        await succeed(sys.executable, "-m", "build", "--outdir", tmp_path, REPOSITORY)
        (source,) = tmp_path.glob("*.whl")
    await succeed(sys.executable, "-m", "venv", tmp_path / "env")
    await succeed(tmp_path / "env/bin/pip", "install", source)

    (record,) = tmp_path.glob("env/lib/*/site-packages/fanjoin-*.dist-info/RECORD")
    files = [line.split(",")[0] for line in record.read_text().splitlines()]
    assert {file.split("/")[0] for file in files} == {"fanjoin", record.parent.name, ".."}
    assert [file for file in files if file.startswith("..")] == ["../../../bin/fanjoin"]
    assert "fanjoin/py.typed" in files
    assert not [file for file in files if file.startswith(("fanjoin/bench/cases", "fanjoin/bench/peers"))]

    run = (tmp_path / "env/bin/fanjoin", "run", "What is 6 times 7?", "--json")
    async with provider('1. calculate("6 * 7")\n2. finish($1)') as (url, _):
        out = await succeed(*run, "--model", "openai:m", "--base-url", url, cwd=tmp_path)
    assert json.loads(out)["answer"] == 42
    code, _, err = await execute(*run, cwd=tmp_path)
    assert (code, "fanjoin[local]" in err) == (2, True)
