"""`stage: pt`: pre-training on plain documents."""

from tigon.data.form import DataForm
from tigon.objectives.sft import Sft


class Pretraining(Sft):
    """The loss of supervised fine-tuning, on every token of a document."""

    stage = "pt"
    data_form = DataForm.DOCUMENT
    packing = "by_default"
