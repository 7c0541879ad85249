"""The form for a new submission. Preflight runs here, and a worker does the rest."""

import asyncio
import secrets

import httpx
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from greenroom.digests import key_of
from greenroom.errors import GreenroomError, TransientError
from greenroom.preflight.findings import Findings
from greenroom.quantization.profiles import PROFILES
from greenroom.registry.platform import last_seen
from greenroom.registry.record import Record
from greenroom.submission.submission import Submission
from greenroom.web.bodies import read_form
from greenroom.web.context import context_of, has_prefect
from greenroom.web.guard import managers_only
from greenroom.web.pages import submit_form
from greenroom.web.rendering import ACTOR, render

_NO_WORKER = (
    "Preflight has passed, but there is no worker to hand the run to. Start one with `greenroom up`, or start "
    "this gateway with PREFECT_API_URL set to a server that has Greenroom's deployments."
)

_PROFILES = {
    "s0": "8-bit weights",
    "q4": "4-bit weights",
    "fp8": "for GPUs that have FP8",
    "none": "as they are",
}

router = APIRouter(dependencies=[Depends(managers_only)])


@router.get("/submit")
def form(request: Request) -> Response:
    if not (earlier := request.query_params.get("from")):
        return _render(request, {})
    record = context_of(request).registry.get(earlier)
    record.refuse_blend("submit again")
    return _render(request, submit_form.filled_from(record) | {"from": record.submission_id})


@router.post("/submit")
async def submit(request: Request) -> Response:
    return await asyncio.to_thread(_submit, request, await read_form(request))


def _submit(request: Request, values: dict[str, str]) -> Response:
    try:
        submission = submit_form.submission_in(values)
        findings = _preflight(request, submission)
        if values.get("action") == "check":
            return _render(request, values, findings=findings)
        record = _hand_over(submission, values.get("key"))
    except GreenroomError as error:
        return _render(request, values, problems=submit_form.problems_in(error))
    return RedirectResponse(f"/submissions/{record.submission_id}", 303)


def _preflight(request: Request, submission: Submission) -> Findings:
    # This brings in torch, which a gateway that only routes never needs.
    from greenroom.preflight.check import check_submission

    seen = last_seen(context_of(request).registry)
    if seen.has_hub_token and has_prefect():
        from greenroom.blocks.platform import load_hub

        load_hub()
    return check_submission(submission, seen.settings).findings


def _hand_over(submission: Submission, key: str | None) -> Record:
    if not has_prefect():
        raise GreenroomError(_NO_WORKER)
    from greenroom.flows.runtime.handover import hand_over

    parameters = submission.model_dump(mode="json", exclude_none=True)
    # A double click gives one submission. The form, gone back to and changed, gives another.
    once = key and key_of(key, submission.model_dump_json())
    try:
        record = hand_over(submission, parameters, by=ACTOR, key=once)
    except httpx.HTTPError as error:
        raise TransientError(f"Prefect's server did not take the run ({error}). Try again.") from error
    if record is None:
        raise GreenroomError(_NO_WORKER)
    return record


def _render(
    request: Request,
    values: dict[str, str],
    *,
    problems: dict[str, list[str]] | None = None,
    findings: Findings | None = None,
) -> Response:
    return render(
        request,
        "submit.html",
        status=422 if problems else 200,
        values=values,
        problems=problems or {},
        warnings=submit_form.by_field(list(findings.warnings)) if findings else {},
        findings=findings,
        fields_of=submit_form.fields_of,
        filled={name for name, value in values.items() if value},
        profiles={name: f"{name}: {_PROFILES[name]}" if name in _PROFILES else name for name in PROFILES},
        formatters={"": "the model's own chat template"} | {name: name for name in submit_form.FORMATTERS},
        key=secrets.token_hex(16),
    )
