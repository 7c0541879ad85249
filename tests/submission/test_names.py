import random
import re

import pytest

from greenroom.submission import names


def test_the_reference_systems_names_are_reproduced(golden):
    for case in golden["names"]:
        submission_id = names.submission_id(case["model_repo"], case["version"])
        assert submission_id == case["submission_id"]
        assert names.service_name(submission_id) == case["service"]
    record = golden["record"]
    assert names.model_group(record["model_repo"]) == record["model_group"]
    assert names.model_size(record["model_num_parameters"]) == record["model_size"]


def test_the_readmes_model():
    assert names.submission_id("HuggingFaceTB/SmolLM2-135M-Instruct", 1) == "huggingfacetb-smollm2-1_47351_v1"


@pytest.mark.parametrize(
    ("parameters", "size"),
    [(134_515_008, "135M"), (999_400_000, "999M"), (999_600_000, "1B"), (7_600_000_000, "8B")],
)
def test_model_size(parameters, size):
    assert names.model_size(parameters) == size


def test_a_mended_name_is_not_another_repos_plain_name():
    mended = names.service_name(names.submission_id("01-ai/Yi", 1))
    assert mended.startswith("m01-ai-yi-v1")
    assert mended != names.service_name(names.submission_id("m01-ai/Yi", 1))


def test_every_service_name_is_one_that_kubernetes_takes():
    rng, owners = random.Random(0), {}
    for _ in range(2000):
        repo = "/".join("".join(rng.choices("aZ09_.-é", k=rng.randint(1, 30))) for _ in range(2))
        submission_id = names.submission_id(repo, rng.choice([1, 10, 12345]))
        name = names.service_name(submission_id, "a-long-namespace")
        assert re.fullmatch(r"[a-z][a-z0-9-]*[a-z0-9]", name)
        assert len(f"{name}-profiler") + len("a-long-namespace") <= 52
        assert len(names.slug(repo)) <= 29
        assert owners.setdefault(name, submission_id) == submission_id
