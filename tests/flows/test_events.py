from unittest.mock import Mock

from click.testing import CliRunner

from greenroom.cli.commands.records import list_command
from greenroom.flows.runtime import events
from greenroom.storage.records.record import Run
from greenroom.storage.records.results import ChampionOutcome, Decision
from tests.support.records import deployed


def test_the_verdicts_event_and_the_list_say_how_it_did_against_the_champion(registry, monkeypatch):
    monkeypatch.setattr(events, "emit_event", emit := Mock())
    against = {"champion": "org-old_v1", "outcome": "better", "reason": "Its loss is lower."}
    record = deployed(
        registry, decision=Decision(verdict="ship", gates=(), against_champion=ChampionOutcome(**against))
    )
    events.publish(record.with_run("verdict", Run(flow_run_id="run")), record)

    assert emit.call_args.args == ("greenroom.submission.verdict.ship",)
    assert emit.call_args.kwargs["payload"]["champion_comparison"] == against
    assert CliRunner().invoke(list_command).output.splitlines()[1].split()[2:4] == ["ship", "better"]
