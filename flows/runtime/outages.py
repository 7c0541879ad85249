"""Telling an outage of Prefect's own server from a fault of the run."""

import asyncio

import httpx
from prefect.settings import get_current_settings


def prefect_outage(error: BaseException | None) -> str | None:
    """The cause in words, if that is what `error` comes of."""
    # So Prefect's engine ends a run whose lease on its deployment's slot it could not renew.
    # A person's cancellation arrives as a signal.
    if isinstance(error, asyncio.CancelledError):
        return "Prefect ended the run, as its server was away when the run's lease was due."
    while error is not None:
        if _is_from_server(error):
            return f"Prefect's server was away ({type(error).__name__})."
        error = error.__cause__
    return None


def _is_from_server(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        is_outage = error.response.is_server_error or error.response.status_code == 429
    else:
        is_outage = isinstance(error, httpx.TransportError)
    try:
        return is_outage and str(error.request.url).startswith(str(get_current_settings().api.url))  # type: ignore[attr-defined]
    except RuntimeError:  # It has no request.
        return False
