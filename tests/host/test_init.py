"""agsh init: the starting manifest fits the project, and works as it is."""

import tomllib

import pytest


@pytest.fixture
def site(site):
    # agsh asks a package manager's registry where its files are. Nothing can listen on this port.
    site.env["https_proxy"] = "socks5h://127.0.0.1:0"
    site.manifest = site.workspace / "agsh.toml"
    return site


@pytest.mark.parametrize(
    ("files", "add_ons"),
    [
        (["Makefile"], []),
        (["Cargo.toml"], ["rust"]),
        (["pyproject.toml", "web/package.json"], ["python", "node"]),
        (["go.mod", "server/pom.xml"], ["go", "java"]),
        ([".cache/package.json"], []),
    ],
)
def test_the_roles_fit_the_project(site, files, add_ons):
    for name in files:
        (site.workspace / name).parent.mkdir(exist_ok=True)
        (site.workspace / name).touch()
    result = site.agsh("init")
    assert result.returncode == 0, result.stderr
    assert "agsh run --manifest agsh.toml" in result.stdout
    assert tomllib.loads(site.manifest.read_text())["extends"] == ["engineer", *add_ons, "project"]
    assert site.agsh("check", "agsh.toml").returncode == 0


def test_the_manifest_hides_secrets_and_protects_itself(site):
    site.agsh("init")
    assert not site.allows("read", "api/.env.production")
    assert site.allows("read", "api/.env.example")
    assert not site.allows("write", "agsh.toml")
    assert site.allows("write", "main.c")


def test_an_existing_manifest_is_left_alone(site):
    site.manifest.write_text("mine")
    result = site.agsh("init")
    assert result.returncode == 1
    assert "agsh.toml exists" in result.stderr
    assert site.manifest.read_text() == "mine"
