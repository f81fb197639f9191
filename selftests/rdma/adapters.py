# SPDX-License-Identifier: GPL-2.0
"""What sets an adapter apart from rxe and siw. A model logs each breach of its rules, which fails the test."""
import errno
import time

from lib import adapter, kernel_log, stream_traffic, system, uapi, verbs
from lib.checks import check, check_equal, during, fails_with, wait_for
from lib.host import Host, one_for_each_kernel
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.module import LAYER_DEBUGFS
from lib.operations import Target
from lib.pattern import pattern
from lib.rds_socket import Socket
from lib.registry import test
from lib.stream import Stream
from lib.traffic import Flow, connect, exchange, ping_pong
from lib.uapi import KIB, NOTIFY, PAGE, READ, WRITE, Status

MODEL = {"ours": "ab", "needs": ["model"]}
# The quirks that each driver has in rust/rdma/quirks.rs.
QUIRKS = {"mlx5": "no_kernel_atomics,overstates_send_sge", "irdma": "no_kernel_atomics",
          "bnxt_re": "no_masked_atomics,loses_inline_data,error_discards_wcs", "hns": "cuts_inline_data,no_local_inv",
          "erdma": "shares_tcp_ports,read_needs_sge,ignores_rnr_retry", "cxgb4": "reg_mr_swaps_page_list"}
CM_CONFIG = "/sys/kernel/config/rdma_cm"


def described(host: Host) -> dict[str, str]:
    lines = [dict(word.split("=") for word in line.split())
             for line in host.read(f"{LAYER_DEBUGFS}/devices").splitlines()]
    (found,) = (line for line in lines if line["name"] == host.device)
    return found


def counted(host: Host, name: str) -> int:
    return int(host.read(adapter.parameter(host.link, name)))


def replace_device(host: Host, **parameters: object) -> None:
    """For this test, the host has a device that was made with these parameters of the model."""
    host.delete_device()
    host.run_afterwards(f"rdma link delete {host.device}")
    for name, value in parameters.items():
        host.change(adapter.parameter(host.link, name), value)
    host.add_device()


@test(ours="a", needs=["model"])
def is_the_model(a: Host) -> None:
    vendor = adapter.vendor(a.link)
    check_equal(a.read(adapter.parameter(a.link, "adapter")), vendor or "generic", "the driver's parameter")
    device = described(a)
    if vendor:
        check_equal(device["quirks"], QUIRKS[vendor], "quirks")
    check_equal(device["atomics"], "plain" if adapter.has_atomics(a.link) else "none", "atomics")
    if adapter.BOUNCES:
        used = "/sys/kernel/debug/swiotlb/io_tlb_used"
        before = int(a.read(used))
        connect(a, a)
        check(int(a.read(used)) > before, "a connection has taken no bounce buffers")


@test(ours="ab", needs=["model", "sdp"])
def every_short_size(a: Host, b: Host) -> None:
    """Each goes alone, and so inline if the device allows that."""
    left, right = connect(a, b)
    ends = stream_traffic.connect(a, b)
    for length in range(1, 150):
        with during(f"{length} bytes"):
            left.send(right.name, pattern(length, length))
            right.expect(pattern(length, length))
            ends[0].write_all(length)
            ends[1].read_all(length)
    check_equal((a.drops(b.address), stream_traffic.drops(a)), (0, {}), "drops")


@test(ours="ab", needs=["model", "sdp"])
def idle_after_the_ring_has_wrapped(a: Host, b: Host) -> None:
    a.tune(max_send_wr=16)
    left, right = connect(a, b)
    Flow(left, right, [5000], 40).finish()
    reads = counted(a, "reads")
    wait_for(lambda: counted(a, "reads") >= reads + 2, "RDS to probe")
    ends = stream_traffic.connect(a, b)
    for _ in range(60):
        stream_traffic.ping_pong(*ends)
    ends[0].set(SO_KEEPALIVE=1, TCP_KEEPIDLE=1, TCP_KEEPINTVL=1)
    wait_for(lambda: a.sdp_count("keepalive_probes") >= 2, "SDP to probe")
    ping_pong(left, right)
    stream_traffic.ping_pong(*ends)
    check_equal((a.drops(b.address), stream_traffic.drops(a)), (0, {}), "drops")


@test(**MODEL)
def largest_region(a: Host, b: Host) -> None:
    pages = adapter.region_pages(b.link)
    target = Target(a, b, (pages + 1) * PAGE)
    with fails_with(errno.EMSGSIZE if pages else errno.EOPNOTSUPP):
        target.owner.try_get_mr(target.remote.address, target.remote.size)
    if pages:
        length = min(pages * PAGE - 1, uapi.MIB)
        target.register(1, length)
        target.round_trip(length, 1, 1)
    ping_pong(target.user, target.owner)
    check_equal(a.drops(b.address), 0, "drops")


@test(ours="ab", needs=["model", "sdp"])
def large_stream_writes(a: Host, b: Host) -> None:
    """They are read by the peer, or copied if the device lends no memory."""
    a.sdp_tune(**stream_traffic.ZERO_COPY)
    left, right = stream_traffic.connect(a, b)
    for length in 256 * KIB + 1, 1100 * KIB + 77:
        reader = right.start(Stream.read_all, length, length)
        left.write_all(length)
        reader.result()
    check_equal(a.sdp_count("tx_zero_copy_bytes") > 0, adapter.region_pages(a.link) > 0, "zero copy")
    check_equal(stream_traffic.drops(a), {}, "drops")


@test(ours="ab", needs=["model"], adds_connections=True)
def lanes_above_the_service_levels(a: Host, b: Host) -> None:
    for tos in 8, 15, 255:
        connect(a, b, tos=tos)


@test(**MODEL)
def deepest_send_ring(a: Host, b: Host) -> None:
    a.tune(extensions=0, max_send_wr=16383)
    exchange(*connect(a, b))


@test(ours="ab", needs=["model", "regions"])
def pages_smaller_than_the_kernels(a: Host, b: Host) -> None:
    """As irdma's 4 KiB are on a kernel with pages of 64 KiB."""
    for host in a, b:
        replace_device(host, page_size_cap=PAGE // 4 | 2 << 20)
    target = Target(a, b, 128 * KIB)
    for offset, length in (0, 1), (3000, 2000), (PAGE - 1, 100 * KIB):
        with during(f"{length} bytes at {offset}"):
            target.register(offset, length)
            target.round_trip(length, length, offset)


@test(ours="ab", needs=["model", "sdp"])
def one_receive_sge(a: Host, b: Host) -> None:
    replace_device(b, max_recv_sge=1)
    exchange(*connect(a, b))
    left, right = stream_traffic.connect(a, b)
    for length in 1, 4096, 4097, 200 * KIB:
        reader = right.start(Stream.read_all, length, length)
        left.write_all(length)
        reader.result()
    check_equal((a.drops(b.address), stream_traffic.drops(a)), (0, {}), "drops")


def listen_by_rdma_cm(host: Host) -> None:
    verbs.Endpoint.listen(host.address, 4791).close()


@test(ours="a", needs=["model"])
def unfit_device_is_refused(a: Host) -> None:
    line = kernel_log.provoke_line(a, lambda: replace_device(a, max_send_sge=1), f"not using {a.device}")
    check("too few SGEs" in line, f"the log gives no reason: {line}")
    check_equal(described(a)["usable"], "0", "usable")
    with fails_with(errno.EADDRNOTAVAIL):
        a.socket(transport=None)
    if not adapter.vendor(a.link):
        a.call(listen_by_rdma_cm)


@test(ours="ab", needs=["model", "siw"])
def listens_only_on_ipv4(a: Host, b: Host) -> None:
    """As erdma does on iWARP."""
    before = b.run("dmesg").count("cannot have iWARP port")
    replace_device(b, listens_only_on_ipv4=1)
    connect(a, b)
    check_equal(b.run("dmesg").count("cannot have iWARP port"), before, "complaints in the log")


def lend_many(sock: Socket, address: int, count: int) -> list[int]:
    return [sock.get_mr(address, PAGE) for _ in range(count)]


@test(ours="ab", needs=["model", "one guest", "regions"])
@ksft_variants([KsftNamedVariant("before_connecting", False), KsftNamedVariant("connected", True)])
def like_devices_give_like_keys(a: Host, b: Host, is_connected: bool) -> None:
    for host in a, b:
        replace_device(host)
    socks = connect(a, b) if is_connected else (a.socket(), b.socket())
    buffers = a.buffer(PAGE), b.buffer(PAGE)
    cookies = [sock.call(lend_many, buffer.address, 30) for sock, buffer in zip(socks, buffers)]
    check_equal(len(set(sum(cookies, []))), 60, "different cookies")
    ping_pong(*socks)
    buffers[0].fill(0, PAGE, 1)
    socks[0].rdma(socks[1].name, WRITE | NOTIFY, cookies[1][0], [(buffers[0].address, PAGE)], data=b"moved")
    check_equal(socks[0].status(), Status.SUCCESS, "status")
    socks[1].expect(b"moved")
    buffers[1].expect((0, PAGE, 1))


def lend_before_connecting(a: Host, b: Host, refusals: int) -> Target:
    """The owner has its key at once, and the device refuses so many REG_MRs."""
    target = Target(a, b, 200 * KIB, connects=False)
    target.cookie = target.owner.get_mr(target.remote.address, target.remote.size)
    b.change(adapter.parameter(b.link, "refuse_reg_mrs"), refusals)
    ping_pong(target.owner, target.user)
    return target


@test(ours="ab", needs=["model", "regions"])
def registration_is_repeated(a: Host, b: Host) -> None:
    target = lend_before_connecting(a, b, 1)
    check_equal(counted(b, "refuse_reg_mrs"), 0, "refusals left")
    target.round_trip(200 * KIB, 1)


@test(ours="ab", needs=["model", "regions"])
def registration_is_given_up(a: Host, b: Host) -> None:
    """Messages go on, although the region is still lent."""
    lend_before_connecting(a, b, 1000)
    check_equal(counted(b, "refuse_reg_mrs"), 998, "refusals left")


def lend_with_late_interrupts(a: Host, b: Host, delay_us: int) -> Target:
    target = Target(a, b, PAGE)
    target.register()
    ping_pong(target.user, target.owner)
    b.change(adapter.parameter(b.link, "extra_delay_us"), delay_us)
    b.change(adapter.parameter(b.link, "interrupts"), "late")
    return target


@test(ours="ab", needs=["model", "regions", "one guest", "rxe"])
def last_completions_are_taken(a: Host, b: Host) -> None:
    """The message has arrived, and its interrupt has not. It goes with an RDMA write, so it is not sent again."""
    target = lend_with_late_interrupts(a, b, 400_000)
    target.user.call(write_and_reset, b.link, target.owner.name, target.cookie, target.local.address)
    target.owner.expect(b"moved")


def write_and_reset(sock: Socket, link: str, to: tuple[str, int], cookie: int, address: int) -> None:
    delayed = int(system.read(adapter.parameter(link, "interrupts_raised")))
    sock.rdma(to, WRITE, cookie, [(address, PAGE)], data=b"moved")
    wait_for(lambda: int(system.read(adapter.parameter(link, "interrupts_raised"))) >= delayed + 2,
             "both ends to have a completion")
    system.write(adapter.parameter(link, "interrupts"), "direct")
    system.write("/sys/kernel/debug/rds_rdma/reset", "all")


@test(ours="ab", needs=["discarding model", "two guests"])
def success_waits_for_the_ack(a: Host, b: Host) -> None:
    """b's device has the frame at once, and could still discard it while its interrupt is held back."""
    target = lend_with_late_interrupts(a, b, 1_000_000)
    for _ in range(3):
        before = b.count("recv_queued")
        target.start(WRITE | NOTIFY, [(0, PAGE)], data=b"moved")
        check_equal(target.user.status(), Status.SUCCESS, "status")
        check_equal(b.count("recv_queued"), before + 1, "messages that b has had by the success")
        target.owner.expect(b"moved")
    # With no ack before the drop, there is still one notice, and it is true.
    raised = counted(b, "interrupts_raised")
    target.start(WRITE | NOTIFY, [(0, PAGE)], data=b"moved")
    wait_for(lambda: counted(b, "interrupts_raised") > raised, "the frame to arrive")
    b.change(adapter.parameter(b.link, "interrupts"), "direct")
    b.reset()
    check(target.user.status() in (Status.SUCCESS, Status.DROPPED), "the status is neither success nor a drop")
    target.owner.expect(b"moved")
    ping_pong(target.user, target.owner)
    target.user.expect_nothing()


@test(ours="ab", needs=["model", "sdp", "one guest"])
@ksft_variants([KsftNamedVariant(mode, mode) for mode in ("hard", "late", "remote")])
def interrupts(a: Host, b: Host, mode: str) -> None:
    a.change(adapter.parameter(a.link, "interrupts"), mode)
    counter = "remote_calls" if mode == "remote" else "hard_calls"
    before = counted(a, counter)
    ends = connect(a, b)
    exchange(*ends)
    a.reset()
    exchange(*ends)
    stream_traffic.ping_pong(*stream_traffic.connect(a, b))
    check(counted(a, counter) > before + 10, f"{counter} has hardly moved")


@test(ours="ab", needs=["model", "siw"])
def workarounds_for_siw_are_its_own(a: Host, b: Host) -> None:
    hosts, is_siw = one_for_each_kernel(a, b), not adapter.vendor(a.link)

    def total(name: str) -> int:
        return sum(counted(host, name) for host in hosts)
    kicks, fences = total("empty_writes"), total("fenced_sends")
    target = Target(a, b, 256 * KIB)
    target.register()
    target.transfer(READ, [(0, 256 * KIB)])
    # The first kick is due after 50 ms.
    time.sleep(0.5)
    check_equal(total("empty_writes") > kicks, is_siw, "the peer was kicked")
    check_equal(total("fenced_sends") > fences, not is_siw, "the message was fenced, and not held back")


def set_default_tos(host: Host, tos: int) -> None:
    system.mount_once("configfs", "/sys/kernel/config")
    host.run_afterwards(f"rmdir {CM_CONFIG}/{host.device}")
    host.run(f"mkdir {CM_CONFIG}/{host.device}")
    host.change(f"{CM_CONFIG}/{host.device}/ports/1/default_roce_tos", tos)


def classes_of(host: Host, use) -> set[int]:
    """The DSCPs of the SENDs that the host's kernel emits meanwhile."""
    host.run("nft flush set ip classes seen")
    use()
    listed = host.run("nft -n list set ip classes seen").partition("elements = {")[2].partition("}")[0]
    return {int(word, 0) for word in listed.replace(",", " ").split()}


@test(ours="ab", needs=["rxe", "sdp", "stock kernel"], adds_connections=True)
def default_traffic_class(a: Host, b: Host) -> None:
    for host in a, b:
        host.call(set_default_tos, 26 << 2)
    a.run_afterwards("nft delete table ip classes")
    # Opcode 4 of the BTH is an RC SEND of one packet.
    a.run(["nft", "table ip classes { set seen { type dscp; flags dynamic; }; "
           "chain out { type filter hook postrouting priority 0; "
           "udp dport 4791 @th,64,8 4 add @seen { ip dscp }; }; }"])
    check_equal(classes_of(a, lambda: connect(a, b)), {26}, "RDS")
    listener, client = stream_traffic.listen(b), a.stream()
    # In one guest it would otherwise connect from b's own device, and send no packet.
    client.bind((a.address, 0))
    ends = client.connect_to(listener.getsockname()), listener.accept_one()
    check_equal(classes_of(a, lambda: stream_traffic.ping_pong(*ends)), {26}, "SDP")
    check(10 in classes_of(a, lambda: connect(a, b, tos=10 << 2)), "a lane has lost its own class")
