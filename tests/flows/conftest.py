import json

import pytest

from tests.support.hub import files_of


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
    weights = model_files["model.safetensors"]
    return lambda number: model_files | {"model.safetensors": weights[:-2] + bytes([number]) + weights[-1:]}
