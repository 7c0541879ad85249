"""A conversation that travels in a form, so that the gateway remembers nothing."""

from pydantic import ValidationError

from greenroom.conversations.conversation import Conversation
from greenroom.errors import BadInputError


def conversation_in(fields: dict[str, str]) -> Conversation:
    """What the page carried, with the persona as it is now in the form."""
    try:
        carried = Conversation.model_validate_json(fields.get("conversation") or "{}")
    except ValidationError:
        raise BadInputError("The conversation in this form cannot be read. Start a new one.") from None
    return carried.model_copy(update={"memory": fields.get("memory", carried.memory).strip()})
