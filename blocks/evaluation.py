from greenroom.blocks.base import EDITABLE, SettingsBlock
from greenroom.settings.evaluation import EvaluationPolicy


class EvaluationBlock(SettingsBlock, EvaluationPolicy):
    """Greenroom's budgets, gates and judge. The block named `default` applies."""

    model_config = EDITABLE
    _block_type_name = "Greenroom Evaluation"

    def settings(self) -> EvaluationPolicy:
        return self._build(EvaluationPolicy)
