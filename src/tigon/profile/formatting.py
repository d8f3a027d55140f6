"""Formats a profile's figures for reading."""

import torch


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:,.1f} MiB"


def gain(speedup: float) -> str:
    if speedup < 1.005:
        return "no faster"
    return f"{speedup:.1f} times as fast" if speedup >= 2 else f"{speedup - 1:.0%} faster"


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU, {threads} thread{'s' * (threads > 1)}"
