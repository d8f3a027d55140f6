"""The operators whose GEMMs run in FP8."""

from tigon.ops.fp8 import fakes as fakes
