import asyncio
import os
import shutil
import socket
import sys
from pathlib import Path

import httpx
import pytest

from fanjoin import Budget, Compiler, Kernel, ModelError, ReAct
from fanjoin.adapters import local_model
from fanjoin.adapters.local import weights
from fanjoin.cli.options import strategies, toolkits
from support import real_time

pytestmark = real_time


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub that holds the files put into it."""
    files = []

    def download(repo, file):
        (tmp_path / file).write_text("{}")
        return str(tmp_path / file)

    monkeypatch.setattr(weights.hub, "cached_assets_path", lambda *_, **__: tmp_path)
    monkeypatch.setattr(weights.hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(weights.hub, "list_repo_files", lambda _: files)
    monkeypatch.setattr(weights.hub, "hf_hub_download", download)
    return files


def test_a_repository_s_usual_quantisation_is_chosen_and_remembered(hub):
    hub += [
        "m-f16.gguf",
        "mmproj-Q4_K_M.gguf",
        "m-Q8_0.gguf",
        "m-Q4_K_M.gguf",
        "m-Q4_K_M-00001-of-00002.gguf",
    ]
    assert weights.find_weights("owner/m").name == "m-Q4_K_M.gguf"
    assert weights.find_weights("owner/m/m-Q8_0.gguf").name == "m-Q8_0.gguf"
    hub.clear()
    assert weights.find_weights("owner/m").name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("source", "files", "cause"),
    [
        ("models/missing.gguf", [], "neither a .gguf file here nor a hub repository"),
        (__file__, [], "is not a GGUF file"),
        ("owner/m", ["README.md"], "has no GGUF file"),
        (
            "owner/m",
            ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
            "only SmolLM2",
        ),
    ],
    ids=["missing", "wrong file", "empty", "other family"],
)
def test_weights_that_cannot_be_had_are_refused_with_the_cause(hub, source, files, cause):
    hub += files
    with pytest.raises(ModelError, match=cause):
        weights.find_weights(source)


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, weights.__name__, None)
    with pytest.raises(ModelError, match=r"fanjoin\[local\]"):
        await local_model().__aenter__()


async def test_a_broken_file_stops_the_server_with_its_reason(tmp_path):
    (tmp_path / "broken.gguf").write_bytes(b"GGUF and then nonsense")
    with pytest.raises(ModelError, match=r"the local server did not start on .*broken\.gguf: ."):
        await local_model(str(tmp_path / "broken.gguf")).__aenter__()


@pytest.fixture(params=["llama-server", "xllamacpp"])
def backend(request, monkeypatch):
    if request.param == "xllamacpp":
        folders = [each for each in os.get_exec_path() if not Path(each, "llama-server").exists()]
        monkeypatch.setenv("PATH", os.pathsep.join(folders))
    elif not shutil.which("llama-server"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama-server is not on PATH")


@pytest.mark.alone
@pytest.mark.slow
async def test_the_real_model_plans_and_acts_and_its_server_stops(backend):
    toolkit = toolkits.built_in()
    question = "What are the capitals of Norway, Peru and Japan?"
    async with (
        local_model() as model,
        Kernel(Compiler(examples=toolkit.examples), model=model, tools=toolkit.tools) as kernel,
    ):
        compiled = await kernel.run(question)
        reacted = await kernel.run(question, planner=ReAct(protocol="text", examples=toolkit.examples))
        address = httpx.URL(repr(model).split(" at ")[1].rstrip(")"))

    # Greedy text differs between builds, so nothing here depends on the exact words.
    assert {"Oslo", "Lima", "Tokyo"} <= {task.value for task in compiled.tasks}
    assert (compiled.status, bool(compiled.answer)) == ("finished", True)
    assert compiled.tasks[0].ended < compiled.trace["model_calls"][0]["ended"]
    assert (reacted.status != "failed", reacted.tasks[0].value) == (True, "Oslo")
    with pytest.raises(ConnectionRefusedError):
        await asyncio.to_thread(socket.create_connection, (address.host, address.port))


@pytest.mark.alone
@pytest.mark.slow
async def test_every_strategy_ends_with_a_true_status_on_the_real_model():
    toolkit = toolkits.built_in()
    async with local_model() as model:
        model.max_tokens = 200
        for name in strategies.NAMED:
            kernel = Kernel(strategies.choose(name, "text", toolkit), model=model, tools=toolkit.tools)
            result = await kernel.run("What is the capital of Norway?", budget=Budget(model_calls=12))
            print(name, result.status, result.usage.model_calls, repr(result.answer), result.reason)
            assert result.usage.output_tokens > 0
            assert "HTTP" not in (result.reason or "")
            assert (result.answer is None) == (result.status != "finished")
