"""An installation that trusts the tests' CA, with two HTTPS servers and a secret for the first."""

from types import SimpleNamespace

from support.agsh import populate
from support.web import WebServer, certify, serving

TOKEN = "tok/en+Value=7f3a9c51e2d84b06"


def open_web(stack, agsh, directory, settings=""):
    ca, context = certify(directory, "localhost", "127.0.0.1", "api.test")
    populate(agsh.config, {"host.toml": f'[egress]\nca_file = "{ca}"\n{settings}'})
    server, other = (stack.enter_context(serving(WebServer(context))) for _ in range(2))
    web = SimpleNamespace(agsh=agsh, server=server, other=other, url=server.url, ca=ca, context=context)
    set_secret(agsh, "api", TOKEN, "--origin", web.url)
    return web


def owner(agsh):
    """The flag that names the runs' user, if that is not the caller."""
    return agsh.run_flags[2:]


def set_secret(agsh, name, value, *flags):
    done = agsh.cli("secret", "set", name, *flags, *owner(agsh), input=value)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def peak_memory(agsh):
    """The broker's, in MiB."""
    with open(f"/proc/{agsh.services()['broker']}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10
