"""Making a submission out of others."""

from collections.abc import Sequence

from greenroom.arena.battles import admit_by_force, check_admitted
from greenroom.errors import BadInputError
from greenroom.storage.records.record import Blend, Record
from greenroom.storage.records.results import Decision, GateResult
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import Registry, insert_record, select_by_id, update_record
from greenroom.submission.submission import Submission

_MAX_MEMBERS = 16


def make_blend(
    registry: Registry,
    names: Sequence[str],
    *,
    by: str,
    by_reward: bool = False,
    display_name: str | None = None,
    force: bool = False,
) -> Record:
    """It is deployed at once, since it needs nothing but its members' services."""
    members = _members(registry, names, force)
    ids = tuple(member.submission_id for member in members)
    blend = Blend(kind="reward_blend" if by_reward else "blend", members=ids)
    reward_model = _reward_model(members) if by_reward else None
    submission = Submission.from_typed({"model_repo": "x", "display_name": display_name, "developer_uid": by})
    # Its kind stands in for a repo, which makes its id `blend_v1` or `reward-blend_v1`.
    submission = submission.model_copy(update={"model_repo": blend.kind, "reward_model": reward_model})
    decision = _decision(members)
    settings = last_seen(registry).settings
    forced_by = None if decision.verdict == "ship" else by

    def deployed(record: Record) -> Record:
        return record.moved_to("deployed", by=by, why="its members are live").changed(forced_by=forced_by)

    with registry.database.writing() as connection:
        for member in select_by_id(connection, blend.members):
            _check_deployed(member)
        pending = insert_record(connection, submission, settings, by=by, blend=blend, decision=decision)
        _, record = update_record(connection, pending.submission_id, deployed)
    registry.notify(None, record)
    for member in members:
        admit_by_force(registry, member.submission_id, by=by)
    return record


def _members(registry: Registry, names: Sequence[str], force: bool) -> list[Record]:
    if not 2 <= len(names) <= _MAX_MEMBERS:
        raise BadInputError(f"A blend has 2 to {_MAX_MEMBERS} members, not {len(names)}.")
    members = [registry.get(name) for name in names]
    for member in members:
        if members.count(member) > 1:
            raise BadInputError(f"{member.submission_id} is named twice. Name each member once.")
        member.refuse_blend("blend")
        _check_deployed(member)
        check_admitted(member, force=force)
    return members


def _check_deployed(member: Record) -> None:
    if member.status != "deployed":
        remedy = f" Use `greenroom activate {member.submission_id}`." * (member.status == "inactive")
        raise BadInputError(
            f"{member.submission_id} is {member.status}, and a member must be deployed.{remedy}"
        )


def _reward_model(members: list[Record]) -> str:
    if reward_model := next(filter(None, (member.loaded_reward_model for member in members)), None):
        return reward_model
    raise BadInputError(
        "A reward blend uses a member's reward model, and none of these has loaded one. "
        "Include a member whose best_of is above 1 and whose temperature is above 0."
    )


def _decision(members: list[Record]) -> Decision:
    if unproven := [member.submission_id for member in members if member.verdict != "ship"]:
        reason = f"Blended with --force: {', '.join(unproven)} did not ship."
        gate = GateResult(gate="members", outcome="undecided", reason=reason)
        return Decision(verdict="inconclusive", gates=(gate,))
    gate = GateResult(gate="members", outcome="pass", reason="Every member has shipped.")
    return Decision(verdict="ship", gates=(gate,))
