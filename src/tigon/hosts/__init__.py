"""Tigon inside other trainers. These modules load as Python starts, so they import torch only when called."""
