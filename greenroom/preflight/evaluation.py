"""A mistyped judge or probe file is found now, not after the weights are packaged."""

from greenroom.errors import BadInputError
from greenroom.evaluation.judging.chat_model import judge_endpoint
from greenroom.evaluation.probes import load_probes
from greenroom.preflight.classifiers import classifier_problems, language_model_problems
from greenroom.server_urls import is_url
from greenroom.settings.evaluation import DEFAULT_FLUENCY_MODEL, EvaluationPolicy


def evaluation_problems(policy: EvaluationPolicy) -> list[str]:
    problems = [] if is_url(policy.judge) else classifier_problems(policy.judge, "judge")
    if policy.fluency_model and policy.fluency_model != DEFAULT_FLUENCY_MODEL:
        problems += language_model_problems(policy.fluency_model, "fluency model")
    try:
        if policy.data:
            load_probes(policy.data)
        if is_url(policy.judge):
            judge_endpoint("judge", policy.judge, policy.judge_model)
    except BadInputError as error:
        problems.append(str(error))
    return problems
