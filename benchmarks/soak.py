"""50 submissions of a tiny model, 4 at a time, with seeded kills and Hub errors.

    .venv/bin/python -m benchmarks.soak [--seed N] [--submissions N]

It fails unless ids are unique, every record is true, and nothing is left behind.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support.hub import StandInHub, files_of
from tests.support.platform import Platform
from tests.support.soak import plan, soak
from tests.support.tiny_models import make_chat_model, make_classifier, make_lenient_judge

AT_ONCE = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--submissions", type=int, default=50)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, StandInHub() as hub:
        folder, began = Path(name), time.monotonic()
        attempts = plan(hub, files_of(make_chat_model(folder / "model")), options.submissions, options.seed)
        judge = make_lenient_judge(folder / "judge")
        flags = ["--set", f"reward_model={make_classifier(folder / 'reward')}"]
        flags += ["--set", "generation_params={best_of: 2, max_output_tokens: 8}"]
        with closing(Platform(folder, HF_ENDPOINT=hub.url)) as platform, platform.one_server():
            platform.configure_small(judge, slots=AT_ONCE)
            endings = soak(platform, hub, attempts, flags, AT_ONCE)

    kills, errors = sum(bool(a.victim) for a in attempts), sum(bool(a.hub_error) for a in attempts)
    print(f"{len(attempts)} submissions in {time.monotonic() - began:.0f} s")
    print(f"{kills} with a kill, {errors} with Hub errors; every record is true, and nothing is left")
    for (status, verdict), count in endings.most_common():
        print(f"  {count:3} {status} {verdict or ''}")


if __name__ == "__main__":
    main()
