"""Runs that are killed, services that die, and a machine that boots again."""

import json
import os
import signal
import sys
from contextlib import closing

import pytest

from tests.support.platform import Platform
from tests.support.soak import plan, soak

pytestmark = pytest.mark.slow

# The real command, which is killed from within as soon as it logs a line that starts as its first argument does.
_DYING = """
import logging, os, signal, sys
from greenroom.cli.main import main
last_words, make_record = sys.argv.pop(1), logging.getLogRecordFactory()
def make_record_or_die(*arguments, **options):
    record = make_record(*arguments, **options)
    if record.getMessage().startswith(last_words):
        os.killpg(0, signal.SIGKILL)
    return record
logging.setLogRecordFactory(make_record_or_die)
main()
"""

# The status and the verdict that it leaves, by its last words.
ENDINGS = {
    "preflight: done": ("failed", None),
    "Quantizing on": ("failed", None),
    "The service is ready": ("failed", None),
    "stress: started": ("failed", None),
    "score: started": ("failed", None),
    "profile: started": ("failed", None),
    "verdict: started": ("deployed", "ship"),
}


@pytest.fixture(scope="module")
def platform(tmp_path_factory, hub_server, tiny_judge):
    platform = Platform(tmp_path_factory.mktemp("faults"), HF_ENDPOINT=hub_server.url)
    with closing(platform), platform.one_server():
        platform.configure_small(tiny_judge, slots=2, max_live_services=8)
        yield platform


@pytest.fixture(scope="module")
def after_kills(platform, hub_server, model_files, quick_flags):
    """The record of a command that was first killed at each stage."""
    hub_server.push("faults/killed", model_files)
    arguments = ["submit", "faults/killed", *quick_flags]
    for last_words in ENDINGS:
        command = platform.start(*arguments, command=[sys.executable, "-c", _DYING, last_words])
        _, stderr = command.communicate(timeout=300)
        assert command.returncode == -signal.SIGKILL, stderr
        assert "Waiting for one of the target's slots" not in stderr

    hub_server.served.clear()
    return platform.json(*arguments)


def test_sigkill_at_each_stage_and_then_the_same_command_again(platform, after_kills, hub):
    assert (after_kills["submission_id"], after_kills["verdict"]) == ("faults-killed_v8", "ship")
    assert hub.bytes_served("faults/killed", ".safetensors") < 20_000
    killed = [platform.registry().get(f"faults-killed_v{version}") for version in range(1, 8)]
    assert [(record.status, record.verdict) for record in killed] == list(ENDINGS.values())
    assert all("killed" in record.error for record in killed[:-1])
    assert platform.strays() == []


def test_a_service_that_dies_during_scoring_never_ships(platform, hub, model_files, quick_flags):
    hub.push("faults/dying", model_files)
    command = platform.start("submit", "faults/dying", *quick_flags, "--json")
    assert any("stress: started" in line for line in command.stderr)
    [service] = platform.processes("/faults-dying_v1/")
    assert any("score: started" in line for line in command.stderr)
    service.kill()

    record = json.loads(command.communicate(timeout=300)[0])
    assert (command.returncode, record["verdict"]) == (4, "inconclusive")
    assert "has stopped answering" in record["error"]
    platform.reap()
    assert (platform.registry().get("faults-dying_v1").status, platform.strays()) == ("inactive", [])


def test_after_a_reboot_a_stale_process_id_harms_no_one(platform, after_kills):
    """The service is gone, and its id now belongs to this test's process."""
    submission_id = after_kills["submission_id"]
    for service in platform.processes("greenroom.serving"):
        service.kill()
    identity = platform.home / "run" / submission_id / "service.process"
    started = json.loads(identity.read_text())
    started["process"] |= {"pid": os.getpid(), "boot": "the one before"}
    identity.write_text(json.dumps(started))

    assert "activate" in platform.run("chat", submission_id, "Hi", status=1).stderr
    assert platform.json("activate", submission_id)["status"] == "deployed"
    assert platform.run("chat", submission_id, "Hi").stdout.strip()


def test_a_short_soak(platform, hub, model_files, quick_flags):
    attempts = plan(hub, model_files, count=4, seed=13)
    assert {attempt.victim for attempt in attempts} == {None, "run", "child"}
    assert any(attempt.hub_error for attempt in attempts)
    endings = soak(platform, hub, attempts, quick_flags, at_once=4)
    assert endings["deployed", "ship"] > 0
