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

    /// Puts a check in front of the rules, which answers `ENOSYS` to every call from the number `first` on, apart from
    /// `exceptions`. It holds for all conventions.
    #[expect(clippy::cast_possible_truncation, reason = "codes have 16 bits, and the jumps are a few instructions")]
    pub fn without_calls_from<const N: usize>(self, first: u32, exceptions: [u32; N]) -> Self {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
        // The rules deal with the numbers of x32, and with the -1 by which a tracer skips a call.
        const NO_ORDINARY_CALL: u32 = 1 << 30;
        let mut program = Vec::new();
        let mut add = |code: u32, if_true: usize, if_false: usize, value: u32| {
            program.extend((code as u16).to_ne_bytes());
            program.extend([if_true as u8, if_false as u8]);
            program.extend(value.to_ne_bytes());
        };
        // The call's number is the first word. Each jump that is not 0 leads to the rules.
        add(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0);
        add(BPF_JMP | BPF_JGE, 0, N + 2, first);
        add(BPF_JMP | BPF_JGE, N + 1, 0, NO_ORDINARY_CALL);
        for (index, call) in exceptions.into_iter().enumerate() {
            add(BPF_JMP | BPF_JEQ, N - index, 0, call);
        }
        add(BPF_RET, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned());
        program.extend(self.0);
        Self(program)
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
