"""The role `keys`, with a real ssh server, ssh agent and gpg agent."""

import socket
import subprocess

import pytest

from support.agsh import as_user, eventually

COMMIT = "git commit -q --allow-empty -m Signed"


@pytest.fixture
def ssh_agent(person):
    person.env["SSH_AUTH_SOCK"] = str(person.home / ".ssh/agent")
    person.types("mkdir -m 700 ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/work; git init -qb main; agsh init")
    with subprocess.Popen(["ssh-agent", "-Da", person.env["SSH_AUTH_SOCK"]], **as_user(person.name)) as agent:
        eventually((person.home / ".ssh/agent").exists, "the agent listens")
        person.types("ssh-add ~/.ssh/work")
        yield
        agent.terminate()


@pytest.fixture
def port(person, ssh_agent):
    """That of an ssh server which takes the user's key."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    person.types("ssh-keygen -qt ed25519 -N '' -f ~/host-key")
    settings = [f"ListenAddress=127.0.0.1:{port}", f"HostKey={person.home}/host-key", "StrictModes=no", "PidFile=none"]
    settings += [f"AuthorizedKeysFile={person.home}/.ssh/work.pub"]
    command = ["/usr/sbin/sshd", "-De", "-f", "/dev/null", *(f"-o{it}" for it in settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, **as_user(person.name)) as server:
        assert b"listening" in server.stderr.readline()
        yield port
        server.terminate()


def test_git_pushes_over_ssh_to_the_users_remote_and_reads_no_key(person, port):
    config = f"Host work\n HostName 127.0.0.1\n Port {port}\n IdentityFile ~/.ssh/work\n IdentitiesOnly yes\n"
    person.has({".ssh/config": config})
    person.types(f"ssh-keyscan -Hp {port} 127.0.0.1 >~/.ssh/known_hosts; git init -q --bare ~/remote.git")
    person.types(f"git remote add origin work:{person.home}/remote.git; {COMMIT}")
    assert person.runs("git push origin main").returncode != 0
    person.runs_unnoticed("git push -u origin main; git fetch", "--role", "keys")
    assert person.types("git -C ~/remote.git log --format=%s main") == "Signed\n"
    found = person.runs(
        "grep -rs 'PRIVATE KEY' ~/.ssh/work ~/.local/state/agsh/*/keys.d || echo none", "--role", "keys"
    )
    assert found.stdout == "none\n"


def test_a_remote_that_a_run_added_is_not_reached(person, port):
    person.runs_unnoticed(f"git remote add other ssh://127.0.0.1:{port}/a", "--role", "keys")
    why = f"agsh why --manifest agsh.toml --role keys connect 127.0.0.1:{port} >/dev/null && echo yes || echo no"
    assert person.types(why) == "no\n"
    assert person.types(f"git config --unset remote.other.addedByRun; {why}") == "yes\n"


def test_a_commit_is_signed_with_an_ssh_key(person, ssh_agent):
    person.types("git config gpg.format ssh; git config commit.gpgsign true; git config user.signingkey '~/.ssh/work'")
    assert person.runs(COMMIT).returncode != 0
    person.runs_unnoticed(COMMIT, "--role", "keys")
    person.types("echo me@example.org $(cat ~/.ssh/work.pub) >~/signers")
    person.types("git -c gpg.ssh.allowedSignersFile=$HOME/signers verify-commit HEAD")


def test_a_commit_is_signed_with_gpg_and_the_key_cannot_be_exported(person):
    person.types("gpg --batch --passphrase '' --quick-generate-key 'Me <me@example.org>' ed25519 >/dev/null 2>&1")
    try:
        person.types("git init -q; git config commit.gpgsign true; agsh init")
        assert person.runs(COMMIT).returncode != 0
        person.runs_unnoticed(COMMIT, "--role", "keys")
        person.types("git verify-commit HEAD")
        export = "gpg --batch --armor --export-secret-keys"
        assert "PRIVATE KEY" in person.types(export)
        found = person.runs(f"{export}; cat ~/.gnupg/private-keys-v1.d/*", "--role", "keys")
        assert found.stdout == ""
    finally:
        person.types("gpgconf --kill all")
