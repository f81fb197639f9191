# SPDX-License-Identifier: GPL-2.0
"""tshark decodes our RoCE traffic: SDP by its own dissector, RDS by ours. It is quicker outside the guest."""

import os
from ipaddress import ip_address

from support import PROJECT, MakeCase

HELLO, HELLO_ACK, DISCONN, DATA = 0x00, 0x01, 0x02, 0xFF
HEADER, SIZE, ROUNDS = 16, 200, 10
CAPTURE = """set -e
    # With the default length, its ring would hold only a few packets.
    tcpdump -Z root -U --immediate-mode -s 2048 -i $NETDEV_A -w $SHARE/traffic.pcap udp 2>/tmp/tcpdump &
    tcpdump=$!
    until grep -qs listening /tmp/tcpdump; do sleep 0.1; done
    {traffic}
    # Once this is in the file, so is all before it.
    until grep -q last-packet $SHARE/traffic.pcap; do
        python3 -c "import socket as s; u = s.socket(type=s.SOCK_DGRAM)
u.setsockopt(s.SOL_SOCKET, s.SO_BINDTODEVICE, b'$NETDEV_A'); u.sendto(b'last-packet', ('$ADDR_B', 9))"
    done
    kill $tcpdump
    wait $tcpdump
    grep -q '^0 packets dropped' /tmp/tcpdump"""
SDP_TRAFFIC = f"""modprobe sdp
    exec 3< <(rdsctl bench socket serve --port 4100 $ADDR_B)
    read -r _ <&3
    rdsctl bench socket run --port 4100 --round-trip --size {SIZE} --count {ROUNDS} --local $ADDR_A $ADDR_B
    until grep -Eq '^closes +2$' /sys/kernel/debug/sdp/counters; do sleep 0.1; done"""
RDS_TRAFFIC = """python3 -c "import os, socket as s
a, b = (s.socket(s.AF_RDS, s.SOCK_SEQPACKET) for _ in range(2))
a.bind((os.environ['ADDR_A'], 4001)); b.bind((os.environ['ADDR_B'], 4002))
for number in range(1, 51): a.sendto(b'message %d' % number, b.getsockname())
for _ in range(50): b.recv(100)"
"""
# The request, the reply and the sends. It takes the empty data of the other CM messages for a Hello.
SHOWN = "infiniband_sdp && (infiniband.cm.req || infiniband.cm.rep || infiniband.bth.opcode == 4)"
FIELDS = ["bsdh.mid", "bsdh.len", "bsdh.mseq", "hh.majv", "hh.minv", "hh.ipv", "hh.src_ip", "hh.dst_ip"]


class Dissector(MakeCase):
    def capture(self, traffic):
        (PROJECT / "build").mkdir(exist_ok=True)
        share = self.directory(dir=PROJECT / "build")
        self.make("run", CMD=CAPTURE.format(traffic=traffic), SHARE=share, TIMEOUT=120)
        return share.relative_to(PROJECT) / "traffic.pcap"

    def test_rds_decodes(self):
        fields = " ".join(f"-e rds_rdma.{name}" for name in ("kind", "cm.features", "sequence", "dport", "data"))
        # As root it loads no script, and an ordinary user's toolchain root has no other user.
        command = f"""cp tools/wireshark/rds_rdma.lua {self.capture(RDS_TRAFFIC)} /tmp; cd /tmp
            chmod a+r rds_rdma.lua traffic.pcap
            setpriv --reuid 65534 --regid 65534 --clear-groups \\
                tshark -X lua_script:rds_rdma.lua -r traffic.pcap -Y rds_rdma.kind -T fields {fields}"""
        lines = self.make("toolchain" if os.geteuid() == 0 else "run", CMD=command).stdout.splitlines()
        packets = [line.split("\t") for line in lines]
        self.assertEqual([packet[:2] for packet in packets[:2]], [["handshake", "0x1f"]] * 2)
        self.assertIn("control", [packet[0] for packet in packets])
        messages = set()
        for kind, _, numbers, ports, data in packets:
            if kind in ("message", "pack"):
                # A pack's own header comes before its records.
                heads = list(zip(numbers.split(","), ports.split(",")))[kind == "pack":]
                payloads = map(bytes.fromhex, data.split(","))
                messages |= {(int(number), port, payload) for (number, port), payload in zip(heads, payloads)}
        self.assertEqual(messages, {(number, "4002", b"message %d" % number) for number in range(1, 51)})

    def test_sdp_decodes(self):
        capture = self.capture(SDP_TRAFFIC)
        fields = " ".join(f"-e infiniband_sdp.{name}" for name in FIELDS)
        # Only in a second pass does it know, at the first packets, what the connection is for.
        command = f"tshark -2 -r {capture} -Y '{SHOWN}' -T fields -e ip.src {fields}"
        lines = self.make("toolchain", CMD=command).stdout.splitlines()
        packets = [dict(zip(["source", *FIELDS], line.split("\t"))) for line in lines]
        hellos, acks = ([it for it in packets if int(it["bsdh.mid"], 0) == mid] for mid in (HELLO, HELLO_ACK))
        self.assertTrue(hellos and acks, packets)

        hello, ack, rest = hellos[0], acks[0], [it for it in packets if it not in hellos + acks]
        self.assertEqual([int(hello[name], 0) for name in ("bsdh.len", "hh.majv", "hh.minv", "hh.ipv")], [92, 2, 2, 4])
        # It shows an IPv4 address as the IPv6 one of the same number.
        self.assertEqual([int(ip_address(hello[name])) for name in ("hh.src_ip", "hh.dst_ip")],
                         [int(ip_address(it["source"])) for it in (hello, ack)])
        self.assertEqual(int(ack["bsdh.len"], 0), 196)
        for end in hello["source"], ack["source"]:
            # By number, as the device may send a packet again.
            sent = {int(it["bsdh.mseq"], 0): (int(it["bsdh.mid"], 0), int(it["bsdh.len"], 0))
                    for it in rest if it["source"] == end}
            self.assertEqual(list(sent), list(range(1, len(sent) + 1)))
            # A fifth more warm up.
            self.assertEqual(list(sent.values()).count((DATA, HEADER + SIZE)), ROUNDS + ROUNDS // 5)
            self.assertIn((DISCONN, HEADER), sent.values())
