//! `cargo xtask demo`: runs `demo/demo.py` as root, in a guest unless asked otherwise.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::arch::Arch;
use crate::build;
use crate::guest::{self, Guest, Processors};
use crate::kernel::{Kernel, Series};
use crate::process::{Run as _, as_root, forward, progress};
use crate::setup::{Tier, Tools};

const SCRIPT: &str = "xtask/demo/demo.py";
/// The demo takes about a minute, so this is a hang.
const TIMEOUT: Duration = Duration::from_mins(15);

#[derive(clap::Args)]
pub struct Args {
    /// Run under sudo on this machine's own kernel, in a temporary directory
    #[arg(long)]
    host: bool,
    /// The kernel to boot: a series such as 6.1, 6.18 or 7.3, or `newest`
    #[arg(long, default_value_t = Series::DEFAULT, conflicts_with = "host")]
    kernel: Series,
    /// The processor to emulate
    #[arg(long, default_value_t = Arch::HOST, conflicts_with = "host")]
    arch: Arch,
    /// More for the kernel's command line
    #[arg(long, value_name = "ARGS", default_value = "", hide_default_value = true, conflicts_with = "host")]
    append: String,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let tools = Tools::set_up(Tier::Demo)?;
    build::binaries(&tools, args.arch, false)?;
    if args.host {
        return on_host(&tools);
    }
    let kernel = &Kernel::fetch_for(&tools.cache, args.arch, args.kernel)?;
    progress(format_args!(
        "Booting Linux {} in an emulator, which is ten times slower than this machine",
        kernel.name()
    ));
    Ok(in_guest(&tools, kernel, &args.append, forward)?.into())
}

/// Gives the demo's output to `consume`, and returns its exit status.
pub fn in_guest(
    tools: &Tools,
    kernel: &Kernel,
    append: &str,
    consume: impl FnOnce(&mut dyn Read) -> io::Result<()> + Send,
) -> Result<u8> {
    let directory = Path::new(guest::REPO);
    let guest = Guest { tools, kernel, append, timeout: TIMEOUT, processors: Processors::Two, directory };
    guest.run(&format!("{} -u {SCRIPT} --user alice --under /scratch", guest::PYTHON), consume)
}

fn on_host(tools: &Tools) -> Result<ExitCode> {
    progress("Running the demo as root on this machine's kernel");
    // sudo drops the environment, so the variables go as arguments of env.
    let mut demo = as_root("env")?;
    for (name, value) in tools.host_environment()? {
        demo.arg(OsString::from_iter([name.as_ref(), "=".as_ref(), value.as_os_str()]));
    }
    // -B keeps root's byte code out of the user's cache.
    demo.arg(tools.venv()?.join("bin/python")).args(["-u", "-B"]).arg(tools.checkout.root.join(SCRIPT)).run()?;
    Ok(ExitCode::SUCCESS)
}
