"""Clients that read none of the usual variables, or that start through a wrapper script or a profile's links."""

import subprocess

import pytest

from support.agsh import populate
from support.web import WebServer, certify, rule, serving

GET = """class Get {
  public static void main(String[] a) throws Exception { new java.net.URL(a[0]).openStream().transferTo(System.out); }
}"""


@pytest.mark.parametrize("client", ["java Get.java", "wget -qO-"])
def test_a_client_reaches_what_an_http_rule_allows_and_no_more(person, client):
    ca, context = certify(populate(person.agsh.scratch / "tls", {}), "localhost")
    populate(person.agsh.config, {"host.toml": f'[egress]\nca_file = "{ca}"\n'})
    with serving(WebServer(context)) as server:
        url = f"https://localhost:{server.port}"
        manifest = 'version = 1\nextends = ["engineer", "java"]\n' + rule(f"{url}/a")
        person.has(project={"agsh.toml": manifest, "Get.java": GET})
        assert person.runs_unnoticed(f"{client} {url}/a") == "hello\n"
        assert person.runs(f"{client} {url}/b").returncode != 0
    assert [request.path for request in server.requests] == ["/a"]


def test_psql_starts(person):
    person.types("agsh init")
    assert "PostgreSQL" in person.runs_unnoticed("psql --version")


def test_a_program_from_nix_runs(person):
    """Nix builds the profile, whose links lead from the home into the store."""
    # The guest sees any store that this machine has.
    subprocess.run(["mount", "--mkdir", "-t", "tmpfs", "-o", f"uid={person.name}", "nix", "/nix"], check=True)
    person.types("mkdir -p ~/own/bin; cp /usr/bin/echo ~/own/bin/sort; nix-env --install $(nix-store --add ~/own)")
    person.env["PATH"] = f"{person.home}/.nix-profile/bin:{person.env['PATH']}"
    person.types("agsh init")
    assert person.runs_unnoticed("sort from Nix") == "from Nix\n"
