"""The job that loads torch, and then Tigon's library."""

from typing import Any

import torch

from tigon.doctor.findings import describe
from tigon.doctor.worker import Log


def run(log: Log) -> None:
    log.require("torch", _query_torch)
    log.require("library", _load_library, loads=True)


def _query_torch() -> dict[str, Any]:
    facts = {"version": str(torch.__version__), "cuda": torch.version.cuda, "gpus": 0, "error": ""}
    try:
        torch.cuda.init()
    except Exception as error:
        return facts | {"error": describe(error)}
    return facts | {"gpus": torch.cuda.device_count()}


def _load_library() -> dict[str, Any]:
    # This imports all of tigon.ops, which fails on a library that is too old to have every operator.
    from tigon.ops.library import kernels

    return {"has_cuda": kernels.has_cuda()}
