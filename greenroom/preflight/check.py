"""Preflight for a whole submission: the model, and the settings that it will be served with."""

from greenroom.conversations.conversation import Conversation, Message
from greenroom.errors import BadInputError
from greenroom.hub.pin import pin
from greenroom.packaging.recipe import Recipe
from greenroom.preflight.classifiers import reward_problems
from greenroom.preflight.evaluation import evaluation_problems
from greenroom.preflight.findings import Findings
from greenroom.preflight.model import inspect_model
from greenroom.preflight.rehearsal import rehearse
from greenroom.schema import Value, refusal
from greenroom.serving.prompt import PromptBuilder
from greenroom.serving.spec import DEFAULT_REWARD_MODEL
from greenroom.settings import Settings
from greenroom.submission.formatter import Formatter
from greenroom.submission.submission import Submission
from greenroom.waiting import within

_REHEARSAL = Conversation(
    memory="A guide.",
    prompt="At the gate.",
    chat_history=(Message(sender="Bot", message="Welcome!"), Message(sender="User", message="Hello.")),
)


class Plan(Value):
    recipe: Recipe
    findings: Findings


def check_submission(submission: Submission, settings: Settings) -> Plan:
    """Pin the commit and check everything that can be checked without weights."""
    return within(
        settings.hub.preflight_deadline,
        f"the config, tokenizer and headers of {submission.repo_id} (hub.preflight_deadline)",
        lambda: _check(submission, settings),
    )


def _check(submission: Submission, settings: Settings) -> Plan:
    source = pin(submission.model_repo, submission.revision, submission.subfolder)
    model = inspect_model(source, submission.profile)
    reward_model = submission.reward_model or DEFAULT_REWARD_MODEL
    problems = [
        *model.problems,
        *reward_problems(reward_model),
        *evaluation_problems(settings.evaluation),
    ]
    formatter = submission.formatter or (None if model.tokenizer.chat_template else Formatter())
    try:
        generation = submission.generation_params.fitted_to(model.context)
        PromptBuilder(model.tokenizer, formatter, generation.max_input_tokens).build(_REHEARSAL)
    except BadInputError as error:
        problems.append(str(error))
    if problems:
        raise refusal(submission.repo_id, problems)
    findings = Findings(
        commit=source.commit,
        architecture=model.architecture,
        parameters=model.parameters,
        source_bytes=model.recipe.source_bytes,
        generation=generation,
        formatter=formatter,
        reward_model=reward_model,
        warnings=(*generation.warnings(), *(formatter.warnings() if formatter else ())),
    )
    rehearse(submission.repo_id, model.config, model.recipe, findings, settings)
    return Plan(recipe=model.recipe, findings=findings)
