"""Which services stand behind a name. It is read for each request, so a promotion takes effect at once."""

from dataclasses import dataclass

from greenroom.errors import BadInputError
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry, select_by_id
from greenroom.registry.succession import champion_id
from greenroom.routing.errors import RouteError

CHAMPION = "champion"


@dataclass(frozen=True)
class Upstream:
    submission_id: str
    url: str


@dataclass(frozen=True)
class Route:
    submission_id: str
    upstreams: tuple[Upstream, ...]
    is_blend: bool = False
    # Of a reward blend: the members that have loaded its reward model. None for any other.
    scorers: tuple[Upstream, ...] | None = None


def find_route(registry: Registry, name: str) -> Route:
    record = _named(registry, name)
    if record.status != "deployed":
        raise RouteError(
            409,
            f"{record.submission_id} is {record.status}, so it has no service. "
            f"Try: greenroom {record.next_verb} {record.submission_id}",
        )
    if record.blend is None:
        return Route(record.submission_id, (_upstream(record),))
    with registry.database.reading() as connection:
        live = [m for m in select_by_id(connection, record.blend.members) if m.status == "deployed"]
    if not live:
        members = ", ".join(record.blend.members)
        raise RouteError(503, f"{record.submission_id} has no deployed member. Activate one of {members}.")
    scorers = None
    if record.blend.kind == "reward_blend":
        scorers = tuple(_upstream(m) for m in live if m.loaded_reward_model == record.submission.reward_model)
    return Route(record.submission_id, tuple(map(_upstream, live)), is_blend=True, scorers=scorers)


def _named(registry: Registry, name: str) -> Record:
    if name.strip().lower() == CHAMPION and not (name := champion_id(registry) or ""):
        raise RouteError(404, "There is no champion yet. Choose one with: greenroom promote ID")
    try:
        return registry.get(name)
    except BadInputError as error:
        raise RouteError(404, str(error)) from None


def _upstream(record: Record) -> Upstream:
    return Upstream(record.submission_id, str(record.service_url))
