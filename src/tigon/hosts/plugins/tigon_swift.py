"""For ms-swift's `--external_plugins`: `--use_liger_kernel true` then selects Tigon, without `tigon run`."""

import os

from tigon.hosts.activation import activate
from tigon.hosts.usage_check import RECEIPT_VARIABLE, check_usage

activate()
if RECEIPT_VARIABLE not in os.environ:  # Otherwise `tigon run` has already installed the check.
    check_usage(None)
