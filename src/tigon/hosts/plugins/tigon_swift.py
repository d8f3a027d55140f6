"""For ms-swift's `--external_plugins`: `--use_liger_kernel true` then selects Tigon, without `tigon run`."""

import os

from tigon.hosts.activation import activate
from tigon.hosts.watch import RECEIPT, watch

activate()
if RECEIPT not in os.environ:  # or else `tigon run` is watching already
    watch(None)
