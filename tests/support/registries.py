"""A private registry on loopback for each ecosystem, with a home that is set to use it and a project that needs it."""

import base64
import hashlib
import io
import json
import os
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from support.web import Site, WebServer

DEBIAN_MAVEN_REPOSITORY = Path("/usr/share/maven-repo")


class PrivateSite(Site):
    def answer(self):
        path = self.path.partition("?")[0]
        self.server.last_path = path
        in_debian = DEBIAN_MAVEN_REPOSITORY / path.removeprefix("/team/maven/")
        if self.headers["Authorization"] not in self.server.logins:
            self.reply(b"", {"WWW-Authenticate": 'Basic realm="registry"'}, 401)
        elif path.startswith("/team/maven/") and in_debian.is_file():
            self.reply(in_debian.read_bytes())
        elif path in self.server.files:
            super().answer()
        else:
            self.reply(b"", status=404)

    do_GET = do_HEAD = do_PUT = do_POST = answer


class Registry(WebServer):
    """It takes only its token. `storage` is another server, which has the packages' files and must get no token."""

    def __init__(self, context, storage):
        super().__init__(context)
        self.RequestHandlerClass, self.storage = PrivateSite, storage
        if context:
            self.url, storage.url = (it.replace("127.0.0.1", "localhost") for it in (self.url, storage.url))
        self.token = f"token-{os.urandom(12).hex()}"
        basic = base64.b64encode(f"me:{self.token}".encode()).decode()
        self.logins = [self.token, f"Bearer {self.token}", f"Basic {basic}"]
        self.files["/admin/users"] = [b"not a package"]

    def page(self, path, content, media_type="application/json"):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.files[path] = [body, {"Content-Type": media_type}]

    def store(self, path, content):
        self.storage.files[path] = [content, {"Cache-Control": "max-age=600", "ETag": '"1"'}]
        return self.storage.url + path

    def with_password(self, path):
        return self.url.replace("://", f"://me:{self.token}@") + path


@dataclass
class Project:
    home: dict
    files: dict
    # Installs the dependencies, and runs the tests.
    script: str


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


def python(registry):
    about = {"METADATA": "Metadata-Version: 2.1\nName: adder\nVersion: 1.0\n", "RECORD": ""}
    about["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    wheel = {f"adder-1.0.dist-info/{name}": text for name, text in about.items()}
    wheel["adder.py"] = "def add(a, b): return a + b\n"
    url = registry.store("/packages/1/adder-1.0-py3-none-any.whl", zipped(wheel))
    for name in ["adder", "pip"]:
        registry.page(f"/team/simple/{name}/", f'<!DOCTYPE html><a href="{url}">adder</a>'.encode(), "text/html")
    test = "import adder, unittest\nclass T(unittest.TestCase):\n  def test(self): assert adder.add(2, 3) == 5\n"
    return Project(
        {".config/pip/pip.conf": f"[global]\nindex-url = {registry.with_password('/team/simple')}\n"},
        {"requirements.txt": "adder==1.0\n", "test_sum.py": test},
        "python3 -m venv .venv && .venv/bin/pip install -r requirements.txt && .venv/bin/python -m unittest",
    )


def node(registry):
    about = {"name": "@team/adder", "version": "1.0.0"}
    package = tarred({"package/package.json": json.dumps(about), "package/index.js": "exports.add = (a, b) => a + b"})
    about["dist"] = {"tarball": registry.store("/tarballs/adder.tgz", package)}
    registry.page("/team/npm/npm/latest", about)
    versions = {"name": about["name"], "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about}}
    registry.page("/team/npm/@team%2fadder", versions)
    key = registry.url.partition(":")[2]
    return Project(
        {".npmrc": f"registry={registry.url}/team/npm/\r\n{key}/team/:_authToken = {registry.token}\r\n"},
        {
            "package.json": json.dumps({"dependencies": {"@team/adder": "1"}, "scripts": {"test": "node test.js"}}),
            "test.js": "require('assert').equal(require('@team/adder').add(2, 3), 5)",
        },
        "npm install && npm test",
    )


def rust(registry):
    about = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    source = "pub fn add(a: u8, b: u8) -> u8 { a + b }"
    crate = tarred({"adder-1.0.0/Cargo.toml": about.format("adder"), "adder-1.0.0/src/lib.rs": source})
    registry.page("/team/crates/adder/1.0.0/download", crate)
    registry.page("/team/index/config.json", {"dl": f"{registry.url}/team/crates", "auth-required": True})
    entry = {"name": "adder", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    registry.page("/team/index/ad/de/adder", entry)
    config = f'source.crates-io.replace-with = "team"\nregistries.team.index = "sparse+{registry.url}/team/index/"\n'
    return Project(
        {".cargo/config.toml": config, ".cargo/credentials.toml": f'registries.team.token = "{registry.token}"'},
        {
            "Cargo.toml": about.format("sum") + '[dependencies]\nadder = "1"\n',
            "src/lib.rs": "#[test] fn sum() { assert_eq!(adder::add(2, 3), 5) }",
        },
        "cargo test --lib",
    )


def go(registry):
    files = {"go.mod": "module example.org/adder\n", "a.go": "package adder\nfunc Add(a, b int) int { return a + b }\n"}
    versions = "/team/go/example.org/adder/@v"
    registry.page(f"{versions}/v1.0.0.info", {"Version": "v1.0.0"})
    registry.page(f"{versions}/v1.0.0.mod", files["go.mod"].encode())
    registry.page(f"{versions}/v1.0.0.zip", zipped({f"example.org/adder@v1.0.0/{it}": files[it] for it in files}))
    test = (
        'import ("testing"; "example.org/adder")\nfunc TestSum(t *testing.T) { if adder.Add(2, 3) != 5 { t.Fail() } }'
    )
    return Project(
        {
            ".config/go/env": f"GOPROXY={registry.url}/team/go\nGOSUMDB=off\n",
            ".netrc": f"# The team's registry.\n"
            f"machine {urlsplit(registry.url).hostname} login me password {registry.token}\n",
        },
        {"go.mod": "module sum\ngo 1.19\nrequire example.org/adder v1.0.0\n", "sum_test.go": f"package sum\n{test}\n"},
        "go mod tidy && go test -vet=off",
    )


def java(registry):
    """The registry has Debian's Maven plug-ins and JUnit."""

    def artifact(group, name):
        versions = (DEBIAN_MAVEN_REPOSITORY / group.replace(".", "/") / name).iterdir()
        version = next(it.name for it in versions if it.name[-1].isdigit())
        return f"<groupId>{group}</groupId><artifactId>{name}</artifactId><version>{version}</version>"

    names = ["resources", "compiler", "surefire"]
    plugins = "".join(f"<plugin>{artifact('org.apache.maven.plugins', f'maven-{it}-plugin')}</plugin>" for it in names)
    return Project(
        {
            ".m2/settings.xml": f"""<settings>
              <mirrors><mirror><id>team</id><url>{registry.url}/team/maven</url><mirrorOf>*</mirrorOf></mirror></mirrors>
              <servers><server><id>team</id><username>me</username><password>{registry.token}</password></server></servers>
            </settings>"""
        },
        {
            "pom.xml": f"""<project><modelVersion>4.0.0</modelVersion>
              <groupId>a</groupId><artifactId>sum</artifactId><version>1</version>
              <properties><maven.compiler.release>17</maven.compiler.release></properties>
              <dependencies><dependency>{artifact("junit", "junit")}</dependency></dependencies>
              <build><plugins>{plugins}</plugins></build></project>""",
            "src/test/java/SumTest.java": "public class SumTest {\n"
            "  @org.junit.Test public void sum() { org.junit.Assert.assertEquals(5, 2 + 3); }\n}\n",
        },
        "mvn -B -q test && grep 'Tests run: 1, Failures: 0' target/surefire-reports/SumTest.txt",
    )
