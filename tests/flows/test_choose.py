"""`greenroom choose`, on the embedded Prefect server. One choice is killed, and then run again."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import httpx
import pytest
from fastapi.testclient import TestClient

from greenroom.storage.registry.choices import list_choices
from greenroom.web.access import Tokens
from greenroom.web.gateway import create_app
from tests.support.hub import files_of
from tests.support.platform import Platform, eventually
from tests.support.tiny_models import make_chat_model

pytestmark = pytest.mark.slow

CHECKS = [{"description": "keeps it short", "assert": [{"type": "word-count", "value": {"max": 8}}]}]


@pytest.fixture(scope="module")
def platform(tmp_path_factory, hub_server, tiny_judge):
    platform = Platform(tmp_path_factory.mktemp("choosing"), HF_ENDPOINT=hub_server.url)
    with closing(platform), platform.one_server() as api_url:
        platform.prefect = httpx.Client(base_url=api_url, timeout=60)
        platform.configure_small(tiny_judge)
        yield platform


@pytest.fixture(scope="module")
def command(platform, hub_server, model_files, quick, tmp_path_factory):
    """Three checkpoints, of which one has no tokenizer."""
    checkpoints = {
        "checkpoint-1000": files_of(make_chat_model(tmp_path_factory.mktemp("other"), seed=5)),
        "checkpoint-200": model_files,
        "checkpoint-30": {name: data for name, data in model_files.items() if "tokenizer" not in name},
    }
    hub_server.push(
        "team/run",
        {f"{step}/{name}": data for step, files in checkpoints.items() for name, data in files.items()},
    )
    file = {"Models": ["team/run"], "profile": "none", "checks": CHECKS, **quick}
    (platform.folder / "choice.yaml").write_text("\ufeff" + json.dumps(file))
    varied = "generation_params.max_output_tokens=100,6,5"
    return ["choose", "-f", "choice.yaml", "--subfolder", "checkpoint-*", "--vary", varied]


@pytest.fixture(scope="module")
def chosen(platform, command):
    killed = platform.start(*command)
    eventually(lambda: any(choice.bits for choice in list_choices(platform.registry())))
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    (platform.before,) = list_choices(platform.registry())
    eventually(lambda: not platform.processes("judging.worker"), awaited="the killed run's judges to end")
    platform.judges = set()
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(platform.run, *command, "--json")
        while wait([again], 1).not_done:
            platform.judges.update(platform.processes("judging.worker"))
    ended = again.result()
    return json.loads(ended.stdout) | {"told": ended.stderr}


def test_the_winner_is_the_first_setting_that_passes_and_the_only_submission(platform, chosen):
    winner, outcomes = chosen["winner"], [each["outcome"] for each in chosen["candidates"]]
    (place,) = (place for place, outcome in enumerate(outcomes) if outcome == "winner")
    too_long, own, unranked = chosen["candidates"][place - 1 : place + 2]
    assert (winner["verdict"], winner["generation_params"]["max_output_tokens"]) == ("ship", 6)
    assert (own["subfolder"], own["settings"]) == (
        winner["subfolder"],
        {"generation_params.max_output_tokens": 6},
    )
    assert (too_long["outcome"], "keeps it short" in too_long["why"]) == ("broken", True)
    assert (unranked["outcome"], "No measure at hand" in unranked["why"]) == ("alike", True)
    assert (outcomes[:3], "tokenizer" in chosen["candidates"][0]["why"]) == (["broken"] * 3, True)
    (row,) = platform.run("list").stdout.splitlines()[1:]
    assert winner["subfolder"] in row
    assert platform.strays() == []


def test_the_race_and_the_winners_submission_load_the_judges_once(platform, chosen):
    assert len(platform.judges) == 1


def test_it_goes_on_from_what_the_killed_run_had_measured(platform, chosen):
    (choice,) = list_choices(platform.registry())
    ((key, bits),) = platform.before.bits.items()
    assert (choice.id, choice.bits[key][: len(bits)]) == (platform.before.id, bits)
    assert platform.prefect.get(f"/flow_runs/{platform.before.flow_run_id}").json()["state_type"] == "CRASHED"
    # One service for each checkpoint answers for all of its settings.
    assert chosen["told"].count("Starting checkpoint") <= 2


def test_prefects_artifacts_and_the_page_have_the_table_and_the_plot(platform, chosen):
    (choice,) = list_choices(platform.registry())
    table, plot = (
        platform.prefect.get(f"/artifacts/{choice.id}-{key}/latest").json() for key in ("table", "plot")
    )
    assert "| winner |" in table["data"]
    assert plot["data"].startswith("data:image/svg+xml")
    with TestClient(create_app(platform.registry(), Tokens()), base_url="http://127.0.0.1") as gateway:
        assert choice.id in gateway.get("/choices").text
        page = gateway.get(f"/choices/{choice.id}").text
        assert gateway.get("/choices/blocks").status_code == 404
    for shown in ("training step", "keeps it short", f"/submissions/{chosen['winner']['submission_id']}"):
        assert shown in page


def test_a_dry_run_lists_them_and_if_all_are_broken_the_status_is_3(platform, command, chosen):
    planned = platform.json(*command, "--dry-run")
    assert [each["outcome"] for each in planned["candidates"]] == ["broken"] * 3 + ["pending"] * 6
    assert (planned["estimate"]["builds"], planned["estimate"]["seconds"] > 0) == (2, True)
    told = platform.run("choose", "team/absent", "team/run", status=3).stdout
    assert "No candidate can be submitted" in told
    assert "Set subfolder to one of" in told
