import json
from functools import partial

import pytest

from tests.support.hub import files_of
from tests.support.soak import with_other_weights


@pytest.fixture(scope="session")
def quick(tiny_reward_model):
    """Settings with which a tiny model answers at once."""
    return {
        "reward_model": str(tiny_reward_model),
        "generation_params": {"best_of": 2, "max_output_tokens": 8},
    }


@pytest.fixture(scope="session")
def quick_flags(quick):
    return [flag for key, value in quick.items() for flag in ("--set", f"{key}={json.dumps(value)}")]


@pytest.fixture(scope="session")
def model_files(tiny_model):
    return files_of(tiny_model)


@pytest.fixture(scope="session")
def other_weights(model_files):
    """Files of a model that no other test has packaged, for each number."""
    return partial(with_other_weights, model_files)
