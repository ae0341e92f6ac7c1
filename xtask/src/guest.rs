//! Runs one command as root in a throw-away guest. `guest/init.sh` says what the guest looks like from inside.
//!
//! The processor is always emulated, so this needs neither root nor `/dev/kvm`, and a fault stays in the guest.

use std::fmt::Write as _;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context as _, Result, bail, ensure};

use crate::arch::Arch;
use crate::checkout::BINARIES;
use crate::disk::make_ext4;
use crate::kernel::{Kernel, Series};
use crate::process::{Run as _, SYSTEM_PATH, command, progress, quote};
use crate::setup::Tools;
use crate::{foreign_root, qemu, toolchain};

/// Where a guest's users find the checkout.
pub const REPO: &str = "/opt/guest/repo";
/// The interpreter of the main virtual environment.
pub const PYTHON: &str = "/opt/guest/python/venv/bin/python";
/// On the kernel's command line, this makes systemd the first process.
pub const WITH_SYSTEMD: &str = "guest_init=systemd";
const OLD_MCP_PYTHON: &str = "/opt/guest/python/venv-old-mcp/bin/python";
const NODE_MODULES: &str = "/opt/guest/python/node_modules";
const STDLIB: &str = "/usr/lib/python3.11";
const TOOLCHAIN: &str = "/opt/guest/toolchain";
/// Where a guest finds the target directory.
pub const TARGET: &str = "/opt/guest/target";

/// Enough for rustc, and for what is written outside the disk.
const MEMORY: &str = "3G";
/// Without the features that have the kernel copy bytes one at a time and walk a fifth level of page tables.
const QUICK_CPU: &str = "max,-erms,-fsrm,-la57";
/// The first has the atomic instructions of Arm 8.1, as Apple's and Graviton do. The second has not, and so gets other
/// barriers from the kernel's JIT. Neither has pointer authentication, which is slow to emulate.
const ARM_CPU: &str = "neoverse-n1";
const OLDER_ARM_CPU: &str = "cortex-a72";
/// How much of the console explains a failure.
const CONSOLE_LINES: usize = 60;

const KERNEL_ARGUMENTS: &[&str] = &[
    // Level 5 is the quietest that still prints warnings.
    "loglevel=5 panic=-1",
    // Work that only slows the guest.
    "mitigations=off cryptomgr.notests init_on_alloc=0",
    // QEMU translates a program anew for each address that it is loaded at, which doubles the time of a start.
    "norandmaps",
    // A busy host stalls the guest for long enough to trip these checks.
    "no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
];

#[derive(Clone, Copy)]
pub enum Processors {
    /// For guests that share the host's cores, where two processors would mostly wait for each other.
    One,
    Two,
    /// One, on which time is a count of instructions.
    Counted,
}

pub struct Guest<'a> {
    pub tools: &'a Tools,
    pub kernel: &'a Kernel,
    /// More for the kernel's command line.
    pub append: &'a str,
    pub timeout: Duration,
    pub processors: Processors,
    /// Where the command starts, as the guest names it.
    pub directory: &'a Path,
}

impl Guest<'_> {
    /// Runs a line of bash, gives its output and errors to `consume` as one stream, and returns its exit status.
    pub fn run(&self, line: &str, consume: impl FnOnce(&mut dyn Read) -> io::Result<()> + Send) -> Result<u8> {
        let guests = self.tools.checkout.target.join("guest");
        let out = guests.join(self.kernel.name());
        fs::create_dir_all(&out)?;
        let job = Job::create(&guests.join("jobs"))?;
        self.write_scripts(&job, line)?;
        self.make_disk(&job)?;

        let mut qemu = self.qemu(&job, &out, &self.libraries()?)?.spawn().context("cannot start QEMU")?;
        let mut output = qemu.stdout.take().context("QEMU has no output")?;
        let finished = thread::scope(|scope| {
            let reader = scope.spawn(move || consume(&mut output));
            // The output ends when QEMU does, or when nobody reads ours any more.
            let finished = self.wait(&mut qemu, || reader.is_finished());
            reader
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                .context("cannot pass on the output")?;
            finished
        })?;

        let read = |name| String::from_utf8_lossy(&fs::read(job.0.join(name)).unwrap_or_default()).into_owned();
        let console = read("console");
        if let Some(report) = fault(&console) {
            bail!("the guest's kernel reported a fault:\n{report}");
        }
        ensure!(finished, "the guest did not finish within {} s\n{}", self.timeout.as_secs(), tail(&console));
        let status = read("status").trim().parse().ok();
        status.with_context(|| format!("the guest stopped before its command ended\n{}", tail(&console)))
    }

    fn is_native(&self) -> bool {
        self.kernel.arch == Arch::HOST
    }

    /// Waits until `ended` or the timeout, says whether it was the former, and leaves QEMU dead either way.
    fn wait(&self, qemu: &mut Child, ended: impl Fn() -> bool) -> Result<bool> {
        let start = Instant::now();
        while !ended() && start.elapsed() < self.timeout {
            thread::sleep(Duration::from_millis(20));
        }
        let finished = ended();
        qemu.kill()?;
        qemu.wait()?;
        Ok(finished)
    }

    fn write_scripts(&self, job: &Job, line: &str) -> Result<()> {
        let checkout = &self.tools.checkout;
        let mut shared = vec![(REPO, checkout.root.clone()), (TARGET, checkout.target.clone())];
        if self.is_native() {
            shared.push((TOOLCHAIN, toolchain::sysroot()?));
        }
        let mut variables = vec![
            ("HOME", "/root".to_owned()),
            ("USER", "root".to_owned()),
            ("LANG", "C.UTF-8".to_owned()),
            ("PATH", format!("/scratch/bin:{TOOLCHAIN}/bin:{SYSTEM_PATH}")),
            ("AGSH_BIN", "/scratch/bin/agsh".to_owned()),
            ("AGSH_BINARIES", BINARIES.join(" ")),
            ("AGSH_KERNEL", self.kernel.series.to_string()),
            ("AGSH_REPO", REPO.to_owned()),
            ("AGSH_TOOLCHAIN", TOOLCHAIN.to_owned()),
            ("AGSH_PYTHON", PYTHON.to_owned()),
        ];
        if self.tools.old_mcp_venv.is_some() && self.is_native() {
            variables.push(("AGSH_PYTHON_OLD_MCP", OLD_MCP_PYTHON.to_owned()));
            variables.push(("AGSH_NODE_MODULES", NODE_MODULES.to_owned()));
        }

        let shared: Vec<_> = shared.iter().map(|(place, source)| format!("{place} {}", source.display())).collect();
        let settings = format!("shared={}\nmodules={}\n", quote(shared.join("\n")), quote(&self.kernel.modules));
        fs::write(job.0.join("settings"), settings)?;

        let mut script = String::new();
        for (name, value) in variables {
            writeln!(script, "export {name}={}", quote(value))?;
        }
        writeln!(script, "cd {} || exit\nexec /bin/bash -c {}", quote(self.directory), quote(line))?;
        Ok(fs::write(job.0.join("command"), script)?)
    }

    fn make_disk(&self, job: &Job) -> Result<()> {
        let (checkout, arch) = (&self.tools.checkout, self.kernel.arch);
        let (agsh, files, disk) =
            (checkout.output(arch, checkout.profile).join("agsh"), job.0.join("files"), job.0.join("disk"));
        ensure!(agsh.exists(), "{} has not been built", agsh.display());
        fs::create_dir_all(files.join("bin"))?;
        for name in BINARIES {
            command(arch.tool("strip"))
                .arg("-o")
                .arg(files.join("bin").join(name))
                .arg(agsh.with_file_name(name))
                .run()?;
        }
        make_ext4(&files, &disk)
    }

    /// A read-only disk with the virtual environments, Python's own library and node's packages, which load slowly over 9p.
    fn libraries(&self) -> Result<PathBuf> {
        let mut sources = vec![("stdlib", PathBuf::from(STDLIB)), ("venv", self.tools.venv()?)];
        sources.extend(self.tools.old_mcp_venv.clone().map(|venv| ("venv-old-mcp", venv)));
        sources.extend(self.tools.node_modules.clone().map(|modules| ("node_modules", modules)));
        sources.extend(self.tools.for_guests.clone());
        if !self.is_native() {
            sources = vec![("venv", foreign_root::venv(self.tools, self.kernel.arch)?)];
        }
        // An upgrade or a new package replaces entries of this directory, and so changes its time.
        let upgraded = fs::metadata(STDLIB).and_then(|stdlib| stdlib.modified()).context("cannot find Python 3.11")?;
        let entry = self.tools.cache.entry("python-disk", (&sources, upgraded), |entry| {
            progress("Packing Python for the guest");
            let files = entry.join("files");
            fs::create_dir(&files)?;
            for (name, source) in &sources {
                // Byte code counts only while its source keeps its time.
                command("cp").args(["-RP", "--preserve=mode,timestamps"]).arg(source).arg(files.join(name)).run()?;
            }
            command("chmod").args(["-R", "a+rX"]).arg(&files).run()?;
            make_ext4(&files, &entry.join("disk"))?;
            Ok(fs::remove_dir_all(files)?)
        })?;
        Ok(entry.join("disk"))
    }

    fn qemu(&self, job: &Job, out: &Path, libraries: &Path) -> Result<Command> {
        // The signal comes when this thread ends, however it does, so that no guest outlives xtask.
        let mut qemu = command("setpriv");
        qemu.args(["--pdeathsig", "KILL"]).arg(qemu::set_up(&self.tools.cache, self.kernel.arch)?).args(["-m", MEMORY]);
        let (cpu, console) = match self.kernel.arch {
            Arch::Amd64 => (if matches!(self.processors, Processors::Counted) { "max" } else { QUICK_CPU }, "ttyS0"),
            Arch::Arm64 => {
                qemu.args(["-machine", "virt,gic-version=3"]);
                (if self.kernel.series == Series::DEFAULT { OLDER_ARM_CPU } else { ARM_CPU }, "ttyAMA0")
            }
        };
        qemu.args(["-cpu", cpu]);
        match self.processors {
            Processors::One => qemu.args(["-smp", "1", "-accel", "tcg,thread=single"]),
            Processors::Two if self.kernel.series == Series::OLDEST => {
                qemu.args(["-smp", "2", "-accel", "tcg,thread=multi"])
            }
            // With a thread for each processor, QEMU 7.2 can crash a later kernel as it patches its own code.
            Processors::Two => qemu.args(["-smp", "2", "-accel", "tcg,thread=single"]),
            Processors::Counted => qemu.args(["-smp", "1", "-accel", "tcg", "-icount", "shift=0,sleep=off"]),
        };
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"]);
        qemu.arg("-kernel").arg(&self.kernel.image).arg("-initrd").arg(&self.kernel.initramfs);
        qemu.arg("-append").arg(format!("console={console} {} {}", KERNEL_ARGUMENTS.join(" "), self.append));
        qemu.args(["-serial", "file:console", "-drive", "file=disk,format=raw,if=virtio,cache=unsafe"]);
        let root = (!self.is_native()).then(|| foreign_root::disk(self.tools, self.kernel.arch)).transpose()?;
        for disk in [libraries].into_iter().chain(root.as_deref()) {
            qemu.arg("-drive").arg(format!("file={},format=raw,if=virtio,readonly=on", escape(disk)));
        }
        qemu.args(["-chardev", "file,id=output,path=/dev/stdout", "-device", "virtio-serial,max_ports=2"]);
        qemu.args(["-device", "virtserialport,chardev=output"]);
        let out = escape(out);
        for (tag, path, more) in [("host", "/", ",readonly=on,multidevs=remap"), ("out", &out, ""), ("job", ".", "")] {
            qemu.arg("-virtfs").arg(format!("local,mount_tag={tag},path={path},security_model=none{more}"));
        }
        qemu.current_dir(&job.0).stdin(Stdio::null()).stdout(Stdio::piped());
        Ok(qemu)
    }
}

/// A path as the value of one of QEMU's options.
fn escape(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

/// The directory that holds one guest's disk, scripts and console.
struct Job(PathBuf);

impl Job {
    fn create(jobs: &Path) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        fs::create_dir_all(jobs)?;
        // An xtask that was killed has left its jobs, which bear its process id.
        for job in fs::read_dir(jobs)?.flatten().map(|job| job.path()) {
            if job.file_stem().is_some_and(|owner| !Path::new("/proc").join(owner).exists()) {
                drop(Self(job));
            }
        }
        let job = jobs.join(format!("{}.{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed)));
        // Process ids are used again, and an earlier owner's status must not pass for this guest's.
        drop(Self(job.clone()));
        fs::create_dir(&job).with_context(|| format!("cannot create {}", job.display()))?;
        Ok(Self(job))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // The next guest clears away whatever stays.
        fs::remove_dir_all(&self.0).ok();
    }
}

/// The console from shortly before the first oops, panic or warning, if there is one.
fn fault(console: &str) -> Option<String> {
    const SIGNS: [&str; 6] = ["WARNING:", "BUG:", "kernel BUG at", "Oops", "general protection fault", "Kernel panic"];
    let lines: Vec<_> = console.lines().collect();
    let first = lines.iter().position(|line| SIGNS.iter().any(|sign| line.contains(sign)))?;
    Some(lines.into_iter().skip(first.saturating_sub(5)).take(CONSOLE_LINES).collect::<Vec<_>>().join("\n"))
}

fn tail(console: &str) -> String {
    let lines: Vec<_> = console.lines().collect();
    lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_warning_is_a_fault_and_an_ordinary_message_is_not() {
        let ordinary = "[ 1.0] Memory cgroup out of memory: Killed process 99 (python3)\r\n";
        assert_eq!(fault(ordinary), None);
        let report = fault(&format!("{ordinary}[ 2.0] WARNING: CPU: 0 PID: 1 at fs/dcache.c:1\r\n[ 2.1] Call Trace:"));
        assert!(report.unwrap().ends_with("fs/dcache.c:1\n[ 2.1] Call Trace:"));
    }
}
