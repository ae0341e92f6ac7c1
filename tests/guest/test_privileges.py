"""What runs as root, and for how long."""

import os
import pwd
import socket
import subprocess
from pathlib import Path

import pytest

from support.agsh import PATIENCE, Agsh, copy_binaries, eventually
from support.guest import new_directory

pytestmark = pytest.mark.one_kernel("oldest")


@pytest.mark.parametrize("job", ["seal", "unattended"])
def test_a_helper_has_dropped_root_for_good_while_it_waits_for_its_first_byte(agsh, job):
    alice = pwd.getpwnam("alice")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        helper = agsh.start("internal", job, str(alice.pw_uid), str(alice.pw_gid), stdin=theirs, stderr=subprocess.PIPE)
        status = Path(f"/proc/{helper.pid}/status")
        eventually(lambda: "Uid:" + f"\t{alice.pw_uid}" * 4 in status.read_text(), "the helper is alice")
        for line in ["Gid:" + f"\t{alice.pw_gid}" * 4, "CapPrm:\t" + "0" * 16, "CapBnd:\t" + "0" * 16]:
            assert line in status.read_text()
    helper.communicate(timeout=PATIENCE)
    assert helper.returncode == 1


def test_root_starts_no_binary_that_belongs_to_another_user():
    agsh = Agsh(new_directory(), new_directory(), binary=copy_binaries(new_directory()))
    assert agsh.cli("daemon", "--check").returncode == 0
    worker, alice = Path(agsh.binary).with_name("agsh-worker"), pwd.getpwnam("alice")
    os.chown(worker, alice.pw_uid, alice.pw_gid)
    refused = agsh.cli("daemon", "--on-demand")
    assert refused.returncode == 1 and f"{worker} belongs to uid {alice.pw_uid}" in refused.stderr
