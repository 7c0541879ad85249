import json
import threading

import pytest
from click.testing import CliRunner

from greenroom.cli.commands.maintenance import doctor_command as command
from greenroom.cli.doctor.checks import Check, run_checks
from greenroom.cli.hosting.connection import configured_url
from greenroom.settings import Settings
from greenroom.storage.registry.platform import LastSeen, note_blocks
from greenroom.storage.registry.registry import Registry

ME = {"name": "me", "orgs": [{"name": "vault", "roleInOrg": "write"}, {"name": "club", "roleInOrg": "read"}]}


@pytest.fixture
def doctor(hub, home, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    configured_url.cache_clear()
    hub.accounts |= {"hf_good": ME, "hf_reader": ME | {"auth": {"accessToken": {"role": "read"}}}}

    def run(**sections):
        if sections:
            note_blocks(Registry.open(), LastSeen(settings=Settings(**sections)))
        result = CliRunner().invoke(command, ["--json"])
        found = {line["name"]: f"{line['status']}: {line['detail']}" for line in json.loads(result.stdout)}
        assert result.exit_code == any(line.startswith("failed") for line in found.values())
        assert "sesame" not in result.output
        return found

    return run


def statuses(found):
    return {name: line.partition(":")[0] for name, line in found.items()}


def test_a_new_laptop_is_healthy(doctor):
    assert statuses(doctor()) == {"database": "ok", "blocks": "ok", "hub": "ok", "store": "ok"}


def test_s3_and_postgresql_are_tried_for_real_and_nothing_stays(doctor, bucket, postgres_url, monkeypatch):
    monkeypatch.setenv("GREENROOM_DATABASE_URL", postgres_url)
    found = doctor(store=bucket.section)
    assert found["store"].startswith(f"ok: s3://{bucket.name}/greenroom")
    assert found["database"].startswith("ok: postgresql://")
    assert bucket.keys() == []

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "sesame")
    found = doctor()
    assert "Check the AWS_* credentials" in found["store"]
    assert statuses(found) == {"database": "ok", "blocks": "ok", "hub": "ok", "store": "failed"}

    monkeypatch.setenv("GREENROOM_DATABASE_URL", f"{postgres_url}_absent")
    found = doctor()
    assert "createdb" in found["database"]
    assert statuses(found) == {
        "database": "failed",
        "blocks": "skipped",
        "hub": "skipped",
        "store": "skipped",
    }


@pytest.mark.parametrize(
    ("token", "namespace", "expected"),
    [
        ("hf_good", "Vault", "ok: The token is me's"),
        ("hf_sesame", None, "failed: The Hub does not take the token"),
        ("", "vault", "failed: Mirroring into vault needs a token"),
        ("hf_good", "club", "failed: me may not write in club"),
        ("hf_reader", "vault", "failed: The token can only read"),
    ],
)
def test_the_token_is_checked_for_what_it_must_do(doctor, monkeypatch, token, namespace, expected):
    monkeypatch.setenv("HF_TOKEN", token)
    assert doctor(hub={"mirror_namespace": namespace})["hub"].startswith(expected)


def test_a_check_that_hangs_or_crashes_stops_no_other():
    never = threading.Event()
    checks = [Check("a", never.wait, deadline=0.01), Check("b", lambda: 1 / 0), Check("c", lambda: "fine")]
    assert [outcome.status for outcome in run_checks(checks)] == ["failed", "failed", "ok"]
    never.set()
