# SPDX-License-Identifier: GPL-2.0
"""One end of the link, as a test sees it. Its methods run in that host's agent."""
import collections
import os
import socket
import time

from . import info, leaks, module, network, sdp, system, uapi, undo
from .checks import check_equal
from .memory import Buffer
from .rds_socket import Socket
from .remote import Remote
from .stream import Stream

Interface = collections.namedtuple("Interface", "address address6 link_local netdev device")


def interface_of(role):
    if "ROLE" in os.environ:
        names = "LOCAL_ADDR", "LOCAL_ADDR6", "LOCAL_LINKLOCAL", "NETDEV", "RDMA_DEV"
    else:
        names = (f"{name}_{role.upper()}" for name in ("ADDR", "ADDR6", "LINKLOCAL", "NETDEV", "RDMA_DEV"))
    return Interface(*(os.environ[name].split("%")[0] for name in names))


def one_for_each_kernel(a, b):
    return (a, b) if "ROLE" in os.environ else (a,)


def counter_value(counters, name):
    """A name that ends in `_` stands for the sum of the counters that start with it."""
    values = [value for key, value in counters.items() if key == name or (name.endswith("_") and key.startswith(name))]
    if not values:
        raise KeyError(f"there is no counter {name}")
    return sum(values)


class Host(Remote):
    constants = ("role", "module", "ours", "link", "pid", *Interface._fields)

    def __init__(self, role, kind):
        self.role, self.module, self.ours, self.pid = role, kind, kind == "rust", os.getpid()
        self.__dict__.update(interface_of(role)._asdict())
        self.link = network.link_of(self.device)
        self.earlier_resets = self.count("conn_reset")

    def socket(self, address="address", **options):
        """A bound socket. The address is a literal one, or the name of one of this host's."""
        if address == "link_local":
            options.setdefault("scope", socket.if_nametoindex(self.netdev))
        return Socket(getattr(self, address, address), **options)

    def stream(self, ipv6=False, **options):
        """A new SDP socket."""
        return Stream(ipv6=ipv6).set(**options)

    def tcp_stream(self, ipv6=False, **options):
        """A new TCP socket whose bytes may move to RDMA."""
        return Stream(sdp=False, ipv6=ipv6).with_ulp().set(**options)

    def buffer(self, size, path=None):
        return Buffer(size, path)

    def run(self, command):
        return system.run(command)

    def attempt(self, command):
        return system.attempt(command)

    def run_afterwards(self, command):
        undo.later(system.attempt, command)

    def read(self, path):
        return system.read(path)

    def write(self, path, value):
        system.write(path, value)

    def change(self, path, value):
        """Writes a setting, for this test only."""
        undo.later(system.write, path, system.read(path))
        system.write(path, value)

    def modes(self, directory):
        return {name: os.stat(f"{directory}/{name}").st_mode & 0o777 for name in os.listdir(directory)}

    def tune(self, **sysctls):
        """Sets net.rds.ib.* for this test. A connection that a C peer has already made is remade with them."""
        for name, value in sysctls.items():
            self.change(f"{module.SYSCTLS}/{name}", value)
        if self.ours:
            self.reset()

    def load(self, **parameters):
        module.load(parameters)

    def unload(self):
        module.unload()

    def counters(self):
        return info.counters()

    def count(self, name):
        return counter_value(info.counters(), name)

    def connections(self, remote=None):
        return [found for found in info.connections() if remote in (None, found.remote)]

    def connected(self, remote):
        return any(found.flags & uapi.CONNECTED for found in self.connections(remote))

    def ib_connections(self, option=uapi.INFO_IB_CONNECTIONS):
        return info.ib_connections(option)

    def ib_connection(self, remote, tos=0):
        (found,) = (found for found in self.ib_connections(uapi.INFO6_IB_CONNECTIONS)
                    if (found.remote, found.tos) == (remote, tos))
        return found

    def unacknowledged(self):
        return len(info.records(uapi.INFO_SEND_MESSAGES)) + len(info.records(uapi.INFO_RETRANS_MESSAGES))

    def debugfs_connections(self):
        return module.connections()

    def debugfs_connection(self, remote, tos=0):
        (found,) = (line for line in module.connections() if (line["remote"], line["tos"]) == (remote, str(tos)))
        return found

    def drops(self, remote):
        """Of one connection. A C peer keeps remaking those of earlier tests, and they count in the totals."""
        return int(self.debugfs_connection(remote)["drops"])

    def uses_credits(self, remote):
        """Whether this end of a connection that is up sends only on the peer's credits."""
        line = self.debugfs_connection(remote)
        check_equal(line["state"], "up", "the connection's state")
        return line["credits"] != "unlimited"

    def rnr_naks(self):
        """The RNR NAKs that this host's rxe device has received."""
        directory = f"/sys/class/infiniband/{self.device}/ports/1/hw_counters"
        # Otherwise the value may be a cached one.
        system.write(f"{directory}/lifespan", 0)
        return int(system.read(f"{directory}/rcvd_rnr_err"))

    def reconnects(self):
        """Links and attempts that have ended during this test."""
        return self.count("conn_reset") - self.earlier_resets

    def reset(self, which="all"):
        system.write(f"{module.DEBUGFS}/reset", which)

    def sdp_counters(self):
        return sdp.counters()

    def sdp_count(self, name):
        return counter_value(sdp.counters(), name)

    def sdp_sockets(self, file="sockets"):
        return sdp.sockets(file)

    def sdp_tune(self, **sysctls):
        """Sets net.sdp.* until sdp.ko is unloaded, as it is after each test."""
        for name, value in sysctls.items():
            system.write(f"{sdp.SYSCTLS}/{name}", value)

    def sdp_reset(self, which="all"):
        system.write(f"{sdp.DEBUGFS}/reset", which)

    def sdp_return(self, which="all"):
        system.write(f"{sdp.DEBUGFS}/return", which)

    def sdp_load(self, **parameters):
        module.load(parameters, "sdp")

    def sdp_unload(self):
        sdp.unload()

    def inject(self, order):
        undo.later(system.write, f"{module.LAYER_DEBUGFS}/fault", "off")
        system.write(f"{module.LAYER_DEBUGFS}/fault", order)

    def disarm(self):
        """Ends fault injection, and says whether some of the order was still to come."""
        armed = system.read(f"{module.LAYER_DEBUGFS}/fault").split()[3] == "1"
        system.write(f"{module.LAYER_DEBUGFS}/fault", "off")
        return armed

    def injected(self):
        return int(system.read(f"{module.LAYER_DEBUGFS}/fault").split()[1])

    def pinned_pages(self):
        return leaks.pinned_pages()

    def rdma_resources(self):
        return leaks.rdma_resources()

    def live_objects(self):
        return leaks.live_objects()

    def absent_neighbour(self):
        """An address on the guests' link that nobody has."""
        return self.address.rsplit(".", 1)[0] + ".77"

    def add_address(self, address):
        self.run_afterwards(f"ip address delete {address} dev {self.netdev}")
        network.add_address(address, self.netdev)

    def delete_device(self):
        """Returns the seconds that it took."""
        undo.later(network.add_device, self.device, self.link, self.netdev)
        start = time.monotonic()
        network.delete_device(self.device)
        return time.monotonic() - start

    def add_device(self, link=None):
        if link not in (None, self.link):
            undo.later(network.delete_device, self.device)
        network.add_device(self.device, link or self.link, self.netdev)

    def add_second_link(self, link):
        """Adds a veth pair with an RDMA device at each end, and returns their addresses."""
        netdevs, addresses = ("rds_second0", "rds_second1"), ("10.87.3.1", "10.87.3.2")
        self.run_afterwards(f"ip link delete {netdevs[0]}")
        network.add_veth_pair(netdevs, addresses)
        for netdev in netdevs:
            undo.later(network.delete_device, netdev)
            network.add_device(netdev, link, netdev)
        return addresses
