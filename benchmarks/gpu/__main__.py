"""Checks a device against the CPU, times it, and prints a Markdown table. It ends within 10 minutes.

The exit status is 0 if nothing failed, 1 if something did, and 2 if the device or the folder cannot be used.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.table import Row, line, markdown
from greenroom.errors import BadInputError
from greenroom.system.child import Child

_SHARED_MEMORY = Path("/dev/shm")
# A 12B model and its 8-bit copy.
_WANTED_BYTES = 40e9


def run(parts, device, folder, is_small):
    """Yields each part's name with each of its rows.

    The parts run in another process, which is replaced after an error: one bad kernel spoils CUDA for a whole process.
    """
    worker, deadline = None, time.monotonic()
    try:
        for part in parts:
            deadline += part.seconds
            worker = worker or Child("benchmarks.gpu.worker")
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                worker.send(part=part, device=device, folder=scratch, is_small=is_small, deadline=deadline)
                try:
                    while "row" in (answer := _next_answer(worker, deadline)):
                        yield part.name, Row(*answer["row"])
                except BaseException:
                    worker.close()  # Before its folder goes.
                    raise
                if "error" in answer:
                    worker.close()
                    worker = None
                    yield part.name, Row(f"`{part.function}`", answer["error"], outcome="failed")
    finally:
        if worker:
            worker.close()


def _next_answer(worker, deadline):
    if not worker.poll(max(0, deadline - time.monotonic())):
        return {"error": "it ran out of time"}
    answer = worker.receive() or {"error": f"its process ended with status {worker.process.wait()}"}
    if "refusal" in answer:
        raise BadInputError(answer["refusal"])
    return answer


def _default_folder():
    """Shared memory if it has room, so that no disk is timed."""
    folders = [folder for folder in (_SHARED_MEMORY, Path(tempfile.gettempdir())) if folder.is_dir()]
    return max(folders, key=lambda folder: min(shutil.disk_usage(folder).free, _WANTED_BYTES))


def main(arguments=None, parts=PARTS):
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__)
    parser.add_argument(
        "--device", default="cuda", help="cuda, cuda:N or cpu; the default is $DEVICE, or cuda"
    )
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the script itself")
    parser.add_argument("--folder", type=Path, default=_default_folder(), help="where the models are written")
    options = parser.parse_args(arguments)
    if not options.folder.is_dir():
        parser.error(f"there is no folder {options.folder}")
    began, rows = time.monotonic(), []
    try:
        for name, row in run(parts, options.device, options.folder, options.small):
            rows.append((name, row))
            print(f"{time.monotonic() - began:3.0f} s", line([name, *row]), file=sys.stderr)
    except BadInputError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    outcomes = [row.outcome for _, row in rows]
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("passed", "failed", "not run"))
    print(f"\n{markdown(rows)}\n\n{counts}, in {time.monotonic() - began:.0f} s.")
    return int("failed" in outcomes)


if __name__ == "__main__":
    # Without the clean-up, tens of GB would stay in shared memory.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
