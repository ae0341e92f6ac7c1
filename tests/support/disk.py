"""A small ext4 disk in a guest, which can be filled and can lose its power."""

import contextlib
import fcntl
import os
import struct
import subprocess

from support.agsh import eventually
from support.guest import new_directory

# It stops the file system at once, without writing its journal or any cached data.
EXT4_IOC_SHUTDOWN, NO_LOG_FLUSH = 0x8004587D, 2


class Disk:
    def __init__(self, path, mebibytes=64):
        self.path, self.image = path, new_directory() / "disk.img"
        path.mkdir(exist_ok=True)
        subprocess.run(["mkfs.ext4", "-q", "-b", "4096", self.image, f"{mebibytes}M"], check=True, capture_output=True)
        self.mount()

    def mount(self):
        # Only a sync commits the journal.
        subprocess.run(["mount", "-o", "loop,commit=600", self.image, self.path], check=True)

    def unmount(self):
        """A run that is ending may still have it in its namespace."""
        subprocess.run(["umount", self.path], check=True)
        attached = ["losetup", "--associated", self.image]
        eventually(lambda: not subprocess.check_output(attached), "the disk is free")

    def cut_power(self):
        """Mount it again to see what has survived."""
        descriptor = os.open(self.path, os.O_RDONLY)
        fcntl.ioctl(descriptor, EXT4_IOC_SHUTDOWN, struct.pack("I", NO_LOG_FLUSH))
        os.close(descriptor)

    def fill(self, leave=0, as_root=False):
        """Takes all that a user could, but `leave` bytes. Root also takes the blocks that are kept for it."""
        with open(self.path / "filler", "ab") as file:
            for piece in (1 << 20, 4096):
                with contextlib.suppress(OSError):
                    while as_root or os.statvfs(self.path).f_bavail * 4096 >= leave + piece:
                        os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, piece)

    def empty(self):
        (self.path / "filler").unlink()
        os.sync()
