"""Asking the Hub for the heads of what a watch covers."""

from huggingface_hub import HfApi

from greenroom.errors import BadInputError
from greenroom.hub.failures import explaining_hub_errors
from greenroom.hub.repo import head_commit
from greenroom.settings.hub import HubSettings
from greenroom.triggers.watches import DEFAULT_BRANCH, Watch


def heads(watch: Watch, hub: HubSettings) -> dict[str, str]:
    """The head commit of the watched branch, by repo."""
    if not watch.is_pattern:
        return {} if hub.is_mirror(watch.name) else {watch.name: head_commit(watch.name, watch.branch)}
    with explaining_hub_errors(watch.author):
        models = list(HfApi().list_models(author=watch.author, expand=["sha"]))
    found = {}
    for model in (model for model in models if watch.covers(model.id) and not hub.is_mirror(model.id)):
        try:
            is_listed = model.sha and watch.branch == DEFAULT_BRANCH
            found[model.id] = str(model.sha) if is_listed else head_commit(model.id, watch.branch)
        except BadInputError:
            continue  # Not every repo of an author has the branch.
    return found
