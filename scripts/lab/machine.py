# SPDX-License-Identifier: GPL-2.0
"""What a guest is made of: its virtme-ng command line and its environment."""

import fcntl
import functools
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from .kernel import Kernel
from .settings import VENDORS, Settings

KVM_CREATE_VM = 0xAE01
# Emulated `rep movsb` counts one instruction for each byte, which no real processor would.
EMULATED_CPU = "max,-erms,-fsrm,-fsrs,-fzrm,-fsrc,-la57"
DRIVERS = {"rxe": "rdma_rxe", "siw": "siw"}
CONTROL_ADDRESSES = {"a": "198.51.100.1", "b": "198.51.100.2"}
ENDS = {
    "a": {"ADDR": "192.0.2.1", "ADDR6": "2001:db8::1", "LINKLOCAL": "fe80::5054:ff:fe00:a", "MAC": "52:54:00:00:00:0a"},
    "b": {"ADDR": "192.0.2.2", "ADDR6": "2001:db8::2", "LINKLOCAL": "fe80::5054:ff:fe00:b", "MAC": "52:54:00:00:00:0b"},
}


@functools.cache
def kvm_works() -> bool:
    """/dev/kvm can exist where the processor cannot run a guest."""
    if not re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        return False
    try:
        with open("/dev/kvm", "r+b", buffering=0) as kvm:
            os.close(fcntl.ioctl(kvm, KVM_CREATE_VM, 0))
    except OSError:
        return False
    return True


def accelerated(settings: Settings) -> bool:
    return kvm_works() and not settings.icount


def environment(settings: Settings, role: str, boot: int) -> dict[str, str]:
    variables = {
        "PATH": "/lab/project/build/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin",
        "HOME": "/tmp", "LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1",
        "SHARE": "/lab/share", "KSRC": "/lab/source",
        "C_MODULE": "/lab/kernel/net/rds/rds_rdma.ko", "MODULE_DIR": "/lab/run/modules",
        "GUESTS": str(settings.guests), "MODULE": settings.module, "LOADED_MODULE": settings.module_of(role),
        "LINK": settings.link, "KERNEL": settings.kernel, "BUILD": settings.build, "MTU": str(settings.mtu),
        "ICOUNT": str(int(settings.icount)), "RELAY": str(int(settings.relay)), "SEED": str(settings.seed),
        "BOOT": str(boot), "SLOW_RXE": str(int(settings.slow_rxe)), "MEMORY": str(settings.memory_mib),
        "ADAPTER": settings.adapter, "DMA": "bounce" if settings.bounce else "direct",
        "INTERRUPTS": settings.interrupts, "PORTS": str(settings.ports),
    }
    for end, addresses in ENDS.items():
        variables |= {f"{name}_{end.upper()}": value for name, value in addresses.items()}
    if settings.guests == 1:
        for end in ENDS:
            variables[f"NETDEV_{end.upper()}"] = f"veth_{end}"
            variables[f"RDMA_DEV_{end.upper()}"] = f"{settings.link}_{end}"
        return variables
    peer = "b" if role == "a" else "a"
    variables |= {f"LOCAL_{name}": value for name, value in ENDS[role].items()}
    variables |= {f"PEER_{name}": value for name, value in ENDS[peer].items()}
    return variables | {"ROLE": role, "NETDEV": "eth0", "RDMA_DEV": f"{settings.link}_{role}",
                        "PEER_MODULE": settings.module_of(peer), "CONTROL_LOCAL_ADDR": CONTROL_ADDRESSES[role],
                        "CONTROL_PEER_ADDR": CONTROL_ADDRESSES[peer]}


def write_environment(home: Path, variables: Mapping[str, str]) -> None:
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    (home / "environment").write_bytes(os.fsencode(exports))


def network_options(settings: Settings, role: str) -> list[str]:
    """eth0 carries RDMA. eth1 has no RDMA device and no relay, so tests can talk through an outage."""
    def card(name: str, mac: str, relayed: bool, more: str = "") -> list[str]:
        if relayed:
            stream = f"server=off,addr.path=/lab/run/relay-{role}"
        else:
            stream = f"{'server=on' if role == 'a' else 'server=off,reconnect-ms=100'},addr.path=/lab/run/{name}"
        # status=off keeps the carrier up while the peer is away: rxe does not get over losing it.
        return ["-netdev", f"stream,id={name},addr.type=unix,{stream}",
                "-device", f"virtio-net-pci,netdev={name},mac={mac},status=off,romfile={more}"]

    # rxe frees packets with interrupts off, which those of a page pool do not allow. This mode has no pool.
    unpooled = f",mrg_rxbuf=off,host_mtu={max(settings.mtu, 9000)}"
    return (card("eth0", ENDS[role]["MAC"], settings.relay, unpooled)
            + card("eth1", f"52:54:00:00:01:0{role}", False))


def qemu_options(settings: Settings, role: str, home: str, terminal: bool) -> list[str]:
    # virtme-ng would discard the console.
    options = ["-set", f"chardev.console.path={home}/console", "-device", "virtio-serial-pci,id=lab",
               "-chardev", f"socket,id=control,path={home}/control",
               "-device", "virtserialport,bus=lab.0,name=lab.control,chardev=control"]
    if terminal:
        options += ["-chardev", f"socket,id=terminal,path={home}/terminal",
                    "-device", "virtconsole,bus=lab.0,chardev=terminal"]
    if not accelerated(settings):
        options += ["-cpu", EMULATED_CPU]
    if settings.icount:
        # A clock that jumps over idle time would time out on a peer, whose clock is another.
        options += ["-icount", f"shift=0,sleep={'off' if settings.guests == 1 else 'on'}"]
    if settings.guests == 2:
        options += network_options(settings, role)
    return options


def adapter_arguments(settings: Settings) -> list[str]:
    """modprobe takes a module's parameters from the kernel's command line. The other link's model is `generic`."""
    if settings.adapter == "none":
        return []
    arguments = [f"{driver}.interrupts={settings.interrupts}" for driver in DRIVERS.values()]
    if settings.adapter in VENDORS:
        arguments.append(f"{DRIVERS[settings.link]}.adapter={settings.adapter}")
    return arguments + (["swiotlb=131072,force"] if settings.bounce else [])


def virtme_command(settings: Settings, role: str, home: str, kernel: Kernel, terminal: bool) -> list[str]:
    """`home` is the guest's own directory, as the toolchain root sees it."""
    kernel_arguments = [
        "root=/dev/root", "rootflags=version=9p2000.L,trans=virtio,access=any,cache=loose,msize=512000",
        "loglevel=5", "printk.devkmsg=on", "no_timer_check",
        # While one emulated processor switches a PCI device's BARs on or off, QEMU can misdirect another's MMIO.
        # That one then loses its timer, or QEMU aborts. So the agent starts the others, after the drivers have probed.
        "maxcpus=1",
        "BASH_ENV=/lab/project/scripts/guest/trim-init.sh",
        f"virtme_link_mods=/lab/run/{settings.module_of(role)}/lib/modules/{kernel.release}",
        *adapter_arguments(settings), *settings.append,
    ]
    return [
        "virtme-run", "--kdir", "/lab/kernel", "--mods", "none", "--name", role,
        "--cpus", str(settings.cpus), "--memory", f"{settings.memory_mib}M",
        # Under emulation, virtiofs makes the guest's programs crash at random.
        "--force-9p", "--disable-microvm", *([] if accelerated(settings) else ["--disable-kvm"]),
        "--overlay-rwdir", "/etc", "--overlay-rwdir", "/lab/project", "--rwdir", "/lab/share=/lab/share",
        *(f"--kopt={argument}" for argument in kernel_arguments),
        "--script-sh", f"exec env -i /lab/project/scripts/guest/agent.sh {home}",
        "--qemu-opts", *qemu_options(settings, role, home, terminal),
        *(["-initrd", "/lab/kernel/initramfs"] if kernel.has_initramfs else []),
    ]
