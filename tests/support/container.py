"""A container of Podman's in a guest. Its image is the guest's own root file system."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from support.agsh import PATIENCE, Agsh, populate
from support.guest import KERNEL, active_lsms, doctor, new_directory

# The guest has no systemd and no journal, and cannot keep images on its root.
PODMAN = ["podman", "--cgroup-manager=cgroupfs", "--events-backend=none", "--runtime=runc", "--storage-driver=vfs"]
PODMAN += ["--root=/scratch/podman"]
SHARED = ["/scratch", "/home", "/opt/guest", "/usr/lib/python3.11"]
# It adopts and reaps the services, as `--init` would.
INIT = ["sh", "-c", "while :; do sleep 1000; done"]
# As docs/containers.md has them.
ADDED = ["SYS_ADMIN", *["NET_ADMIN"] * (KERNEL < (6, 9)), *["SYSLOG"] * ("bpf" not in active_lsms().split(","))]
LEAST = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETPCAP", "SETUID", *ADDED]
ENOUGH = f"--cap-add={','.join(ADDED)}"


def podman(*args):
    return subprocess.check_output([*PODMAN, *map(str, args)], text=True, timeout=PATIENCE).strip()


class Container(Agsh):
    """Its commands are root's, by way of `podman exec`, and its runs are alice's."""

    def __init__(self, name, flags, has_hosts_bpffs=KERNEL < (6, 9), network="none"):
        if has_hosts_bpffs:
            subprocess.run(["mount", "--make-shared", "/sys/fs/bpf"], check=True)
            flags = [*flags, "--volume=/sys/fs/bpf:/sys/fs/bpf:rslave"]
        top = populate(new_directory(), {"upper/": "", "work/": ""})
        # Under /scratch, the container would see each of its files by two paths.
        self.name, self.root = name, populate(f"/run/images/{name}", {})
        layers = f"lowerdir=/,upperdir={top}/upper,workdir={top}/work"
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "image", self.root], check=True)
        subprocess.run(["rm", "-rf", *(self.root / it for it in ("var/lib/agsh", "var/lib/agsh-keys", "etc/agsh"))])
        flags = [*flags, *(f"--volume={path}:{path}:rbind" for path in SHARED)]
        flags += [f"--network={network}", f"--hostname={name}"]
        flags += [f"--env={key}" for key in os.environ if key.startswith("AGSH_") or key in ("PATH", "LANG")]
        self.id = podman("run", "--detach", f"--name={name}", *flags, "--rootfs", self.root, *INIT)
        self.enter = [*PODMAN, "exec", "--interactive", name]
        command = shlex.join([*self.enter, os.environ["AGSH_BIN"]])
        populate(top, {"agsh": f'#!/bin/sh\nPATH=/usr/sbin:/usr/bin exec {command} "$@"\n'})
        super().__init__(top, run_flags=["--user", "alice"], binary=top / "agsh")
        self.config = self.root / "etc/agsh"

    def shell(self, script, timeout=PATIENCE):
        command = [*self.enter, "sh", "-c", script]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout)

    def follow_the_doctor(self):
        """Makes the mounts that `agsh doctor` asks for, and returns their commands."""
        fixes = " ".join(check["fix"] for check in doctor(self).values() if not check["ok"])
        commands = re.findall(r"`(mount [^`]*)`", fixes)
        done = self.shell(" && ".join(commands))
        assert done.returncode == 0, done.stderr
        return commands

    def cgroup(self):
        """Its directory on the host."""
        (found,) = Path("/sys/fs/cgroup").glob(f"*/libpod-{self.id}")
        return found

    def remove(self):
        podman("rm", "--force", "--ignore", "--time=0", self.name)
