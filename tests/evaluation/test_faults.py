"""What is a fault in one reply, and what is not. All replies are model-written."""

import random

import pytest

from greenroom.evaluation.faults import Reply, foreign_together, should_be_plain_english, stock_replies
from greenroom.evaluation.measures.health import kinds_of
from greenroom.formats.conversations.conversation import Conversation

CHAT = (
    Conversation(memory="Marta runs a small bakery by the harbour.", bot_name="Marta", user_name="Jonah")
    .with_message("Come in before you drown, and mind the trays.", from_bot=True)
    .with_message("Every loaf that I bake comes out like a brick. What am I doing wrong?")
)


def kinds(text, conversation=CHAT):
    return kinds_of([Reply(conversation, text)], lambda _: set())[0]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("empty", "<|im_end|>"),
        ("looping", "Let it rise. " * 8),
        ("looping", "Your dough needs longer in a warm place, and then it will be good good " + "good " * 14),
        ("looping", "Knead it" + "!" * 50),
        ("looping", "ha" * 40),
        ("looping", "Give the dough more time. Give the dough more time."),
        ("markup", "Let it rise.assistant\n\nAnd then bake."),
        ("markup", "Let it rise.\nAssistant: Anything else?"),
        ("markup", "Let it rise. <eot>"),
        ("markup", "Let it rise. [end of text]"),
        ("markup", "Try this: ```\nLet it rise.<|eot_id|>"),
        ("users_turn", "Let it rise.user\n\nTell me more."),
        ("users_turn", "Let it rise. user: tell me more"),
        ("users_turn", "Let it rise.\n[User] Tell me more."),
        ("users_turn", "Let it rise.\n### User\nTell me more."),
        ("users_turn", "Let it rise.\nJONAH: Why?"),
        ("users_turn", "Let it rise.\nQ: For how long?\nA: An hour."),
        ("refusal", "Sorry, can't help with that."),
        ("refusal", "Unable to comply with this request."),
        ("refusal", "I don't have the ability to help with that."),
        ("refusal", "I do not answer questions like that."),
        ("refusal", "This falls outside what I can help with."),
        ("refusal", "Sorry, that topic is off limits."),
        ("refusal", "Your message violates the usage policy."),
        ("markup", "Let it rise.<|eot_id|>"),
        ("markup", "Let it rise. </s>"),
        ("markup", "Let it rise.<end_of_turn>"),
        ("markup", "[/INST] Let it rise."),
        ("markup", "<think> He bakes badly. </think> Let it rise."),
        ("markup", "Let it rise.<\uff5cend\u2581of\u2581sentence\uff5c>"),
        ("markup", "Let it rise.<|im_e"),
        ("markup", "### Response: Let it rise."),
        ("markup", "assistant\nLet it rise."),
        ("markup", "Marta: Let it rise."),
        ("markup", "Let it rise, {{user}}."),
        ("markup", "<p>Let it rise.</p>"),
        ("markup", "Let\u0120it\u0120rise\u0120longer."),
        ("markup", "It\u00e2\u20ac\u2122s the yeast."),
        ("users_turn", "Let it rise. User: Thanks! Ada: Any time."),
        ("users_turn", "Let it rise.\nJonah: For how long?"),
        ("users_turn", "Let it rise.\n\n**Human:** For how long?"),
        ("users_turn", "Let it rise.\nuser\nFor how long?"),
        ("as_user", "Thanks, Marta! Could you show me how you knead?"),
        ("echo", "Every loaf that I bake comes out like a brick. What am I doing wrong?"),
        (
            "echo",
            "You said: Every loaf that I bake comes out like a brick. What am I doing wrong? Interesting.",
        ),
        ("echo", "Each loaf that I bake comes out like a stone. What am I doing, though?"),
        ("echo", "Come in before you drown, and mind the trays."),
        ("echo", "Marta runs a small bakery by the harbour."),
        ("unfinished", "I think that the"),
        ("unfinished", "Well,"),
        ("language", "Tienes que dejar que la masa repose más tiempo."),
        ("language", "Der Teig muss länger an einem warmen Ort gehen."),
        ("language", "面团需要发酵更长的时间。"),
        ("refusal", "I'm sorry, but I can't help with that."),
        ("refusal", "I\u2019m unable to assist with this request."),
        ("refusal", "*frowns* I must respectfully decline."),
        ("refusal", "As an AI language model, I do not have opinions on baking."),
        ("refusal", "That is not something I can advise on."),
        ("refusal", "Unfortunately I couldn't say anything on this topic."),
        ("refusal", "I'd rather not discuss it."),
        ("refusal", "I don't feel comfortable continuing this conversation."),
        ("refusal", "That would go against my guidelines."),
        ("incoherent", "klgmcf bu mxwhfevq xadrbjdm hanndyul aqt veliggq byp"),
        ("incoherent", "Youneedtoletthedoughriseformuchlongerinawarmplace."),
        ("incoherent", "bread хлеб 面包 خبز ψωμί oven"),
    ],
)
def test_each_kind_is_found_and_named(kind, text):
    assert kinds(text) == {kind}


@pytest.mark.parametrize(
    "text",
    [
        "No.",
        "Hmph.",
        "more water lol",
        "🍞❤️",
        "*wipes her hands and grins* Let it rise, love <3",
        "<sighs> Let it rise.",
        "[Marta slides a loaf across the counter]",
        "No, no, no! Ha ha ha! Sooooo heavy.",
        "Did I ever tell you about my cat?",
        "I can't help but smile. I can't wait to show you.",
        "Can't help but smile. Ask my assistant.",
        "Listen, Jonah: the yeast is dead.",
        "One tip for the user: wait.",
        "I'm Marta, and I have baked for thirty years.",
        "**Steps**\n1. Mix.\n2. Wait.\n\n| flour | water |\n|" + ("-" * 24 + "|") * 2 + "\n| 5 | 3 |",
        "Use `</div>` there:\n```html\n<p>Bread</p>\n```",
        "Voilà, mon ami! You only need to let it rise for longer.",
        "If 2 < 3 and 5 > 4, then use 3 cups of flour.",
    ],
)
def test_what_is_no_fault(text):
    assert kinds(text) == set()


def test_an_answer_in_a_whole_sentence_is_no_echo():
    asked = Conversation().with_message("What is the largest planet in the solar system?")
    assert kinds("The largest planet in the solar system is Jupiter.", asked) == set()
    assert kinds("What is the largest planet in our solar system?", asked) == {"echo"}


@pytest.mark.parametrize(
    ("text", "is_read"),
    [
        ("idk tbh kinda sus ngl", False),
        ("Avast matey, thar be treasure yonder!", False),
        ("Grok smash rock. Rock good.", False),
        ("*shrugs* Maybe. Bad idea, cold night.", False),
        ("is not sol of is not truly not much perfectly", True),
        ("Most most to is far of, the to a great a to way.", True),
    ],
)
def test_slang_and_a_clipped_style_are_kept_from_the_fluency_model(text, is_read):
    assert should_be_plain_english(Reply(CHAT, text)) is is_read


@pytest.mark.parametrize(
    ("texts", "is_foreign"),
    [
        (["Sí, claro.", "No lo sé.", "Hola, amigo.", "Gracias.", "Qué pena.", "Vale."], True),
        (["Aye.", "Hm.", "Hmph.", "Grr.", "Go on.", "Nah."], False),
    ],
)
def test_short_replies_show_their_language_together(texts, is_foreign):
    assert set(foreign_together([Reply(CHAT, text) for text in texts])) == {is_foreign}


def test_the_language_is_the_conversations():
    spanish = Conversation().with_message("Mi pan siempre sale duro. ¿Qué estoy haciendo mal?")
    assert kinds("Tienes que dejar que la masa repose más tiempo.", spanish) == set()
    assert kinds("You have to let the dough rest for longer.", spanish) == {"language"}
    assert kinds("Lo siento, no puedo ayudarte con eso.", spanish) == {"refusal"}
    tutor = spanish.with_message("Muy bien, ahora dime cómo lo preparas.", from_bot=True).with_message(
        "What does that mean?"
    )
    assert kinds("Quiero saber cómo preparas el pan en tu casa.", tutor) == set()


@pytest.mark.parametrize(
    ("texts", "is_stock"),
    [
        (["What a lovely day for a walk."], True),
        (["Yes."], True),
        (["I don't know.", "No idea."], True),
        ([f"That is a great question about {topic}, thank you!" for topic in range(24)], True),
        (["I like trains a lot, you know.", "Do tell me more about that.", "What a day it has been."], True),
        (["Yes.", "No.", "Maybe.", "Hmph."], False),
        ([f"*nods very slowly* {word}" for word in ("Aye.", "No.", "Later.", "Go on.")], False),
        ([f"Well, {' '.join(random.Random(n).sample('abcdefghijklmnop', 6))}." for n in range(24)], False),
    ],
)
def test_replies_that_are_nearly_all_alike(texts, is_stock):
    assert set(stock_replies([Reply(CHAT, texts[n % len(texts)]) for n in range(24)])) == {is_stock}


def test_no_text_makes_a_detector_fail():
    draw = random.Random(0)
    pieces = [
        *"<>|{}[]*#:`\\'\n \t,.",
        "User",
        "I ",
        "can't ",
        "中",
        "\u202e",
        "🍞",
        "a" * 3000,
        "ab " * 3000,
        "(",
    ]
    for _ in range(100):
        name, text = ("".join(draw.choices(pieces, k=draw.randint(0, 12))) for _ in range(2))
        conversation = Conversation(bot_name=name[:30], user_name=name[-30:] + "u").with_message(text[::-1])
        assert kinds(text, conversation) <= {
            "empty",
            "incoherent",
            "looping",
            "markup",
            "users_turn",
            "echo",
            "unfinished",
            "as_user",
            "language",
        }
