import subprocess
import sys

from greenroom.system.processes import Process

_STUBBORN = (
    "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(60)"
)


def test_a_process_is_stopped_even_if_it_ignores_sigterm_but_never_in_anothers_place():
    with subprocess.Popen(
        [sys.executable, "-c", _STUBBORN], stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        child.stdout.readline()
        process = Process.of(child.pid)

        for difference in ({"started": process.started - 100}, {"boot": "the one before"}):
            earlier_with_the_same_id = process.model_copy(update=difference)
            assert not earlier_with_the_same_id.is_alive()
            earlier_with_the_same_id.stop_group(0.2)
            assert process.is_alive()

        process.stop_group(0.5)
        assert not process.is_alive()
