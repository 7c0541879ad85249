"""15 minutes of steady traffic to `champion`, through 10 seeded kills with promotions and rollbacks between.

    .venv/bin/python -m benchmarks.champion_soak [--seed N] [--minutes N]

While the gateway and one of the two champions are up, only requests in flight at a kill may fail. All must come
back with no command but `up`, and every artifact that shipped must be whole after the clock has moved a year.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.champion_soak import check_artifacts_after_a_year, plan, soak
from tests.support.tiny_models import make_chat_model, make_classifier, make_lenient_judge
from tests.support.up import Up

MODELS = 5


def ship_models(up: Up) -> None:
    up.configure_small(make_lenient_judge(up.folder / "judge"))
    flags = ["--set", f"reward_model={make_classifier(up.folder / 'reward')}"]
    flags += ["--set", "generation_params={best_of: 2, max_output_tokens: 8}"]
    models = [make_chat_model(up.folder / f"model-{number}", seed=number) for number in range(MODELS)]
    names = [up.json("submit", model, *flags)["submission_id"] for model in models]
    up.run("pin", names[-1])
    for name in names[1:3]:
        up.run("promote", name, "--force")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=15)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, closing(Up(Path(folder))) as up:
        up.come_up()
        ship_models(up)
        requests, kills = soak(up, plan(options.seed), 60 * options.minutes)
        statuses = check_artifacts_after_a_year(up)

    times = [request.ended - request.sent for request in requests if request.answered_by]
    print(
        f"{len(times)} of {len(requests)} requests answered in {requests[-1].ended - requests[0].sent:.0f} s"
    )
    print(f"  median {statistics.median(times):.2f} s, slowest {max(times):.1f} s")
    for kill in kills:
        failed = sum(
            not r.answered_by and r.sent <= kill.servable and r.ended >= kill.began for r in requests
        )
        print(
            f"  {kill.victim:18} with a {kill.change:9} {failed:4} failed, "
            f"no one to answer for {kill.servable - kill.at:4.1f} s, all back in {kill.recovered - kill.at:4.1f} s"
        )
    print(f"After a year, all {statuses.total()} artifacts that shipped are whole: {dict(statuses)}")


if __name__ == "__main__":
    main()
