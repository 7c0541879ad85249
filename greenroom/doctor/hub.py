"""Whether the Hub answers, and takes our token."""

from typing import Any

from huggingface_hub import constants, get_token
from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

from greenroom.doctor.check import Caution
from greenroom.errors import GreenroomError
from greenroom.hub.failures import explaining_hub_errors
from greenroom.settings.hub import HubSettings

_SET_ONE = (
    "Make one in the Hub's settings, and put it in HF_TOKEN or in the secret block that hub.token names."
)


def check_hub(settings: HubSettings) -> str:
    if constants.HF_HUB_OFFLINE:
        raise Caution("HF_HUB_OFFLINE is set, so only folders can be submitted.")
    # By hand, since `whoami` asks nothing without a token, and we want to know that the Hub answers.
    with explaining_hub_errors("an answer"):
        reply = get_session().get(
            f"{constants.ENDPOINT}/api/whoami-v2", headers=build_hf_headers(), timeout=20
        )
    if reply.status_code >= 500:
        raise GreenroomError(
            f"{constants.ENDPOINT} answered {reply.status_code}. Check HF_ENDPOINT, or try later."
        )
    if not get_token():
        if settings.mirror_namespace:
            raise GreenroomError(f"Mirroring into {settings.mirror_namespace} needs a token. {_SET_ONE}")
        return "It answers. There is no token, so only public models can be read."
    if reply.status_code == 401:
        raise GreenroomError(
            f"The Hub does not take the token: it is mistyped, expired or revoked. {_SET_ONE}"
        )
    if not reply.is_success:
        raise Caution(
            f"{constants.ENDPOINT} answered {reply.status_code}, so the token could not be checked."
        )
    account = reply.json()
    if settings.mirror_namespace:
        _check_mirror(account, settings.mirror_namespace)
    return f"The token is {account['name']}'s."


def _check_mirror(account: dict[str, Any], namespace: str) -> None:
    writable = [
        account["name"],
        *(o["name"] for o in account.get("orgs", ()) if o.get("roleInOrg") != "read"),
    ]
    if namespace.lower() not in map(str.lower, writable):
        raise GreenroomError(
            f"{account['name']} may not write in {namespace}. Join it with write access, "
            f"or set hub.mirror_namespace to one of: {', '.join(writable)}."
        )
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise GreenroomError(f"The token can only read, and mirroring needs one that can write. {_SET_ONE}")
