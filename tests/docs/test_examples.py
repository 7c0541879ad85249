"""The manual's examples, run as they are written, outside the checkout and on Greenroom from its wheel.

The stand-in Hub has tiny models under the names that they use.
"""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from greenroom.serving.spec import DEFAULT_REWARD_MODEL
from greenroom.settings.evaluation import DEFAULT_JUDGE, EvaluationPolicy
from tests.docs.pages import PAGES, blocks, commands
from tests.support.hub import files_of
from tests.support.platform import FOR_RANDOM_WEIGHTS, Platform
from tests.support.requirements import ROOT, program

pytestmark = pytest.mark.slow

FIRST, SECOND = (f"huggingfacetb-smollm2-1_47351_v{version}" for version in (1, 2))
# These need servers, more models or votes. Each has tests of its own.
OTHER_PAGES = ("cluster.md", "storage.md")
OTHER_VERBS = ("up", "gateway", "serve", "choose", "rollout", "reward")
# The fixture submits the README's model twice, and the second stands for the first day's fine-tune.
ALREADY_RUN = ("submit",)
URL = "http://127.0.0.1:8000"
CHAMPION_URL = "http://127.0.0.1:8080/models/champion"


@pytest.fixture(scope="module")
def platform(tmp_path_factory, from_wheel, hub_server, tiny_model, tiny_reward_model, tiny_judge):
    # With many more end tokens, all candidates for a reply would now and then be empty.
    short_replies = {"generation_config.json": json.dumps({"eos_token_id": list(range(344, 384))}).encode()}
    for repo, files in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": files_of(tiny_model) | short_replies,
        "our-org/chat-model": files_of(tiny_model),
        DEFAULT_REWARD_MODEL: files_of(tiny_reward_model),
        EvaluationPolicy().preference_judge: files_of(tiny_reward_model),
        DEFAULT_JUDGE: files_of(tiny_judge),
    }.items():
        hub_server.push(repo, files)
    folder = tmp_path_factory.mktemp("manual")
    (folder / "deployments").symlink_to(ROOT / "deployments")
    (folder / "votes.csv").write_text(f"winner,loser\n{FIRST},{SECOND}\n")
    (folder / "platform.yaml").write_text("arena: {min_battles: 1}\n")
    (folder / "checks.yaml").write_text("- assert: {type: not-contains, value: Crumbs}\n")
    (folder / "replies.jsonl").write_text('{"context": "Hello", "reply": "Hello to you"}\n')
    chats = [{"messages": [{"role": "user", "content": f"Question {number}"}]} for number in range(20)]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    hub = {"HF_ENDPOINT": hub_server.url, "HF_HOME": str(folder / "huggingface")}
    platform = Platform(folder, [from_wheel / "bin" / "greenroom"], PYTHONPATH=str(from_wheel), **hub)
    with closing(platform), platform.one_server():
        platform.configure(evaluation={"gates": FOR_RANDOM_WEIGHTS["gates"]})
        platform.run(*commands(PAGES[0])[0])
        platform.url = platform.json("resubmit", FIRST)["service_url"]
        yield platform


def test_the_readmes_command_ships(platform):
    assert platform.registry().get(FIRST).verdict == "ship"


def test_the_routes_examples(platform):
    page = ROOT / "docs" / "http-api.md"
    program("curl")
    curl, python = (blocks(page, language)[0].replace(URL, platform.url) for language in ("sh", "python"))
    curl = curl.replace(CHAMPION_URL, platform.url)
    assert "Is the bread ready?" in json.loads(subprocess.check_output(curl, shell=True))["model_input"]
    assert (
        subprocess.check_output([sys.executable, "-c", f"{python}print(reply.model)"], text=True)
        == f"{SECOND}\n"
    )


def test_the_commands(platform):
    names = {
        "ID": FIRST,
        "our-org-chat_v1": FIRST,
        "our-org-story_v2": SECOND,
        "local-my-fine-tune_v1": SECOND,
    }
    names |= {URL: platform.url, "MODEL": "our-org/chat-model"}
    examples = [found for page in PAGES if page.name not in OTHER_PAGES for found in commands(page)]
    examples = [arguments for arguments in examples if arguments[0] not in OTHER_VERBS + ALREADY_RUN]
    for arguments in sorted(examples, key=lambda arguments: arguments[0] == "teardown"):
        if arguments[0] == "teardown":
            for blend in ("blend_v1", "reward-blend_v1"):
                platform.run("teardown", blend)
        assert platform.run(*(names.get(argument, argument) for argument in arguments)).stdout, arguments
    assert platform.registry().get(FIRST).status == "torndown"
