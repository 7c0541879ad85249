from greenroom.cli.console import print_rows
from greenroom.evaluation.measures import SWEEP
from tests.support.scores import sweep_of


def test_a_narrow_terminal_wraps_the_notes_and_leaves_the_table_whole(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "60")
    print_rows(SWEEP.rows(sweep_of(client_bound=True)))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines[:4]] == ["failed", "0/4", "0/4", "0/4"]
    assert 50 < max(map(len, lines[4:])) <= 60
