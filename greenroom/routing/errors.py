"""Why a request got no reply."""

from greenroom.errors import GreenroomError


class RouteError(GreenroomError):
    """`status` is the one that the gateway answers with. The message names the submission and the cause."""

    def __init__(self, status: int, message: str, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        self.exit_status = 1 if self.is_outage else 2

    @property
    def is_outage(self) -> bool:
        """The fault is not the request's, so another service may answer it."""
        return self.status >= 500 or self.status == 429
