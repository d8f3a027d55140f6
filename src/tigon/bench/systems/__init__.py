"""The training systems that are compared: Tigon and its peers."""

from tigon.bench.systems.base import Setting, System
from tigon.bench.systems.compiled import Compiled
from tigon.bench.systems.liger import Liger
from tigon.bench.systems.liger_with import LigerWithFla, LigerWithSonicMoe
from tigon.bench.systems.ours import Tigon
from tigon.bench.systems.stock import Stock
from tigon.bench.systems.unsloth import Unsloth

__all__ = ["SYSTEMS", "Setting", "System"]

SYSTEMS: dict[str, System] = {
    system.name: system
    for system in (Tigon(), Stock(), Liger(), Compiled(), Unsloth(), LigerWithSonicMoe(), LigerWithFla())
}
