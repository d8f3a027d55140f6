"""What the packages below `objectives` must know of a stage, from a config or from a saved run's files.

Everything else asks the objective. A test holds these lists to what the objectives declare.
"""

ROLLOUT_STAGES = ("grpo",)
DOCUMENT_STAGES = ("pt",)


def rolls_out(stage: object) -> bool:
    return stage in ROLLOUT_STAGES


def reads_documents(stage: object) -> bool:
    return stage in DOCUMENT_STAGES
