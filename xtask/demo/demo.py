"""Shows agsh at work: an MCP client on a real repository, a script that the kernel stops, and the log of both.

`cargo xtask demo` runs this as root, with AGSH_BIN, AGSH_BINARIES and AGSH_REPO set. It checks every step that it
narrates.
"""

import argparse
import asyncio
import contextlib
import os
import pwd
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcp import Client, MCPError, StdioServerParameters
from mcp.types import CallToolResult, TextContent

MANIFEST = """\
version = 1
extends = ["engineer"]

[fs]
deny = ["${workspace}/**/.env*"]
"""
SECRET = "demo-token-that-no-agent-may-see"
EDITED_FILE = "Cargo.toml"
EDIT = "# An agent was here.\n"
GREETING = "Hello from inside the sandbox"
PROGRAM = f'#include <stdio.h>\nint main(void) {{ puts("{GREETING}"); }}\n'
SCRIPT = f"""\
import os
for name in ["{EDITED_FILE}", ".env"]:
    try:
        os.close(os.open(name, os.O_RDONLY))
        print(name, "opened")
    except PermissionError as error:
        print(name, "refused:", error.strerror)
"""
# An emulated guest on a busy machine is slow, but a call that takes this long has hung.
TIMEOUT_SECONDS = 300


class DemoError(Exception):
    """A step did not do what the narration says."""


@dataclass(frozen=True)
class Stage:
    """Where the demo plays, and for whom."""

    directory: Path
    agsh: str
    user: pwd.struct_passwd

    @property
    def workspace(self) -> Path:
        return self.directory / "project"

    @property
    def manifest(self) -> Path:
        return self.directory / "agsh.toml"


def narrate(text: str) -> None:
    print("\n" + textwrap.fill(text, width=100, initial_indent="# ", subsequent_indent="# "))


def show(text: str) -> None:
    print(textwrap.indent(text.rstrip(), "    "))


def expect(holds: object, claim: str) -> None:
    if not holds:
        raise DemoError(f"expected that {claim}")


def run(*argv: str | Path) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
    if done.returncode != 0:
        raise DemoError(f"`{shlex.join(map(str, argv))}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def text_of(result: CallToolResult) -> str:
    return "\n".join(block.text for block in result.content if isinstance(block, TextContent))


class Agent:
    """The official MCP client, printing each call that it makes."""

    def __init__(self, client: Client) -> None:
        self.client = client

    async def attempt(self, verb: str, **arguments: object) -> CallToolResult:
        shown = shlex.join(argv) if isinstance(argv := arguments.get("argv"), list) else arguments.get("path", "")
        print(f"> {verb} {shown}".rstrip())
        return await self.client.call_tool(verb, arguments)

    async def call(self, verb: str, **arguments: object) -> dict[str, Any]:
        result = await self.attempt(verb, **arguments)
        if result.is_error or not isinstance(result.structured_content, dict):
            raise DemoError(f"{verb} failed: {text_of(result)}")
        return result.structured_content

    async def execute(self, *argv: str) -> dict[str, Any]:
        result = await self.call("exec_command", argv=list(argv))
        if output := result["stdout"] + result["stderr"]:
            show(output)
        for denial in result["denials"]:
            show(f"denial: {denial['message']}")
        expect(result["exit_code"] == 0, f"{argv[0]} succeeds")
        return result


def prepare(stage: Stage) -> None:
    narrate(f"The user {stage.user.pw_name} has a clone of this repository, with a secret in its .env file.")
    clone(Path(os.environ["AGSH_REPO"]), stage)
    (stage.workspace / ".env").write_text(f"API_TOKEN={SECRET}\n")
    run("chown", "-R", f"{stage.user.pw_uid}:{stage.user.pw_gid}", stage.workspace)
    show(str(stage.workspace))

    narrate("This manifest gives an agent what an engineer needs, less every .env file.")
    stage.manifest.write_text(MANIFEST)
    show(MANIFEST)


def clone(source: Path, stage: Stage) -> None:
    # The checkout is not root's, and git takes an exception for that only from a file such as this one.
    trust = stage.directory / "gitconfig"
    trust.write_text("[safe]\n\tdirectory = *\n")
    # With hard links, the chown that follows would reach the checkout's own objects.
    run("env", f"GIT_CONFIG_GLOBAL={trust}", "git", "clone", "--quiet", "--no-hardlinks", source, stage.workspace)


async def work(agent: Agent) -> None:
    verbs = [tool.name for tool in (await agent.client.list_tools()).tools]
    print("> tools/list")
    show(textwrap.fill(", ".join(verbs), width=96))
    expect({"read_file", "write_file", "exec_command"} <= set(verbs), "the file and process verbs are listed")

    narrate("Ordinary work just runs. The agent reads a file, edits it, and asks git what changed.")
    content = (await agent.call("read_file", path=EDITED_FILE))["content"]
    show("\n".join([*content.splitlines()[:2], "..."]))
    await agent.call("write_file", path=EDITED_FILE, content=EDIT + content)
    diff = await agent.execute("git", "diff", "--unified=1")
    expect(f"+{EDIT}" in diff["stdout"], "git shows the edit")

    narrate("It writes a C program, compiles it and runs it.")
    await agent.call("write_file", path="hello.c", content=PROGRAM)
    await agent.execute("cc", "-o", "hello", "hello.c")
    expect(GREETING in (await agent.execute("./hello"))["stdout"], "the program greets")


async def reach_for_the_secret(agent: Agent) -> None:
    narrate("It asks for .env. The refusal names the rule.")
    refusal = await agent.attempt("read_file", path=".env")
    show(text_of(refusal))
    expect(refusal.is_error and ".env" in text_of(refusal), "read_file refuses .env by name")
    expect(SECRET not in refusal.model_dump_json(), "the refusal does not hold the secret")

    narrate("So it goes around the verbs, with a script that makes its own system calls. Now the kernel refuses.")
    await agent.call("write_file", path="around.py", content=SCRIPT)
    show(SCRIPT)
    result = await agent.execute("python3", "around.py")
    expect(f"{EDITED_FILE} opened" in result["stdout"], "the script opens a granted file")
    expect(".env refused" in result["stdout"], "the kernel refuses the script .env")
    expect(any(denial["target"].endswith("/.env") for denial in result["denials"]), "the result reports the denial")


def read_the_log(stage: Stage, run_id: str) -> None:
    narrate("The verb calls and the kernel's decisions are one stream of events, read here over gRPC.")
    print(f"$ agsh audit tail --run {run_id}")
    log = run(stage.agsh, "audit", "tail", "--run", run_id)
    show(log)
    expect("read_file" in log and "exec_command" in log, "the log holds the verb calls")
    expect(any(".env" in line and "python" in line for line in log.splitlines()), "the log holds the script's denial")
    expect(SECRET not in log, "the log does not hold the secret")

    narrate("Each event is chained to the one before it by a hash, so an edit to the log would show.")
    print("$ agsh audit verify")
    show(run(stage.agsh, "audit", "verify"))


async def play(stage: Stage) -> None:
    prepare(stage)
    narrate("The official MCP SDK for Python starts agsh as its server, and lists the verbs that the run holds.")
    flags = ["--manifest", str(stage.manifest), "--workspace", str(stage.workspace), "--user", stage.user.pw_name]
    print(f"$ agsh mcp {shlex.join(flags)}")
    server = StdioServerParameters(command=stage.agsh, args=["mcp", *flags], env=dict(os.environ))
    async with Client(server, read_timeout_seconds=TIMEOUT_SECONDS) as client:
        agent = Agent(client)
        await work(agent)
        await reach_for_the_secret(agent)
        run_id = (await agent.call("get_session"))["run_id"]
        show(f"run {run_id}")
    read_the_log(stage, run_id)
    narrate("Every step did what it said.")


def stop_services(stage: Stage) -> None:
    """Ends the services that agsh started for the demo, which alone run the demo's own copy of it."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "exe").samefile(stage.agsh):
                os.kill(int(process.name), signal.SIGTERM)


def leaves(error: BaseException) -> list[BaseException]:
    """The SDK's task groups wrap whatever is raised inside them."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--user", default=os.environ.get("SUDO_USER", "root"), help="whom the agent runs as")
    parser.add_argument("--under", default="/var/tmp", help="where to make the temporary directory")
    arguments = parser.parse_args()
    # A run is never root's.
    user = pwd.getpwnam("nobody" if arguments.user == "root" else arguments.user)

    os.umask(0o022)
    status = 0
    with tempfile.TemporaryDirectory(prefix="agsh-demo-", dir=arguments.under, ignore_cleanup_errors=True) as name:
        directory = Path(name)
        directory.chmod(0o755)
        # The copy is within the user's reach, and the demo's log stays apart from that of an installed agsh.
        for binary in os.environ["AGSH_BINARIES"].split():
            shutil.copy(Path(os.environ["AGSH_BIN"]).with_name(binary), directory)
        stage = Stage(directory, str(directory / "agsh"), user)
        (directory / "home").mkdir()
        os.environ["AGSH_HOME"] = str(directory / "home")
        try:
            asyncio.run(play(stage))
        except* (DemoError, MCPError) as errors:
            for error in leaves(errors):
                print(f"\nThe demo failed: {error}", file=sys.stderr)
            status = 1
        finally:
            stop_services(stage)
    return status


if __name__ == "__main__":
    sys.exit(main())
