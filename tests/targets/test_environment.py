import pytest

from greenroom.targets.children import environment_of

ORDINARY = [
    *("CUDA_VISIBLE_DEVICES", "HF_ENDPOINT", "LD_LIBRARY_PATH", "NCCL_DEBUG", "SSL_CERT_FILE"),
    *("TOKENIZERS_PARALLELISM", "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE"),
]
OF_A_JOB = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "PREFECT_API_KEY"]
OF_NO_CHILD = [
    *("GREENROOM_MANAGE_TOKEN", "GREENROOM_CHAT_TOKEN", "GREENROOM_WEBHOOK_SECRET", "GREENROOM_DATABASE_URL"),
    *("GREENROOM_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY", "GITHUB_TOKEN", "PGPASSWORD", "KUBECONFIG"),
    *("SSH_AUTH_SOCK", "PREFECT__FLOW_RUN_ID"),
]


@pytest.mark.parametrize(
    ("kind", "secrets"),
    [
        ("job", [*OF_A_JOB, "https_proxy"]),
        ("service", ["GREENROOM_REWARD_KEY", "https_proxy"]),
        ("engine", []),
    ],
)
def test_a_child_gets_the_secrets_that_it_uses_and_no_others(kind, secrets, monkeypatch, home):
    given = dict.fromkeys([*ORDINARY, *OF_A_JOB, *OF_NO_CHILD, "GREENROOM_REWARD_KEY"], "value")
    given |= dict.fromkeys(["REDIS_URL", "https_proxy"], "http://user:password@127.0.0.1:1")
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert environment_of(kind, home).keys() & given.keys() == {*ORDINARY, *secrets}
