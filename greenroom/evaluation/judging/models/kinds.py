"""Which kind of judge a model is: its labels tell."""

from collections.abc import Sequence

from greenroom.evaluation.judging.judge import Remark
from greenroom.evaluation.judging.models.classifier import ClassifierJudge
from greenroom.evaluation.judging.models.entailment import EntailmentJudge, is_entailment_model
from greenroom.evaluation.judging.models.reader import Reader
from greenroom.evaluation.judging.models.source import JudgeSource


class RewardModel:
    """Rates by its one output, or by the log-probability of its last label if it has several."""

    def __init__(self, reader: Reader, source_name: str) -> None:
        self.name = source_name
        self._reader = reader

    def rate(self, remarks: Sequence[Remark]) -> list[float]:
        logits = self._reader.logits(remarks)
        return (logits if logits.shape[1] == 1 else logits.log_softmax(-1))[:, -1].tolist()


def load_judge(
    source: JudgeSource, friendly_label: str = "", device: str = "auto"
) -> EntailmentJudge | ClassifierJudge:
    reader = Reader(source.folder, device)
    if is_entailment_model(reader.labels) and not friendly_label:
        return EntailmentJudge(reader, source.name)
    return ClassifierJudge(reader, source.name, friendly_label)


def load_reward_model(source: JudgeSource) -> RewardModel:
    return RewardModel(Reader(source.folder), source.name)
