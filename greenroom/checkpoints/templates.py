"""A chat model's tokenizer with its template, and rendering that as transformers would, in a process with limits."""

import atexit
import json
import os
import signal
import threading
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from greenroom.checkpoints.config import json_object
from greenroom.errors import BadInputError, GreenroomError
from greenroom.system.child import Child

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A processor saves the template in one of these, which a tokenizer does not read.
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_TEKKEN = "tekken.json"
_TEKKEN_WITHOUT_SYSTEM_TURN = ("v1", "v2", "v3")
_TEKKEN_SYSTEM_TURN = "{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]{% endif %}"
_TEKKEN_TURNS = (
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% endif %}"
    "{% if m.role == 'assistant' %}{{ m.content }}</s>{% endif %}"
)
MAX_SECONDS = 1
MAX_MEMORY_BYTES = 512 * 2**20
_MAX_TEMPLATE_CHARACTERS = 200_000
# Beyond a few times the length of the conversation itself.
_MAX_ADDED_CHARACTERS = 200_000

TEMPLATE_ADVICE = "Fix the template, or give a formatter such as chatml."
_LIMITS = {
    "size": f"is longer than the limit of {_MAX_TEMPLATE_CHARACTERS:,} characters",
    "time": f"runs longer than the limit of {MAX_SECONDS} s",
    "memory": f"needs more memory than the limit of {MAX_MEMORY_BYTES >> 20} MiB",
    "output": f"adds more than the limit of {_MAX_ADDED_CHARACTERS:,} characters to a conversation",
}
# What Python needs in order to start. The worker sees no token.
_INHERITED = ("HOME", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH")


def open_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    import transformers  # Takes seconds, which the 8-bit profiles need not spend.

    # Where mistral-common is installed, as it is beside vLLM, the default is a class that takes no template.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False
    )
    for name in _PROCESSOR_FILES:
        if not tokenizer.chat_template and (folder / name).is_file():
            tokenizer.chat_template = json_object((folder / name).read_bytes(), name).get("chat_template")
    if (folder / _TEKKEN).is_file():
        _complete_from_tekken(tokenizer, folder / _TEKKEN)
    return tokenizer


def _complete_from_tekken(tokenizer: Any, file: Path) -> None:
    """Mistral's vocabulary file has neither a template nor named special tokens. Its version implies both."""
    if tokenizer.bos_token is None:
        tokenizer.bos_token, tokenizer.eos_token = "<s>", tokenizer.eos_token or "</s>"
        tokenizer.add_bos_token = True
    if not tokenizer.chat_template:
        version = json_object(file.read_bytes(), file.name).get("config", {}).get("version")
        system = "" if version in _TEKKEN_WITHOUT_SYSTEM_TURN else _TEKKEN_SYSTEM_TURN
        tokenizer.chat_template = "<s>{% for m in messages %}" + system + _TEKKEN_TURNS + "{% endfor %}"


class TemplateRefusedError(BadInputError):
    """The template raised an error. It may take the same turns in another arrangement."""


def render_chat(
    tokenizer: Any, messages: Sequence[Mapping[str, object]], *, now: datetime | None = None, **options: bool
) -> str:
    """`now` is the time that the template sees. Default: the clock's."""
    try:
        template = tokenizer.get_chat_template()
    except ValueError:
        template = None
    if not isinstance(template, str):
        raise TemplateRefusedError(f"The model has no default chat template. {TEMPLATE_ADVICE}")
    variables = {
        **tokenizer.special_tokens_map,
        "messages": list(messages),
        "tools": None,
        "documents": None,
        "add_generation_prompt": False,
        **options,
    }
    most = _MAX_ADDED_CHARACTERS + 4 * len(json.dumps(variables["messages"]))
    moment = (now or datetime.now()).isoformat()  # noqa: DTZ005  As in transformers.
    request = {"template": template, "variables": variables, "moment": moment, "max_characters": most}
    answer = {"limit": "size"} if len(template) > _MAX_TEMPLATE_CHARACTERS else _WORKER.ask(request)
    if "limit" in answer:
        raise BadInputError(f"The model's chat template {_LIMITS[answer['limit']]}. {TEMPLATE_ADVICE}")
    if "error" in answer:
        raise TemplateRefusedError(
            f"The model's chat template cannot render a conversation ({answer['error']}). {TEMPLATE_ADVICE}"
        )
    return answer["text"]


class _Worker:
    """One for this whole process, started on first use. It ends with this process, however that ends."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        with self._lock:
            for _ in range(2):  # Someone may have ended it since the last request.
                if self._child is None:
                    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
                    self._child = Child("greenroom.checkpoints.template_worker", environment=environment)
                try:
                    self._child.send(**request)
                    if answer := self._child.receive():
                        return dict(answer)
                except BaseException:
                    self._stop()  # Or its answer would be taken for the next one.
                    raise
                if (status := self._stop()) == -signal.SIGPROF:
                    return {"limit": "time"}
        raise GreenroomError(f"The process that renders the chat template ended with status {status}.")

    def _stop(self) -> int | None:
        child, self._child = self._child, None
        if child is None:
            return None
        child.close()
        return child.process.returncode


_WORKER = _Worker()
