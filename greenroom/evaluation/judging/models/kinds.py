"""Which kind of judge a model is: its labels tell."""

from greenroom.evaluation.judging.models.classifier import ClassifierJudge
from greenroom.evaluation.judging.models.entailment import EntailmentJudge, is_entailment_model
from greenroom.evaluation.judging.models.reader import Reader
from greenroom.evaluation.judging.models.source import JudgeSource


def load_judge(
    source: JudgeSource, friendly_label: str = "", device: str = "auto"
) -> EntailmentJudge | ClassifierJudge:
    reader = Reader(source.folder, device)
    if is_entailment_model(reader.labels) and not friendly_label:
        return EntailmentJudge(reader, source.name)
    return ClassifierJudge(reader, source.name, friendly_label)
