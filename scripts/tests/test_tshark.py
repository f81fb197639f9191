# SPDX-License-Identifier: GPL-2.0
"""Wireshark's dissector agrees that our RoCE traffic is SDP. It runs outside the guest, where it is quick."""

from ipaddress import ip_address

from support import PROJECT, MakeCase

HELLO, HELLO_ACK, DISCONN, DATA = 0x00, 0x01, 0x02, 0xFF
HEADER, SIZE, ROUNDS = 16, 200, 10
CAPTURE = f"""set -e
    # With the default length, its ring would hold only a few packets.
    tcpdump -Z root -U --immediate-mode -s 512 -i $NETDEV_A -w $SHARE/sdp.pcap udp 2>/tmp/tcpdump &
    tcpdump=$!
    until grep -qs listening /tmp/tcpdump; do sleep 0.1; done
    exec 3< <(rdsctl bench socket serve --port 4100 $ADDR_B)
    read -r _ <&3
    rdsctl bench socket run --port 4100 --round-trip --size {SIZE} --count {ROUNDS} --local $ADDR_A $ADDR_B
    until grep -Eq '^closes +2$' /sys/kernel/debug/sdp/counters; do sleep 0.1; done
    # Once this is in the file, so is all before it.
    until grep -q last-packet $SHARE/sdp.pcap; do
        python3 -c "import socket as s; u = s.socket(type=s.SOCK_DGRAM)
u.setsockopt(s.SOL_SOCKET, s.SO_BINDTODEVICE, b'$NETDEV_A'); u.sendto(b'last-packet', ('$ADDR_B', 9))"
    done
    kill $tcpdump
    wait $tcpdump
    grep -q '^0 packets dropped' /tmp/tcpdump"""
# The request, the reply and the sends. It takes the empty data of the other CM messages for a Hello.
SHOWN = "infiniband_sdp && (infiniband.cm.req || infiniband.cm.rep || infiniband.bth.opcode == 4)"
FIELDS = ["bsdh.mid", "bsdh.len", "bsdh.mseq", "hh.majv", "hh.minv", "hh.ipv", "hh.src_ip", "hh.dst_ip"]


class Dissector(MakeCase):
    def test_our_headers_decode(self) -> None:
        (PROJECT / "build").mkdir(exist_ok=True)
        share = self.directory(dir=PROJECT / "build")
        self.make("run", CMD=CAPTURE, SHARE=share, TIMEOUT=120)
        fields = " ".join(f"-e infiniband_sdp.{name}" for name in FIELDS)
        # Only in a second pass does it know, at the first packets, what the connection is for.
        command = f"tshark -2 -r {share.relative_to(PROJECT)}/sdp.pcap -Y '{SHOWN}' -T fields -e ip.src {fields}"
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
