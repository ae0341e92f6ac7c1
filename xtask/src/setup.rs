//! `cargo xtask setup`: installs what is missing, and nothing else.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;

use crate::arch::Arch;
use crate::cache::Cache;
use crate::checkout::{BINARIES, Checkout};
use crate::process::{Run as _, SYSTEM_PATH, both, command, find, progress};
use crate::{apt, qemu, toolchain};

/// Debian's own, which every user of a guest can run.
pub const SYSTEM_PYTHON: &str = "/usr/bin/python3";
/// An SDK from the era of MCP in which a session began with `initialize`, and an engine that needs it.
const OLD_MCP: &str = "hermes-agent[mcp]==0.19.0\nmcp==1.26.0\n";
/// The agents that only `slow-test agents` runs. Codex is in `package.json`.
const NPM_AGENTS: [&str; 3] = ["@anthropic-ai/claude-code@2.1.358", "@google/gemini-cli@0.72.0", "opencode-ai@1.19.5"];
const AIDER: &str = "aider-chat==0.86.2\n";
const MCP_SERVERS: &str = "mcp-server-git==2026.10.19\nmcp-server-fetch==2026.10.24\n";

const BUILD_PACKAGES: &[&str] = &["gcc", "libc6-dev", "libseccomp-dev", "pkgconf"];
const DEMO_PACKAGES: &[&str] =
    &["binutils", "ca-certificates", "cpio", "e2fsprogs", "git", "kmod", "python3-venv", "xz-utils", "zstd"];
const TEST_PACKAGES: &[&str] = &[
    "bpftool",
    "btrfs-progs",
    "curl",
    "chromium",
    "dosfstools",
    "faketime",
    "libpython3.11-testsuite",
    "make",
    "openssl",
    "postgresql",
    "procps",
    "shellcheck",
    "sqlite3",
    "sudo",
    "strace",
    "tmux",
    "tzdata",
    "xfsprogs",
];
/// The toolchains of `slow-test projects`, and the plug-ins that its Maven registry serves.
const PROJECT_PACKAGES: &[&str] = &[
    "default-jdk-headless",
    "gnupg",
    "golang-go",
    "junit4",
    "libmaven-compiler-plugin-java",
    "libmaven-resources-plugin-java",
    "libsurefire-java",
    "maven",
    "nix-bin",
    "openssh-client",
    "openssh-server",
    "pre-commit",
    "wget",
];

/// What to set up for. Each tier includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
pub enum Tier {
    /// `cargo build`
    Build,
    /// Also guests and the demo
    Demo,
    /// Also the tests and the linters
    Tests,
}

/// A checkout, and what was set up for it.
pub struct Tools {
    pub checkout: Checkout,
    pub cache: Cache,

    /// The virtual environment of `tests/requirements.txt`, from `Tier::Demo` up.
    venv: Option<PathBuf>,
    /// The one with the older MCP SDK and Hermes, in `Tier::Tests`.
    pub old_mcp_venv: Option<PathBuf>,
    /// What `package.json` lists, in `Tier::Tests`.
    pub node_modules: Option<PathBuf>,
    /// Further directories for guests, each with its name there.
    pub for_guests: Vec<(&'static str, PathBuf)>,
}

impl Tools {
    pub fn set_up(tier: Tier) -> Result<Self> {
        ensure!(cfg!(target_os = "linux"), "agsh builds only on Linux");
        ensure!(tier == Tier::Build || Arch::HOST == Arch::Amd64, "guests, tests and linters need an x86-64 machine");
        let (checkout, cache) = (Checkout::find()?, Cache::open()?);
        toolchain::select(&checkout)?;
        apt::install(&cache, &packages(Tier::Build))?;
        toolchain::add_source(&cache)?;
        if tier >= Tier::Tests {
            toolchain::add_component("clippy", "bin/cargo-clippy")?;
            toolchain::add_component("rustfmt", "bin/cargo-fmt")?;
        }
        toolchain::install_llvm(&cache)?;
        // apt, pip and npm each keep one core busy at most, so bpf-linker is built meanwhile.
        let install_the_rest = || {
            apt::install(&cache, &packages(tier))?;
            (tier >= Tier::Demo).then(|| qemu::set_up(&cache, Arch::HOST)).transpose()?;
            let requirements = || fs::read_to_string(checkout.root.join("tests/requirements.txt"));
            let main = || make_venv(&cache, "venv", &requirements().context("cannot read tests/requirements.txt")?);
            let old = || make_venv(&cache, "venv-old-mcp", OLD_MCP);
            let node = || install_node_modules(&cache, &checkout);
            let (venv, old_mcp_venv) =
                both(|| (tier >= Tier::Demo).then(main).transpose(), || (tier >= Tier::Tests).then(old).transpose())?;
            Ok((venv, old_mcp_venv, (tier >= Tier::Tests).then(node).transpose()?))
        };
        let ((), (venv, old_mcp_venv, node_modules)) =
            both(|| toolchain::install_bpf_linker(&cache), install_the_rest)?;
        Ok(Self { checkout, cache, venv, old_mcp_venv, node_modules, for_guests: Vec::new() })
    }

    pub fn with_agents(mut self) -> Result<Self> {
        let from_npm = || {
            self.cache.entry("agents", NPM_AGENTS, |directory| {
                progress(format_args!("Installing agents in {}", directory.display()));
                // Their install scripts put the program for this processor in place.
                npm("install", directory).arg("--prefix").arg(directory).args(NPM_AGENTS).run()
            })
        };
        let (agents, aider) = both(from_npm, || make_venv(&self.cache, "venv-aider", AIDER))?;
        self.for_guests.extend([("agents", agents), ("venv-aider", aider)]);
        Ok(self)
    }

    /// Adds real MCP servers to what guests get.
    pub fn with_servers(mut self) -> Result<Self> {
        let servers = make_venv(&self.cache, "venv-servers", MCP_SERVERS)?;
        self.for_guests.push(("venv-servers", servers));
        Ok(self)
    }

    pub fn install_toolchains(&self) -> Result<()> {
        apt::install(&self.cache, PROJECT_PACKAGES)
    }

    pub fn venv(&self) -> Result<PathBuf> {
        self.venv.clone().context("this task did not set up Python")
    }

    /// The variables that tell a test or the demo on this machine where things are. A guest has its own.
    pub fn host_environment(&self) -> Result<Vec<(&'static str, PathBuf)>> {
        let mut variables = vec![
            ("AGSH_BIN", self.checkout.agsh()),
            ("AGSH_BINARIES", BINARIES.join(" ").into()),
            ("AGSH_REPO", self.checkout.root.clone()),
            ("AGSH_TOOLCHAIN", toolchain::sysroot()?),
            ("AGSH_PYTHON", self.venv()?.join("bin/python")),
        ];
        variables.extend(self.old_mcp_venv.iter().map(|venv| ("AGSH_PYTHON_OLD_MCP", venv.join("bin/python"))));
        variables.extend(self.node_modules.clone().map(|modules| ("AGSH_NODE_MODULES", modules)));
        Ok(variables)
    }
}

fn packages(tier: Tier) -> Vec<&'static str> {
    let mut packages = BUILD_PACKAGES.to_vec();
    if tier >= Tier::Demo {
        packages.extend(DEMO_PACKAGES);
    }
    if tier >= Tier::Tests {
        packages.extend(TEST_PACKAGES);
        // Any node will do, unless it lies in a home directory, where a guest's users cannot reach it.
        if find("node", SYSTEM_PATH).is_none() {
            packages.push("nodejs");
        }
        if command("npm").arg("--version").read().is_err() {
            packages.push("npm");
        }
        if find("npm", SYSTEM_PATH).is_none() {
            packages.push("npm");
        }
    }
    packages
}

fn install_node_modules(cache: &Cache, checkout: &Checkout) -> Result<PathBuf> {
    let read = |name| fs::read_to_string(checkout.root.join(name)).map(|text| (name, text));
    let files = [read("package.json")?, read("package-lock.json")?];
    let directory = cache.entry("node", &files, |directory| {
        progress(format_args!("Installing Node packages in {}", directory.display()));
        files.iter().try_for_each(|(name, text)| fs::write(directory.join(name), text))?;
        npm("ci", directory).arg("--ignore-scripts").run()
    })?;
    Ok(directory.join("node_modules"))
}

fn npm(action: &str, directory: &Path) -> Command {
    let mut npm = command("npm");
    npm.args([action, "--no-audit", "--no-fund", "--loglevel=error"]).current_dir(directory).stdout(std::io::stderr());
    npm
}

pub fn make_venv(cache: &Cache, name: &str, requirements: &str) -> Result<PathBuf> {
    let interpreter = fs::canonicalize(SYSTEM_PYTHON).with_context(|| format!("cannot find {SYSTEM_PYTHON}"))?;
    cache.entry(name, (interpreter, requirements), |venv| {
        progress(format_args!("Installing Python packages in {}", venv.display()));
        let list = venv.join("requirements.txt");
        fs::write(&list, requirements)?;
        command(SYSTEM_PYTHON).args(["-m", "venv"]).arg(venv).run()?;
        command(venv.join("bin/python"))
            // A guest cannot keep the byte code that it compiles, and compiles very slowly.
            .args(["-m", "pip", "install", "--compile", "--disable-pip-version-check", "--requirement"])
            .arg(list)
            .env_remove("PYTHONPYCACHEPREFIX")
            .stdout(std::io::stderr())
            .run()
    })
}
