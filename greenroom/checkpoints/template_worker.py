"""The process that renders templates: an answer for each request, until its parent has gone.

Jinja's sandbox keeps a template from Python's internals, but not from `9 ** 9 ** 9`. Only the kernel can stop
that, so the limits are a process's.
"""

import functools
import json
import resource
import signal
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from greenroom.checkpoints.templates import MAX_MEMORY_BYTES, MAX_SECONDS
from greenroom.system.child import channel_to_parent


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    parent = channel_to_parent()
    while request := parent.receive():
        # Processor time, so that a busy machine gets no template refused. The signal ends this process.
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        answer = _answer(**request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send(**answer)


def _answer(template: str, variables: dict[str, Any], moment: str, max_characters: int) -> dict[str, str]:
    pieces, length, now = [], 0, datetime.fromisoformat(moment)
    try:
        for piece in _compiled(template).generate(variables, strftime_now=now.strftime):
            if (length := length + len(piece)) > max_characters:
                return {"limit": "output"}
            pieces.append(piece)
    except MemoryError:
        return {"limit": "memory"}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error!s:.300}"}
    return {"text": "".join(pieces)}


@functools.lru_cache(maxsize=8)
def _compiled(text: str) -> Template:
    """In the dialect that transformers gives templates."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals["raise_exception"] = _raise
    return jinja.from_string(text)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


if __name__ == "__main__":
    main()
