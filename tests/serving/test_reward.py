import pytest

from greenroom.formats.conversations.conversation import Conversation, Message
from greenroom.serving.reward import Flaw, flaws

CONVERSATION = Conversation(
    chat_history=[
        Message(sender="Bot", message="I grow tomatoes in my garden."),
        Message(sender="User", message="Nice! What do you like to cook for dinner?"),
    ]
)


@pytest.mark.parametrize(
    ("candidate", "flaw"),
    [
        ("", Flaw.EMPTY),
        ("<think>", Flaw.EMPTY),
        ("</s> <|im_end|>", Flaw.EMPTY),
        ("nice, what do you like to cook for DINNER", Flaw.ECHO),
        ("So what do you like to cook for dinner?", Flaw.ECHO),
        ("I grow tomatoes in my garden!", Flaw.REPEAT),
        ("I like to cook soup for dinner.", Flaw.NONE),
        ("Tomatoes.", Flaw.NONE),
        ("🍅", Flaw.NONE),
    ],
)
def test_flaws(candidate, flaw):
    assert flaws([candidate], CONVERSATION) == [flaw]
