"""Each package is installed, does the main job and is removed: `cargo xtask slow-test package`.

The guest is Debian, whichever its processor. So rpm knows of no other package there, and cannot resolve dependencies.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from guest.conftest import tree
from support.agsh import Agsh
from support.guest import new_directory
from support.installed import output, run_main_job

__all__ = ["tree"]

DEB, RPM, TARBALL = (os.environ[f"AGSH_{kind}"] for kind in ("DEB", "RPM", "TARBALL"))
# The prefix, and the commands that install and remove. man-db's trigger would take minutes here.
WAYS = {
    "rpm": ("/usr", f"rpm --install --nodeps {RPM}", "rpm --erase --nodeps agsh"),
    "deb": ("/usr", f"dpkg --no-triggers --install {DEB}", "dpkg --no-triggers --purge agsh"),
    "tarball": (
        "/usr/local",
        f"tar -xf {TARBALL} -C /usr/local --strip-components=1; systemd-sysusers agsh.conf; "
        "systemd-tmpfiles --create agsh.conf; systemctl enable --now agsh.socket agsh.service",
        "systemctl disable --now agsh.socket agsh.service; rm /usr/local/bin/agsh*",
    ),
}


@pytest.fixture(scope="module", autouse=True)
def host_without_agsh():
    assert "guest_init=systemd" in Path("/proc/cmdline").read_text(), "this is not the guest that was asked for"
    os.unlink("/usr/local/bin/agsh")
    shutil.rmtree(Path(os.environ["AGSH_BIN"]).parent)


@pytest.mark.parametrize("way", WAYS)
def test_a_package_installs_does_the_main_job_and_leaves_the_log(tree, way):
    prefix, install, remove = WAYS[way]
    subprocess.run(["sh", "-ec", install], check=True)
    agsh = Agsh(new_directory(), binary=f"{prefix}/bin/agsh")
    assert output("systemctl", "is-enabled", "agsh.socket", "agsh.service").split() == ["enabled"] * 2
    assert Path(prefix, "share/man/man1/agsh-run.1.gz").exists()
    run_main_job(agsh, tree)
    assert os.readlink(f"/proc/{agsh.services()['enforcer']}/exe") == f"{prefix}/bin/agshd"
    subprocess.run(["sh", "-ec", remove], check=True)
    assert (agsh.services(), Path(agsh.binary).exists(), (agsh.state / "log.sqlite").exists()) == ({}, False, True)


def test_the_rpm_is_for_this_processor_and_needs_no_newer_c_library_than_rhel_9_has():
    query = ["rpm", "--query", "--package", RPM]
    assert output(*query, "--queryformat", "%{ARCH}") == os.uname().machine
    needs = output(*query, "--requires").splitlines()
    assert "libseccomp.so.2()(64bit)" in needs
    assert max(int(line.split("GLIBC_2.")[1].split(")")[0].split(".")[0]) for line in needs if "GLIBC_2." in line) <= 34
    assert "/etc/agsh/daemon.toml root -rw-------" in output(
        *query, "--queryformat", "[%{FILENAMES} %{FILEUSERNAME} %{FILEMODES:perms}\n]"
    )
