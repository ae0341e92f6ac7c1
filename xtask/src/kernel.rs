//! Debian's kernels, unpacked in the cache with an initramfs to boot them.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt as _, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use clap::ValueEnum;

use crate::apt;
use crate::cache::Cache;
use crate::process::{Run as _, command, progress};

const INIT: &str = include_str!("../guest/init.sh");
const SUPERVISE: &str = include_str!("../guest/supervise.sh");

/// What the initramfs needs to reach the host's files. The guest loads any other module from there.
const BOOT_MODULES: &[&str] =
    &["virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p", "overlay", "crc32c_generic", "ext4"];

/// Drivers for hardware that no guest has. They are most of the package.
const UNUSED_MODULES: &[&str] =
    &["drivers/gpu", "drivers/media", "drivers/net/ethernet", "drivers/net/wireless", "drivers/scsi", "sound"];

/// The kernels that agsh is tested on.
#[derive(Clone, Copy, ValueEnum)]
pub enum Series {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

impl Series {
    /// Not the cloud flavour, which has no 9p.
    fn metapackage(self) -> &'static str {
        match self {
            Self::V6_1 => "linux-image-amd64",
            Self::V6_12 => "linux-image-6.12-amd64",
        }
    }
}

impl Display for Series {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        })
    }
}

pub struct Kernel {
    pub series: Series,
    pub image: PathBuf,
    pub initramfs: PathBuf,
    /// What belongs at `/lib/modules/RELEASE`.
    pub modules: PathBuf,
}

impl Kernel {
    pub fn fetch(cache: &Cache, series: Series) -> Result<Self> {
        // Debian withdraws a kernel soon after the next one, so old lists may name a file that is gone.
        Self::fetch_as_listed(cache, series).or_else(|error| {
            eprintln!("warning: {error:#}; trying again with fresh package lists");
            apt::update()?;
            Self::fetch_as_listed(cache, series)
        })
    }

    fn fetch_as_listed(cache: &Cache, series: Series) -> Result<Self> {
        let package = apt::resolve(cache, series.metapackage())?;
        let release = package.trim_start_matches("linux-image-").split('=').next().unwrap_or_default();
        if !release.starts_with(&format!("{series}.")) {
            bail!("{} offers Linux {release} here, and {series} only on Debian 12", series.metapackage());
        }
        let tree = cache.entry(&format!("kernel-{series}"), (&package, UNUSED_MODULES), |tree| {
            progress(format_args!("Fetching Linux {release} for the guest"));
            unpack(&package, release, tree)
        })?;
        let initramfs =
            cache.entry(&format!("initramfs-{series}"), (&tree, INIT, SUPERVISE, BOOT_MODULES), |entry| {
                make_initramfs(&tree, release, entry)
            })?;
        Ok(Self {
            series,
            image: tree.join("vmlinux"),
            initramfs: initramfs.join("initramfs.cpio"),
            modules: tree.join("lib/modules").join(release).canonicalize()?,
        })
    }
}

fn unpack(package: &str, release: &str, tree: &Path) -> Result<()> {
    apt::unpack(package, tree)?;
    // Installing this one would remove the busybox that most Debian machines have.
    apt::unpack("busybox-static", &tree.join("busybox"))?;
    if !tree.join("lib").exists() {
        symlink("usr/lib", tree.join("lib"))?;
    }
    for unused in UNUSED_MODULES {
        let directory = tree.join("lib/modules").join(release).join("kernel").join(unused);
        fs::remove_dir_all(&directory).with_context(|| format!("cannot remove {}", directory.display()))?;
    }
    command("depmod").arg("--basedir").arg(tree).arg(release).run()?;

    // QEMU boots the bare ELF file by its PVH entry point, which spares the guest seconds of decompression.
    let image = fs::read(tree.join(format!("boot/vmlinuz-{release}")))?;
    let compressed = tree.join("vmlinux.compressed");
    fs::write(&compressed, payload(&image).context("the kernel is not a bzImage")?)?;
    decompress(&compressed, &tree.join("vmlinux"))?;
    Ok(fs::remove_file(compressed)?)
}

/// The compressed kernel within a bzImage, found by the header of the x86 boot protocol.
fn payload(image: &[u8]) -> Option<&[u8]> {
    const SETUP_SECTORS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(SETUP_SECTORS)?) + 1) * 512 + field(PAYLOAD_OFFSET)?;
    // The last four bytes hold the uncompressed size, and are no part of the stream.
    image.get(start..)?.get(..field(PAYLOAD_LENGTH)?.checked_sub(4)?)
}

/// Copies a file, undoing xz or zstd if it has either.
fn decompress(from: &Path, to: &Path) -> Result<()> {
    let program = if fs::read(from)?.starts_with(b"\x28\xb5\x2f\xfd") { "zstd" } else { "xz" };
    command(program).args(["--decompress", "--force", "--stdout"]).arg(from).stdout(File::create(to)?).run()
}

fn make_initramfs(kernel: &Path, release: &str, entry: &Path) -> Result<()> {
    let tree = entry.join("tree");
    fs::create_dir_all(tree.join("bin"))?;
    fs::create_dir(tree.join("modules"))?;
    let busybox = kernel.join("busybox/bin/busybox");
    fs::copy(&busybox, tree.join("bin/busybox")).with_context(|| format!("cannot copy {}", busybox.display()))?;
    fs::write(tree.join("supervise.sh"), SUPERVISE)?;
    fs::write(tree.join("init"), INIT)?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;

    let mut modprobe = command("modprobe");
    modprobe.args(["--config", "/dev/null", "--set-version", release, "--dirname"]).arg(kernel);
    let plan = modprobe.args(["--show-depends", "--all"]).args(BOOT_MODULES).read()?;
    let mut modules = Vec::new();
    for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim_end) {
        if !modules.contains(&module) {
            // init loads them in the order of their names.
            decompress(Path::new(module), &tree.join(format!("modules/{:02}.ko", modules.len())))?;
            modules.push(module);
        }
    }

    command("sh")
        .args(["-c", r#"find . | "$0" cpio -o -H newc -R 0:0 -F ../initramfs.cpio"#])
        .arg(busybox)
        .current_dir(&tree)
        .read()?;
    Ok(fs::remove_dir_all(tree)?)
}
