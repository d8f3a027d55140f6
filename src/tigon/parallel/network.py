"""Finds the network interface on which a job's nodes reach each other.

By itself, gloo listens on whatever the node's host name resolves to, which is often a loopback address.
"""

import socket
from ipaddress import ip_address

import psutil
from torch._C._distributed_c10d import Store


def job_interface(store: Store, rank: int, size: int, master: str) -> str | None:
    """Returns the interface that routes to `master`, or None if it has no name. All ranks must call this."""
    address = _address_towards(master)
    store.set(f"address/{rank}", address)
    if ip_address(address).is_loopback:
        # On the master's node its own name may resolve to loopback, so it takes the route to another node.
        addresses = (store.get(f"address/{other}").decode() for other in range(size))
        if remote := next((each for each in addresses if not ip_address(each).is_loopback), None):
            address = _address_towards(remote)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(_is_same(a.address, address) for a in own)), None)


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


def _is_same(listed: str, address: str) -> bool:
    return listed.partition("%")[0] == address.partition("%")[0]  # An IPv6 address may name its zone.
