"""Makes ext4 on a RAM disk the root of a mount namespace.

Time does not repeat for what is read over 9p or from the guest's own disk: while the guest waits for the host, its
clock jumps to the next timer.
"""

import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path

from effort import amount

TOP = Path("/mnt/bench")
USER = pwd.getpwnam("alice")
WORKSPACE = "/work"
# A tmpfs.
MEMORY = "/memory"
PROGRAMS = ["bwrap", "cat", "git", "grep", "mkdir", "mv", "rm", "sh", "tar", "true"]
FILES = ["/etc/passwd", "/etc/group", "/etc/ld.so.cache", "/usr/bin/busybox"]
# The disk is filled at once, so that it takes no more memory later.
FORMAT = f"""
modprobe brd rd_nr=1 rd_size=786432 && dd if=/dev/zero of=/dev/ram0 bs=1M count={amount(768)} oflag=direct status=none
mkfs.ext4 -q -b 4096 -E nodiscard,assume_storage_prezeroed=1 /dev/ram0 && mount --mkdir /dev/ram0 {TOP}
mount --mkdir -t tmpfs memory {TOP}{MEMORY}
"""
PIVOT = f"""
cd {TOP} && mount -t proc proc proc && mount -t tmpfs -o mode=755 run run
mount --rbind /sys sys && mount --rbind /dev dev && pivot_root . old
/usr/bin/busybox umount -l /old && echo ready && exec /usr/bin/busybox cat
"""


def outside(path: str) -> Path:
    """A path of the new root, as this process reaches it."""
    return TOP / path.lstrip("/")


def copy(source: str, path: str) -> None:
    if not outside(path).exists():
        outside(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, outside(path))


class Root:
    def __init__(self) -> None:
        subprocess.run(["sh", "-ec", FORMAT], check=True)
        for directory in ["dev", "old", "proc", "run", "sys", "tmp", "var/lib", USER.pw_dir]:
            outside(directory).mkdir(parents=True)
        os.chown(outside(USER.pw_dir), USER.pw_uid, USER.pw_gid)
        programs = {f"/usr/bin/{name}": f"/usr/bin/{name}" for name in PROGRAMS}
        for name in os.environ["AGSH_BINARIES"].split():
            programs[str(Path(os.environ["AGSH_BIN"]).with_name(name))] = f"/usr/bin/{name}"
        programs[os.environ["AGSH_METER"]] = "/usr/bin/meter"
        libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
        for source, path in [*programs.items(), *((path, path) for path in FILES + libraries)]:
            copy(source, path)
        outside("/etc/nsswitch.conf").write_text("passwd: files\ngroup: files\n")
        pipe = subprocess.PIPE
        self.holder = subprocess.Popen(["unshare", "--mount", "sh", "-ec", PIVOT], stdin=pipe, stdout=pipe)
        assert self.holder.stdout and self.holder.stdout.readline() == b"ready\n"
        # The figures are for a host, and agsh takes another root than the first process's for a container. A mount over
        # / shows as that process's root, while every process outside keeps the files that it had.
        subprocess.run(["mount", "--bind", TOP, "/"], check=True)

    def command(self, *words: str, as_root: bool = False, directory: str = WORKSPACE) -> list[str]:
        user = [] if as_root else [f"--setuid={USER.pw_uid}", f"--setgid={USER.pw_gid}"]
        enter = ["nsenter", f"--target={self.holder.pid}", "--mount", f"--wdns={directory}", *user]
        return ["env", "-i", "PATH=/usr/bin", f"HOME={USER.pw_dir}", *enter, *words]

    def output(self, *words: str, directory: str = WORKSPACE) -> str:
        return subprocess.check_output(self.command(*words, directory=directory), stdin=subprocess.DEVNULL, text=True)

    def numbers(self, *words: str, directory: str = WORKSPACE) -> list[int]:
        return [int(line) for line in self.output(*words, directory=directory).split()]

    def write(self, files: dict[str, str], directory: str = WORKSPACE) -> None:
        for name, text in files.items():
            path = outside(directory) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        self.give_away(directory)

    def give_away(self, directory: str) -> None:
        """Gives the new files to the user. Changing the others again would make git read them all anew."""
        subprocess.run(["chown", "-R", "--from=root", "alice:", outside(directory)], check=True)
        os.sync()
