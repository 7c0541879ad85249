"""How a command that has run a flow ends."""

from greenroom.errors import GreenroomError, describe

STATUS_OF_VERDICT = {"ship": 0, "reject": 3, "inconclusive": 4}


def error_in(outcome: object) -> GreenroomError | None:
    """`outcome` is what the flow returned or raised."""
    if not isinstance(outcome, BaseException):
        return None
    return outcome if isinstance(outcome, GreenroomError) else GreenroomError(describe(outcome))
