//! Installs a seccomp filter that was compiled earlier, which libseccomp 2.5 cannot do.

use std::fs::File;
use std::io::{self, Read as _, Seek as _};

use libseccomp::ScmpFilterContext;
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};

pub struct Filter(Vec<u8>);

impl Filter {
    pub fn compile(rules: &ScmpFilterContext) -> io::Result<Self> {
        let mut file = File::from(memfd_create(c"filter", MFdFlags::MFD_CLOEXEC)?);
        rules.export_bpf(&file).map_err(io::Error::other)?;
        let mut program = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut program))?;
        Ok(Self(program))
    }

    /// Applies to this thread, and to all that come from it.
    pub fn install(&self) -> nix::Result<()> {
        self.install_with(0).map(drop)
    }

    /// Returns what the system call does.
    pub(super) fn install_with(&self, flags: libc::c_ulong) -> nix::Result<libc::c_long> {
        let len = u16::try_from(self.0.len() / size_of::<libc::sock_filter>()).map_err(|_| Errno::E2BIG)?;
        let program = libc::sock_fprog { len, filter: self.0.as_ptr().cast_mut().cast() };
        // SAFETY: the kernel copies `len` instructions, at any alignment.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        })
    }
}
