# SPDX-License-Identifier: GPL-2.0
"""What is special about iWARP, and living beside other devices and transports."""
from lib import uapi, wire
from lib.checks import check, check_equal, during, wait_for
from lib.dut import Dut
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.registry import test
from lib.traffic import Flow, connect, exchange

OTHER_LINK = {"rxe": "siw", "siw": "rxe"}


@test(ours="ab", needs=["siw"])
def credits_are_always_on(a, b):
    """A send that finds no receive would end the connection."""
    for host in a, b:
        host.tune(extensions=0, flow_control=0, max_recv_wr=8)
    ends = connect(a, b)
    check(a.uses_credits(b.address) and b.uses_credits(a.address), "an end sends without credits")
    resets = a.drops(b.address)
    exchange(*ends, count=60)
    check(a.count("ib_rx_credit_updates") > 0, "no credits were granted")
    check_equal(a.drops(b.address), resets, "reconnects")


@test(ours="ab", needs=["siw", "two guests"])
def passive_side_waits_its_turn(a, b):
    dut = Dut(a, b)
    link = dut.peer.connect(speak_first=False)
    dut.sock.send(dut.peer.name, b"first")
    link.ends_within(0.5)
    check_equal(link.received_frames(), [], "frames sent before the initiator's first")
    link.send_frame()
    check_equal(link.next_message()[1], b"first", "the message")


@test(ours="ab", needs=["siw", "two guests"])
def odd_probe_notices(a, b):
    """A false or cut notice after the private data harms nothing."""
    dut = Dut(a, b)
    for tos, notice in enumerate([bytes(8) + b"ulpprobe", b"\xff" * 8 + b"ulpprobe", b"ulpprob", b"lpprobe"]):
        with during(notice):
            dut.check_delivery(dut.peer.connect(data=wire.pack_offer(dut.peer.offer(tos=tos)) + notice))
    for data in b"ulpprobe", bytes(7) + b"ulpprobe", bytes(8) + b"ulpprobe":
        with during(data):
            dut.check_refused("", data=data)
    dut.check_bystanders()


@test(ours="ab", needs=["two guests"])
def only_the_passive_side_has_a_message(a, b):
    """a goes on dialling a peer that was up, and b has forgotten the connection."""
    left, right = connect(a, b)
    right.close()
    wait_for(lambda: a.unacknowledged() == 0, "a to have nothing to send")
    b.unload()
    b.load()
    wait_for(lambda: b.connected(a.address), "a's attempt to succeed")
    Flow(b.socket(), left, count=12).finish()


@test(ours="ab", needs=["two guests"])
@ksft_variants([KsftNamedVariant("before", True), KsftNamedVariant("after", False)])
def rds_tcp_loaded(a, b, tcp_first):
    """RDS over TCP listens on 16385, as RDS over RoCE does for IPv6."""
    for host in a, b:
        host.run_afterwards("modprobe -r rds_tcp")
        if tcp_first:
            host.unload()
        host.run("modprobe rds_tcp")
        if tcp_first:
            host.load()
    for address in "address", "address6":
        exchange(a.socket(address), b.socket(address))
    exchange(a.socket(transport=uapi.TRANSPORT_TCP), b.socket(transport=uapi.TRANSPORT_TCP), [100, 20000])
    check_equal({found.transport for found in a.connections(b.address)}, {"infiniband", "tcp"}, "transports in use")


@test(ours="ab")
def both_kinds_of_device(a, b):
    near, far = a.add_second_link(OTHER_LINK[a.link])
    flows = [Flow(a.socket(), b.socket(), count=48), Flow(a.socket(near), a.socket(far), count=48)]
    for flow in flows:
        flow.finish()
    check_equal([a.debugfs_connection(remote)["device"] for remote in (b.address, far)], [a.device, "rds_second0"],
                "devices in use")


@test(ours="ab", needs=["two guests"])
def unlike_devices_do_not_connect(a, b):
    """rxe and siw share no wire. The message waits, and goes when the devices match again."""
    b.delete_device()
    b.add_device(OTHER_LINK[b.link])
    left, right = a.socket(), b.socket()
    left.send(right.name, b"from a")
    right.send(left.name, b"from b")
    exchange(a.socket(), a.socket())
    check(not a.connected(b.address) and not b.connected(a.address), "unlike devices connected")
    b.delete_device()
    b.add_device()
    right.expect(b"from a")
    left.expect(b"from b")
    exchange(left, right)
