from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from greenroom.checkpoints.templates import TemplateRefusedError, render_chat
from greenroom.errors import BadInputError
from tests.support.tiny_models import CHATML, make_tokenizer

CHAT = [{"role": "user", "content": 'Grüß <b>"dich"</b>\n{{ 1 }}'}, {"role": "assistant", "content": " 🙂 "}]
DIALECT = """
{%- set seen = namespace(count=0) %}
{% for message in messages %}
    {% if seen.count == 5 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}
    {{ message | tojson }}{{ message | tojson(indent=2, sort_keys=true) }}{{ message.content.strip() }}
    {% endgeneration %}
{% endfor %}
{{ eos_token }} {{ bos_token is defined }} {{ tools is none }} {{ strftime_now('%% %C') }} {{ dict(a=seen.count) }}
{{ add_generation_prompt }} {{ enable_thinking }}
"""


@pytest.mark.parametrize("template", [CHATML, DIALECT, {"default": DIALECT, "tool_use": "other"}])
@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": True, "enable_thinking": False}])
def test_it_renders_what_transformers_renders(template, options):
    tokenizer = make_tokenizer(template)
    expected = tokenizer.apply_chat_template(CHAT, tokenize=False, **options)
    assert render_chat(tokenizer, CHAT, **options) == expected


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 1 s"),
        ("{{ 9 ** (9 ** 9) }}", "limit of 1 s"),
        ("{{ eos_token.center(10 ** 10) }}", "limit of 512 MiB"),
        ("{% for a in range(99999) %}{{ messages }}{% endfor %}", "adds more than the limit"),
        ("{# long #}" * 30_000, "longer than the limit of 200,000 characters"),
    ],
    ids=["loops", "arithmetic", "memory", "output", "size"],
)
def test_a_template_over_a_limit_is_refused_and_the_next_one_renders(template, limit):
    with pytest.raises(BadInputError, match=limit):
        render_chat(make_tokenizer(template), CHAT)
    assert render_chat(make_tokenizer("{{ messages | length }}"), CHAT) == "2"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__.sys }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        ("{{ raise_exception('No system turn') }}", "No system turn"),
    ],
)
def test_a_template_reaches_neither_python_nor_files(template, cause):
    with pytest.raises(TemplateRefusedError, match=cause):
        render_chat(make_tokenizer(template), CHAT)


def test_a_long_conversation_is_within_the_limits():
    chat = [{"role": "user", "content": "word " * 100}] * 2000
    assert render_chat(make_tokenizer(), chat).count("word") == 200_000


def test_threads_get_their_own_answers_even_after_the_worker_was_ended():
    tokenizer = make_tokenizer("{{ messages[0].content }}")
    render_chat(tokenizer, CHAT)
    (worker,) = [
        child
        for child in psutil.Process().children()
        if child.status() != psutil.STATUS_ZOMBIE and "template_worker" in " ".join(child.cmdline())
    ]
    assert "GREENROOM_HOME" not in worker.environ()
    worker.terminate()

    words = [str(number) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda word: render_chat(tokenizer, [{"content": word}]), words)) == words
