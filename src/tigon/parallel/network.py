"""Finds the network interface on which a job's nodes reach each other.

By itself, gloo listens on whatever the node's host name resolves to, which is often a loopback address.
"""

import os
import socket
from ipaddress import ip_address

import psutil
from torch._C._distributed_c10d import Store

from tigon.runtime.environment import LOOPBACK_ADDRESS, master_address

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: Store, rank: int, size: int) -> None:
    """Gives gloo the interface that routes to MASTER_ADDR, unless one is set. All ranks must call this."""
    address = _address_towards(master_address())
    store.set(f"address/{rank}", address)
    if os.environ.get(_VARIABLE):
        return
    if ip_address(address).is_loopback:
        # On the master's node its own name may resolve to loopback, so it takes the route to another node.
        addresses = (store.get(f"address/{other}").decode() for other in range(size))
        if remote := next((each for each in addresses if not ip_address(each).is_loopback), None):
            address = _address_towards(remote)
    for name, listed in psutil.net_if_addrs().items():
        own = [each.address.partition("%")[0] for each in listed]  # An IPv6 address may name its zone.
        # Given a loopback interface that also has a routed address, gloo would take the wrong one.
        if address in own and (ip_address(address).is_loopback or LOOPBACK_ADDRESS not in own):
            os.environ[_VARIABLE] = name


def _address_towards(host: str) -> str:
    """Returns this node's address on the route to `host`. Connecting a UDP socket sends nothing."""
    failure = OSError(f"{host} has no address")
    for family, kind, protocol, _, destination in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind, protocol) as probe:
                probe.connect(destination)
                return str(probe.getsockname()[0])
        except OSError as error:
            failure = error
    raise failure
