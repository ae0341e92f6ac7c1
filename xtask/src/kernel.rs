//! Debian's kernels, unpacked in the cache with an initramfs to boot them.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt as _, symlink};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context as _, Result, bail};

use crate::arch::Arch;
use crate::archive::{Archive, BACKPORTS, DEBIAN_12};
use crate::cache::Cache;
use crate::process::{Run as _, command, progress};
use crate::{apt, backports};

const INIT: &str = include_str!("../guest/init.sh");
const SUPERVISE: &str = include_str!("../guest/supervise.sh");

const BUSYBOX: &str = "busybox-static";

/// What the initramfs needs to reach the host's files. The guest loads any other module from there.
const BOOT_MODULES: &[&str] =
    &["virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p", "overlay", "crc32c", "ext4"];

/// Drivers for hardware that no guest has. They are most of the package.
const UNUSED_MODULES: &[&str] =
    &["drivers/gpu", "drivers/media", "drivers/net/ethernet", "drivers/net/wireless", "drivers/scsi", "sound"];

/// A line of kernel releases, such as 6.12.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Series {
    Numbered(u32, u32),
    /// Whichever is the newest in Debian's backports today.
    Newest,
}

impl Series {
    pub const OLDEST: Self = Self::Numbered(6, 1);
    /// The one that is booted unless another is named.
    pub const DEFAULT: Self = Self::Numbered(6, 12);
    /// All that agsh is tested on.
    pub const ALL: [Self; 8] = [
        Self::OLDEST,
        Self::DEFAULT,
        Self::Numbered(6, 16),
        Self::Numbered(6, 17),
        Self::Numbered(6, 18),
        Self::Numbered(7, 2),
        Self::Numbered(7, 3),
        Self::Newest,
    ];

    /// For those that Debian 12 itself has. Not the cloud flavour, which has no 9p.
    fn metapackage(self, arch: Arch) -> Option<String> {
        match self {
            Self::OLDEST => Some(format!("linux-image-{arch}")),
            Self::DEFAULT => Some(format!("linux-image-6.12-{arch}")),
            _ => None,
        }
    }

    /// The series of a release, such as `6.1.0-59-amd64`.
    fn of_release(release: &str) -> Option<Self> {
        let mut numbers = release.split(['.', '+', '-']).map(str::parse);
        Some(Self::Numbered(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }
}

impl FromStr for Series {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Self::of_release(text) {
            Some(series) if series.to_string() == text => Ok(series),
            _ if text == "newest" => Ok(Self::Newest),
            _ => Err("name a series of Linux, such as 6.1, 6.12, 6.18 or 7.3, or `newest`"),
        }
    }
}

impl Display for Series {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Numbered(major, minor) => write!(formatter, "{major}.{minor}"),
            Self::Newest => formatter.write_str("newest"),
        }
    }
}

pub struct Kernel {
    /// Never [`Series::Newest`], but what that stood for.
    pub series: Series,
    pub arch: Arch,
    pub image: PathBuf,
    pub initramfs: PathBuf,
    /// What belongs at `/lib/modules/RELEASE`.
    pub modules: PathBuf,
}

impl Kernel {
    pub fn fetch(cache: &Cache, series: Series) -> Result<Self> {
        Self::fetch_for(cache, Arch::HOST, series)
    }

    pub fn fetch_for(cache: &Cache, arch: Arch, series: Series) -> Result<Self> {
        // Debian withdraws a kernel soon after the next one, so old lists may name a file that is gone.
        let warn = |error| eprintln!("warning: {error:#}; trying again with fresh package lists");
        let metapackage = series.metapackage(arch);
        if let Some(metapackage) = metapackage.as_ref().filter(|_| arch == Arch::HOST) {
            let fetch = || Self::from_debian_12(cache, arch, series, &apt::resolve(cache, metapackage)?, apt::unpack);
            return fetch().map_err(warn).or_else(|()| apt::update().and_then(|()| fetch()));
        }
        let archive = Archive::open(cache, if metapackage.is_some() { DEBIAN_12 } else { BACKPORTS }, arch)?;
        let fetch = || {
            if let Some(metapackage) = &metapackage {
                let record = archive.apt("apt-cache").args(["show", "--no-all-versions", metapackage]).read()?;
                let package =
                    apt::pinned_dependency(&record).with_context(|| format!("cannot resolve {metapackage}"))?;
                return Self::from_debian_12(cache, arch, series, &package, |name, tree| archive.unpack(name, tree));
            }
            let prefix = if series == Series::Newest { String::new() } else { format!("{series}.") };
            let release = backports::latest_release(&archive, &prefix)?;
            Self::prepare(cache, arch, &release, &release, |tree| backports::unpack(&archive, &release, tree))
        };
        fetch().map_err(warn).or_else(|()| archive.update(cache).and_then(|()| fetch()))
    }

    fn from_debian_12(
        cache: &Cache,
        arch: Arch,
        series: Series,
        package: &str,
        unpack: impl FnOnce(&str, &Path) -> Result<()>,
    ) -> Result<Self> {
        let release = package.trim_start_matches("linux-image-").split('=').next().unwrap_or_default();
        if Series::of_release(release) != Some(series) {
            bail!("apt offers Linux {release} here, and {series} only on Debian 12");
        }
        Self::prepare(cache, arch, package, release, |tree| unpack(package, tree))
    }

    /// Names a guest that boots this kernel.
    pub fn name(&self) -> String {
        self.arch.label(self.series)
    }

    /// `version` tells builds of one release apart, and `unpack` puts the files of its packages in a directory.
    fn prepare(
        cache: &Cache,
        arch: Arch,
        version: &str,
        release: &str,
        unpack: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        let series = Series::of_release(release).with_context(|| format!("{release} is no release of Linux"))?;
        let tree = cache.entry(&format!("kernel-{series}"), (version, UNUSED_MODULES), |tree| {
            progress(format_args!("Fetching Linux {release} for the guest"));
            unpack(tree)?;
            // Installing busybox-static would remove the busybox that most Debian machines have.
            if arch == Arch::HOST {
                apt::unpack(BUSYBOX, &tree.join("busybox"))?;
            } else {
                Archive::open(cache, DEBIAN_12, arch)?.unpack(BUSYBOX, &tree.join("busybox"))?;
            }
            make_bootable(arch, release, tree)
        })?;
        let initramfs =
            cache.entry(&format!("initramfs-{series}"), (&tree, INIT, SUPERVISE, BOOT_MODULES), |entry| {
                make_initramfs(&tree, release, entry)
            })?;
        Ok(Self {
            series,
            arch,
            image: tree.join("vmlinux"),
            initramfs: initramfs.join("initramfs.cpio"),
            modules: tree.join("lib/modules").join(release).canonicalize()?,
        })
    }
}

fn make_bootable(arch: Arch, release: &str, tree: &Path) -> Result<()> {
    if !tree.join("lib").exists() {
        symlink("usr/lib", tree.join("lib"))?;
    }
    for unused in UNUSED_MODULES {
        let directory = tree.join("lib/modules").join(release).join("kernel").join(unused);
        fs::remove_dir_all(&directory).with_context(|| format!("cannot remove {}", directory.display()))?;
    }
    command("depmod").arg("--basedir").arg(tree).arg(release).run()?;

    // QEMU boots a bare kernel, which spares the guest seconds of decompression, and on arm64 the firmware.
    let places = [format!("boot/vmlinuz-{release}"), format!("lib/modules/{release}/vmlinuz")];
    let image = places.iter().find_map(|place| fs::read(tree.join(place)).ok()).context("no package has the image")?;
    let compressed = tree.join("vmlinux.compressed");
    let payload = if arch == Arch::Amd64 { payload(&image) } else { arm64_payload(&image) };
    fs::write(&compressed, payload.context("the kernel's image has an unknown format")?)?;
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

/// An arm64 image is the bare kernel, or else a small EFI program whose header says where the compressed kernel is.
fn arm64_payload(image: &[u8]) -> Option<&[u8]> {
    if image.get(4..8)? != b"zimg" {
        return Some(image);
    }
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    image.get(field(8)?..)?.get(..field(12)?)
}

/// Copies a file, undoing its compression if it has any.
fn decompress(from: &Path, to: &Path) -> Result<()> {
    let program = match fs::read(from)?.as_slice() {
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstd",
        [0x1f, 0x8b, ..] => "gzip",
        _ => "xz",
    };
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

    command("sh").args(["-c", "find . | cpio -o -H newc -R 0:0 -F ../initramfs.cpio"]).current_dir(&tree).read()?;
    Ok(fs::remove_dir_all(tree)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_is_two_numbers_or_the_newest() {
        for series in Series::ALL {
            assert_eq!(series.to_string().parse(), Ok(series));
        }
        for text in ["", "6", "6.12.1", "6.x", "latest"] {
            assert!(text.parse::<Series>().is_err(), "{text}");
        }
        assert_eq!(Series::of_release("7.3.8+deb13-amd64"), Some(Series::Numbered(7, 3)));
    }
}
