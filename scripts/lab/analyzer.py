# SPDX-License-Identifier: GPL-2.0
"""`make rust-analyzer`: the kernel's description of its own crates, with ours added, in the host's paths."""

import json
import re
import subprocess
from typing import Any

from .build import Workshop, inside
from .report import LabError, say
from .settings import Variables
from .toolchain import PROJECT

OUTPUT = PROJECT / "rust-project.json"
KBUILD_CRATE = re.compile(r"^\$\(eval \$\(call crate,(\w+),([\w/]+)\.o,?([\w ]*)\)\)$", re.MULTILINE)
# What Kbuild gives every crate.
GIVEN = ["core", "kernel", "pin_init", "zerocopy", "zerocopy_derive"]
# Asked for an external module that has no crates, the kernel lists only its own.
DESCRIBE = ('mkdir /tmp/none && touch /tmp/none/Kbuild && make -s -C /lab/kernel "$@" M=/tmp/none rust-analyzer >&2 '
            '&& cat /tmp/none/rust-project.json')


def add_our_crates(crates: list[dict[str, Any]], modules: str) -> None:
    index = {crate["display_name"]: number for number, crate in enumerate(crates)}
    settings = [*crates[index["kernel"]]["cfg"], "MODULE"]
    for name, root, used in KBUILD_CRATE.findall((PROJECT / "Kbuild").read_text()):
        index[name] = len(crates)
        crates.append({
            "display_name": name, "root_module": f"/lab/project/{root}.rs", "edition": "2021", "cfg": settings,
            "is_workspace_member": True, "is_proc_macro": False,
            "deps": [{"crate": index[other], "name": other} for other in [*GIVEN, *used.split()]],
            "env": {"RUST_MODFILE": name, "RDMA_ULP_OBJ": modules, "OBJTREE": "/lab/kernel"},
        })


def run(_: Variables) -> int:
    workshop = Workshop.open()
    modules = inside(workshop.modules("production"))
    argv = ["bash", "-c", DESCRIBE, "-", *workshop.kernel.make_variables]
    done = subprocess.run(workshop.command(argv), stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise LabError("the kernel could not describe its crates")
    project = json.loads(done.stdout)
    add_our_crates(project["crates"], modules)
    places = {f"/lab/{name}": path for name, path in {"project": PROJECT, **workshop.kernel.mounts}.items()}
    places["/usr"] = workshop.root.path / "usr"
    quoted = re.compile(f'"({"|".join(places)})(?=[/"])')
    OUTPUT.write_text(quoted.sub(lambda match: json.dumps(str(places[match[1]]))[:-1], json.dumps(project, indent=1)))
    say(f"wrote {OUTPUT}")
    return 0
