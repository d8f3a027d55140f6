"""`tigon bench`: benchmarks of whole training steps and single operators, with the peers beside them.

`driver` lists the workloads and the suites that measure them. A peer is a rival system, such as Liger.
"""
