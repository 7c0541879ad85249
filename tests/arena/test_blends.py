import pytest

from greenroom.arena.blends import make_blend
from greenroom.errors import BadInputError
from greenroom.pipeline.lifecycle.capacity import ensure_active, keep_within_limits
from greenroom.pipeline.lifecycle.reaper import reap
from greenroom.pipeline.lifecycle.transitions import deactivate, teardown
from greenroom.pipeline.public_record import public_record
from greenroom.settings import Settings
from tests.support.records import deployed, pending

WHO = {"by": "a test", "why": "to see"}


@pytest.fixture
def members(registry):
    return [deployed(registry).submission_id for _ in range(2)]


def test_a_blend_is_a_submission_with_the_same_fields(registry, members):
    blend = public_record(make_blend(registry, members, by="a test", display_name="Duo"))
    assert blend.keys() == public_record(registry.get(members[0])).keys()
    expected = {"submission_id": "blend_v1", "submission_type": "blend", "ranking_group": "blended"}
    expected |= {"status": "deployed", "verdict": "ship", "members": members, "model_repo": None}
    assert blend.items() >= expected.items()
    assert reap(registry, Settings()).fixed == []


def test_members_stay_while_their_blend_is_live(registry, members):
    make_blend(registry, members, by="a test")
    assert keep_within_limits(registry, 1) == []
    with pytest.raises(BadInputError, match="is a member of the live blend blend_v1"):
        deactivate(registry, members[0], **WHO)
    deactivate(registry, "blend_v1", **WHO)
    for member in members:
        teardown(registry, member, **WHO)
    with pytest.raises(BadInputError, match="Every member of blend_v1 has been torn down"):
        ensure_active(registry, "blend_v1", **WHO)


def test_what_cannot_be_blended_is_refused(registry, members):
    first, unproven = members[0], deployed(registry, decision=None).submission_id
    blend = make_blend(registry, members, by="a test").submission_id
    for names, options, message in (
        ([first], {}, "2 to 16 members"),
        ([first, first.upper()], {}, "named twice"),
        ([first, blend], {}, "is a blend"),
        ([first, pending(registry).submission_id], {}, "must be deployed"),
        ([first, unproven], {}, "only one that ships"),
        (members, {"by_reward": True}, "none of these has loaded one"),
    ):
        with pytest.raises(BadInputError, match=message):
            make_blend(registry, names, by="a test", **options)
    forced = make_blend(registry, [first, unproven], by="someone", force=True)
    assert (forced.submission_id, forced.verdict, forced.forced_by) == ("blend_v2", "inconclusive", "someone")
