"""`tigon doctor`: checks a machine's driver, packages, kernels and links.

Everything that may crash or hang is in `jobs`, and runs in child processes. The other modules assess what
those processes report.
"""
