from greenroom.pipeline.lifecycle.reaper import reap
from greenroom.settings import Settings
from greenroom.targets import logs
from greenroom.targets.factory import open_target


def test_a_log_is_rotated_under_its_writer_and_only_the_oldest_part_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MOST_BYTES", 10)
    log = tmp_path / "worker.log"
    with log.open("ab", buffering=0) as writer:
        for number in range(11):
            writer.write(f"line {number:x}\n".encode())
            logs.rotate_if_large(log)
    assert {file.name: file.read_text().split()[1::2] for file in tmp_path.iterdir()} == {
        "worker.log": ["a"],
        "worker.log.1": ["8", "9"],
        "worker.log.2": ["6", "7"],
        "worker.log.3": ["4", "5"],
    }


def test_the_reaper_rotates_every_log_and_a_services_last_words_stay_in_view(registry, home, monkeypatch):
    monkeypatch.setattr(logs, "MOST_BYTES", 10)
    paths = [home / name for name in ("logs/worker.log", "logs/m_v1.log", "prefect/server.log")]
    for log in paths:
        log.parent.mkdir(exist_ok=True)
        log.write_text("Out of memory.\n")
    reap(registry, Settings())
    assert [log.stat().st_size for log in paths] == [0, 0, 0]
    assert open_target(Settings()).service_log("m_v1") == "Out of memory.\n"
