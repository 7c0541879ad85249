import pytest

from greenroom.errors import BadInputError
from greenroom.pipeline.triggers.triage import watched_heads
from greenroom.pipeline.triggers.watches import Watch, Watchlist, list_watches, remove_watch, save_watch
from greenroom.settings.hub import HubSettings


def watch(name, **typed):
    return Watch.from_typed({"model_repo": name, **typed})


def test_the_most_exact_watch_applies():
    watches = [
        watch("team"),
        watch("team/chat-*"),
        watch("https://huggingface.co/team/chat-1"),
        watch("lab/rp-?"),
    ]
    repos = ["team/base", "Team/Chat-2", "team/chat-1", "lab/rp-12", "stranger/model"]
    found = [getattr(Watchlist(watches).watch_for(repo), "name", None) for repo in repos]
    assert found == ["team/*", "team/chat-*", "team/chat-1", None, "stranger/model"]


@pytest.mark.parametrize("name", ["*/chat", "/some/folder", "a/b/*", ""])
def test_what_cannot_be_polled_is_refused(name):
    with pytest.raises(BadInputError):
        watch(name)


def test_adding_again_replaces_and_removing_twice_is_refused(registry):
    save_watch(registry, watch("org/name"))
    save_watch(registry, watch("Org/Name", profile="none"))
    assert [entry.template.profile for entry in list_watches(registry)] == ["none"]
    remove_watch(registry, "org/name")
    with pytest.raises(BadInputError, match="is not watched"):
        remove_watch(registry, "org/name")


def test_polling_finds_the_heads_of_the_watched_branch(hub):
    main = {name: hub.push(f"polled/{name}", {"a": b"1"}) for name in ("chat-1", "chat-2", "base")}
    release = hub.push("polled/chat-2", {"a": b"2"}, branch="release")

    assert watched_heads(watch("polled/chat-*"), HubSettings()) == {
        f"polled/{n}": main[n] for n in ("chat-1", "chat-2")
    }
    assert watched_heads(watch("polled", revision="release"), HubSettings()) == {"polled/chat-2": release}
    assert watched_heads(watch("polled/base"), HubSettings()) == {"polled/base": main["base"]}
    assert watched_heads(watch("polled"), HubSettings(mirror_namespace="Polled")) == {}
