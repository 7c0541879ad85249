"""A conversation that travels in a form, so that the gateway remembers nothing."""

from pydantic import ValidationError

from greenroom.conversations.conversation import Conversation, Message
from greenroom.errors import BadInputError


def conversation_in(fields: dict[str, str]) -> Conversation:
    """What the page carried, with the persona as it is now in the form."""
    try:
        carried = Conversation.model_validate_json(fields.get("conversation") or "{}")
    except ValidationError:
        raise BadInputError("The conversation in this form cannot be read. Start a new one.") from None
    return carried.model_copy(update={"memory": fields.get("memory", carried.memory).strip()})


def with_message(conversation: Conversation, text: str, *, from_bot: bool = False) -> Conversation:
    message = Message(sender=conversation.bot_name if from_bot else conversation.user_name, message=text)
    return conversation.model_copy(update={"chat_history": (*conversation.chat_history, message)})
