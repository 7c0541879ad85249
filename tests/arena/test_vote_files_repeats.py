import hashlib
import random

import pytest

from greenroom.arena import vote_files
from greenroom.arena.battles import Battle, add_battles
from greenroom.arena.scoreboard import count_battles
from greenroom.arena.vote_files import import_battles
from greenroom.errors import BadInputError, TransientError
from tests.support.records import deployed

pytestmark = pytest.mark.usefixtures("either_database")

A, B = "org-a_v1,org-b_v1", "org-b_v1,org-a_v1"


@pytest.fixture
def count(registry, tmp_path):
    for name in "ab":
        deployed(registry, f"org/{name}")

    def imported(rows, name="votes.csv"):
        (tmp_path / name).write_text("\n".join(["winner,loser", *rows]))
        return import_battles(registry, tmp_path / name).counted

    return imported


def test_a_file_that_grows_at_either_end_counts_each_row_once(registry, count):
    chance, rows = random.Random(1), []
    for _ in range(12):
        more = chance.choices([A, B], k=chance.randrange(not rows, 5))
        rows = chance.choice([rows + more, more + rows])
        assert count(rows) == len(more)
    assert count_battles(registry) == len(rows)


def test_a_later_download_is_known_by_its_rows_and_a_chance_likeness_is_not(count):
    rows = random.Random(2).choices([A, B], k=100)
    assert [count(rows[:80]), count(rows, "votes (1).csv"), count(rows, "copy.csv")] == [80, 20, 0]
    assert [count([A, A], "monday.csv"), count([A, A, B], "tuesday.csv")] == [2, 3]


def test_a_file_that_is_written_anew_counts_whole(count):
    assert [count([A, B, A]), count([A, A, B, B])] == [3, 4]


def test_a_file_that_the_first_release_imported_may_grow_too(registry, count):
    digest = hashlib.sha256(b"org-a_v1 org-b_v1 None None\n" * 2).hexdigest()[:16]
    add_battles(registry, [Battle("org-a_v1", "org-b_v1", f"file-{digest}-{index}") for index in range(2)])
    assert [count([A, A, B]), count([A, A, B, A])] == [1, 1]


def test_an_import_that_was_cut_off_is_finished_by_the_next(registry, count, monkeypatch):
    def once(*arguments, **options):
        if count_battles(registry):
            raise TransientError("The registry is away.")
        return add_battles(*arguments, **options)

    with monkeypatch.context() as faulty:
        faulty.setattr(vote_files, "_BATCH_BYTES", 2 * vote_files._ROW_BYTES)
        faulty.setattr(vote_files, "add_battles", once)
        with pytest.raises(TransientError):
            count([A, B, A, B, A])
    assert (count([A, B, A, B, A, A]), count_battles(registry)) == (4, 6)


def test_files_that_were_joined_count_only_the_rows_between_them(count):
    first, second = (random.Random(seed).choices([A, B], k=300) for seed in (3, 4))
    assert [count(first, "may.csv"), count(second, "june.csv")] == [300, 300]
    assert count([A, *first, B, B, *second, A], "year.csv") == 4


@pytest.mark.parametrize("kept", [slice(1, None), slice(None, -1), slice(150, None)])
def test_a_part_of_an_earlier_file_is_refused(registry, count, kept):
    rows = random.Random(5).choices([A, B], k=300)
    deployed(registry, "org/c")
    count(rows)
    with pytest.raises(BadInputError, match=r"some of the battles that were imported from .*votes\.csv"):
        count([*rows[kept], "org-a_v1,org-c_v1"], "edited.csv")
    assert count_battles(registry) == 300
