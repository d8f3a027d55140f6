"""What the scripts for both servers share. A job is a server's arguments, and the file for what it loads."""

import json
import os
import sys
import traceback

import torch


def dequantized(model):
    """Each parameter in fp32. FP8 is multiplied by its scales, and rounded as Tigon's reader rounds it."""
    parameters = {name: each.detach() for name, each in model.named_parameters(remove_duplicate=False)}
    weights = {}
    for name, values in parameters.items():
        if values.dtype == torch.float8_e4m3fn:
            scales = parameters[f"{name}_scale_inv"].float()
            values = (
                values.float() * scales.repeat_interleave(128, -1).repeat_interleave(128, -2)
            ).bfloat16()
        weights[name] = values.float().clone()
    return weights


def run_jobs(load):
    """Runs each job in a forked process, since a server sets up its globals once."""
    for arguments, result in json.loads(sys.argv[1]):
        if not (child := os.fork()):
            try:
                torch.save(load(arguments), result)
            except BaseException:
                torch.save({"error": traceback.format_exc()}, result)
            os._exit(0)
        os.waitpid(child, 0)
