//! `cargo xtask slow-test`: the checks that take too long for `cargo xtask test`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::guest::{self, Guest, Processors};
use crate::kernel::{Kernel, Series};
use crate::process::{Run as _, both, command, find, for_each_line, forward, is_on_path, progress, quote};
use crate::selection::Selection;
use crate::setup::{Tier, Tools, make_venv};
use crate::suite::{self, Boot, Outcome};
use crate::{apt, build, demo, package, release, test};

/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_mins(40);

#[derive(clap::Args, Clone)]
#[group(skip)]
pub struct Args {
    name: Suite,
    /// For `package` and `install`, use the build that the tests use, which is quicker to make
    #[arg(long)]
    debug: bool,
    /// The kernel to boot: a series such as 6.1, 6.18 or 7.3, or `newest` [default: 6.12, for `kernels` all, and for `arm64` also the newest]
    #[arg(long)]
    kernel: Option<Series>,
    /// For pytest
    #[arg(last = true, value_name = "PYTEST ARGS")]
    pytest: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// The tests of tests/guest and tests/host that are marked `long`
    Long,
    /// The tests of the hooks on every kernel, with and without `bpf` in the LSM list
    Kernels,
    /// The tests of tests/guest and the demo, in arm64 guests
    Arm64,
    /// Both tiers in Podman's containers, in a guest
    Containers,
    /// Real agents, by their own commands and as engines, in a guest
    Agents,
    /// Real toolchains, registries, hooks, key agents and MCP servers under the manifest from `agsh init`, in a guest
    Projects,
    /// The tests of files and processes from Python's own library, with and without a sandbox, in a guest
    Cpython,
    /// Tenzir receives 100,000 events through faults, and grpcurl reads them. The Sigma rules and the dashboard are
    /// tried
    Pipeline,
    /// Seeded kills, full disks, power cuts, damage, floods, clock steps and racing writers, here and in a guest
    Faults,
    /// Every package, and the upgrade to the .deb from the first release, in guests that are booted with systemd
    Package,
    /// What `cargo install --git` makes of the last commit runs the main job in a guest
    Install,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let tools = Tools::set_up(Tier::Tests)?;
    match args.name {
        Suite::Long => test::run_long(&tools, &args.pytest, args.kernel),
        Suite::Kernels => kernels(&tools, args),
        Suite::Arm64 => arm64(&tools, args),
        Suite::Containers => {
            both(|| apt::install(&tools.cache, &["podman", "runc"]), || tools.checkout.build())?;
            containers(&tools, args)
        }
        Suite::Agents => {
            tools.checkout.build()?;
            in_guest(&tools.with_agents()?, args, "", "true", "tests/agents")
        }
        Suite::Projects => {
            both(|| tools.install_toolchains(), || tools.checkout.build())?;
            in_guest(&tools.with_servers()?, args, "", "true", "tests/projects")
        }
        Suite::Cpython => {
            tools.checkout.build()?;
            in_guest(&tools, args, "", "true", "-s tests/cpython")
        }
        Suite::Pipeline => pipeline(&tools, args),
        Suite::Faults => faults(&tools, args),
        Suite::Package => packages(&tools, args),
        Suite::Install => {
            let installed = install(&tools, args)?;
            let prepare = format!("rm \"${{AGSH_BIN%/*}}\"/* && cp {}/* \"${{AGSH_BIN%/*}}\"", quote(installed));
            in_guest(&tools, args, "", &prepare, "tests/guest/test_main_job.py")
        }
    }
}

fn kernels(tools: &Tools, args: &Args) -> Result<ExitCode> {
    const HOOK_TESTS: &[&str] = &["-m", "not one_kernel"];
    let selection = Selection::parse(&args.pytest)?;
    let all = args.kernel.as_ref().map_or(Series::ALL.as_slice(), std::slice::from_ref);
    let fetch = || all.iter().map(|&series| Kernel::fetch(&tools.cache, series)).collect::<Result<Vec<_>>>();
    let (mut kernels, ()) = both(fetch, || tools.checkout.build())?;
    // The newest is often the last of those with a number.
    kernels.dedup_by_key(|kernel| kernel.series);

    let mut boots: Vec<_> = kernels.iter().map(|kernel| Boot::with_bpf(kernel, HOOK_TESTS)).collect();
    let chosen = args.kernel.unwrap_or(Series::DEFAULT);
    if let Some(kernel) = kernels.iter().find(|kernel| kernel.series == chosen && chosen < suite::ALWAYS_PREEMPTIBLE) {
        let name = format!("{chosen} guest, without bpf");
        boots.push(Boot { name, append: suite::WITHOUT_BPF.into(), ..Boot::with_bpf(kernel, HOOK_TESTS) });
        boots.push(Boot { name: format!("{chosen} no_bpf, preemptible"), ..Boot::without_bpf(kernel).only_refusal() });
    }
    boots.extend(kernels.iter().map(Boot::without_bpf));
    Ok(suite::report(suite::run_all(tools, &selection, &boots)))
}

fn containers(tools: &Tools, args: &Args) -> Result<ExitCode> {
    let all = || in_guest(tools, args, "", "true", "tests/containers");
    if args.kernel.is_some() || !args.pytest.is_empty() {
        return all();
    }
    // Which capabilities and mounts are needed depends on the kernel, and on how it was booted.
    let on_other_hosts = || {
        for (kernel, append) in [(Series::OLDEST, ""), (Series::DEFAULT, suite::WITHOUT_BPF), (Series::Newest, "")] {
            let pytest = ["-k", "least or each_missing or bpffs"].map(String::from).into();
            let code = in_guest(
                tools,
                &Args { kernel: Some(kernel), pytest, ..args.clone() },
                append,
                "true",
                "tests/containers",
            )?;
            ensure!(code == ExitCode::SUCCESS, "the tests of containers failed on Linux {kernel} {append}");
        }
        Ok(())
    };
    Ok(both(all, on_other_hosts)?.0)
}

fn arm64(tools: &Tools, args: &Args) -> Result<ExitCode> {
    let selection = Selection::parse(&args.pytest)?;
    let series = args.kernel.map_or(vec![Series::DEFAULT, Series::Newest], |only| vec![only]);
    let fetch = || {
        test::compile_guest_tests(tools)?;
        series.iter().map(|&series| Kernel::fetch_for(&tools.cache, Arch::Arm64, series)).collect::<Result<Vec<_>>>()
    };
    let (kernels, _) = both(fetch, || build::binaries(tools, Arch::Arm64, false))?;
    let mut boots = match kernels.as_slice() {
        [older, newest] => {
            vec![Boot::with_bpf(older, &["--share=oldest"]), Boot::with_bpf(newest, &["--share=newest"])]
        }
        all => all.iter().map(|kernel| Boot::with_bpf(kernel, &[])).collect(),
    };
    // Debian builds its 6.12 for arm64 without preemption, and its later kernels with it.
    for kernel in kernels.iter().filter(|kernel| kernel.series == Series::DEFAULT && args.pytest.is_empty()) {
        let hooks = Boot::with_bpf(kernel, &["-k", "test_files or test_exec or test_sockets or test_processes"]);
        boots.push(Boot { name: format!("{} without bpf", kernel.name()), append: suite::WITHOUT_BPF.into(), ..hooks });
    }
    if let Some(kernel) = kernels.first().filter(|_| args.pytest.is_empty()) {
        // These test the Landlock tier's mounts, and the calls of git's that differ on arm64. The guest may open too few
        // files for the limit on mounts.
        let more =
            ["tests/host/test_landlock_mounts.py", "tests/host/test_file_writes.py", "-k", "not number_of_mounts"];
        let name = format!("{} landlock", kernel.name());
        boots.push(Boot { name, suite: "tests/host/test_git_guards.py", ..Boot::with_bpf(kernel, &more) });
    }
    let mut outcomes = suite::run_all(tools, &selection, &boots);
    for kernel in kernels.iter().filter(|_| args.pytest.is_empty()) {
        outcomes.push(Outcome::of(&format!("{} demo", kernel.name()), |tally| {
            let status = demo::in_guest(tools, kernel, "", forward)?;
            ensure!(status == 0, "the demo failed (exit status: {status})");
            tally.passed += 1;
            Ok(())
        }));
    }
    Ok(suite::report(outcomes))
}

fn packages(tools: &Tools, args: &Args) -> Result<ExitCode> {
    apt::install(&tools.cache, &["man-db", "systemd"])?;
    package::build(tools, &Arch::ALL, args.debug)?;
    let first = quote(release::first_package(tools)?);
    // Each suite starts from a host that has never had agsh.
    let boot = |arch, suite| {
        let directory = format!("{}/{}", guest::TARGET, package::DIRECTORY);
        let [deb, rpm, tarball] = package::names(arch).map(|name| format!("{directory}/{name}"));
        let prepare = format!("export AGSH_DEB={deb} AGSH_RPM={rpm} AGSH_TARBALL={tarball} AGSH_FIRST_DEB={first}");
        in_guest_of(arch, tools, args, guest::WITH_SYSTEMD, &prepare, suite)
    };
    let (fresh, upgraded) = both(|| boot(Arch::HOST, "tests/package"), || boot(Arch::HOST, "tests/upgrade"))?;
    let (amd64, arm64) = both(|| boot(Arch::Amd64, "tests/each_package"), || boot(Arch::Arm64, "tests/each_package"))?;
    Ok([fresh, upgraded, amd64, arm64].into_iter().find(|code| *code != ExitCode::SUCCESS).unwrap_or(ExitCode::SUCCESS))
}

fn pipeline(tools: &Tools, args: &Args) -> Result<ExitCode> {
    let checkout = &tools.checkout;
    let venv = make_venv(
        &tools.cache,
        "venv-pipeline",
        &fs::read_to_string(checkout.root.join("tests/pipeline/requirements.txt"))?,
    )?;
    checkout.build()?;
    let unfiltered = Args { pytest: Vec::new(), ..args.clone() };
    let caused = in_guest(tools, &unfiltered, "", "true", "tests/pipeline_guest")?;
    ensure!(caused == ExitCode::SUCCESS, "the guest has left no log for the Sigma rules");
    let series = Kernel::fetch(&tools.cache, args.kernel.unwrap_or(Series::DEFAULT))?.series;
    let incidents = checkout.target.join(format!("guest/{series}/incidents.sqlite"));
    let mut pytest = checkout.command(venv.join("bin/python"));
    pytest.args(["-m", "pytest", "-s", "tests/pipeline"]).args(&args.pytest).envs(tools.host_environment()?);
    pytest.env("AGSH_TENZIR", venv.join("bin/tenzir")).env("AGSH_INCIDENTS", incidents);
    pytest.env("AGSH_GRPCURL", find_or_fetch(tools, "grpcurl")?);
    pytest.env("AGSH_PROMETHEUS", find_or_fetch(tools, "prometheus")?).run()?;
    Ok(ExitCode::SUCCESS)
}

fn faults(tools: &Tools, args: &Args) -> Result<ExitCode> {
    tools.checkout.build()?;
    let mut pytest = tools.checkout.command(tools.venv()?.join("bin/python"));
    pytest.args(["-m", "pytest", "tests/faults"]).args(&args.pytest).envs(tools.host_environment()?);
    let on_the_host = pytest.run();
    let in_the_guest = in_guest(tools, args, "", "true", "tests/faults_guest")?;
    on_the_host.map(|()| in_the_guest)
}

/// Returns the program `name` from the `PATH`, or else from conda-forge.
fn find_or_fetch(tools: &Tools, name: &str) -> Result<PathBuf> {
    if let Some(found) = find(name, env::var_os("PATH").unwrap_or_default()) {
        return Ok(found);
    }
    ensure!(is_on_path("micromamba"), "put {name} on the PATH, or micromamba, which takes it from conda-forge");
    Ok(tools.cache.conda(name, name)?.join("bin").join(name))
}

/// Cargo clones the repository, and reads none of the checkout's files or settings. Returns the directory of the
/// binaries.
fn install(tools: &Tools, args: &Args) -> Result<PathBuf> {
    let (checkout, root) = (&tools.checkout, tools.checkout.target.join("installed"));
    progress("Installing the last commit with cargo");
    // Cargo takes its clones never to change, and tells a workspace's crates apart only by their paths within it. So it
    // would install an earlier build of them, be it of the checkout or of another commit. The dependencies can stay.
    let builds = root.join("target");
    let mut clean = checkout.command("cargo");
    clean.args(["clean", "--workspace"]).args((!args.debug).then_some("--release"));
    clean.arg("--target-dir").arg(&builds).run()?;
    let commit = checkout.command("git").args(["rev-parse", "HEAD"]).read()?;
    let mut cargo = command("cargo");
    cargo
        .args(["install", "agsh", "--locked", "--force", "--rev", &commit, "--git"])
        .arg(format!("file://{}", checkout.root.display()));
    cargo.args(args.debug.then_some("--debug")).arg("--root").arg(&root).arg("--target-dir").arg(&builds);
    cargo.current_dir(env::temp_dir()).run()?;
    Ok(root.join("bin"))
}

fn in_guest(tools: &Tools, args: &Args, append: &str, prepare: &str, suite: &str) -> Result<ExitCode> {
    in_guest_of(Arch::HOST, tools, args, append, prepare, suite)
}

fn in_guest_of(arch: Arch, tools: &Tools, args: &Args, append: &str, prepare: &str, suite: &str) -> Result<ExitCode> {
    // Every guest is given this build, even where the suite uses another.
    if !tools.checkout.output(arch, tools.checkout.profile).join("agsh").exists() {
        build::binaries(tools, arch, false)?;
    }
    let kernel = &Kernel::fetch_for(&tools.cache, arch, args.kernel.unwrap_or(Series::DEFAULT))?;
    let directory = Path::new(guest::REPO);
    let guest = Guest { tools, kernel, append, timeout: TIMEOUT, processors: Processors::Two, directory };
    let more: Vec<_> = args.pytest.iter().map(quote).collect();
    let line = format!("{prepare} && {} -m pytest -v -p no:cacheprovider {suite} {}", guest::PYTHON, more.join(" "));
    // Two guests may run at once.
    let name = arch.label(suite.rsplit('/').next().unwrap_or(suite));
    Ok(guest.run(&line, |output| for_each_line(output, |line| println!("[{name}] {line}")))?.into())
}
