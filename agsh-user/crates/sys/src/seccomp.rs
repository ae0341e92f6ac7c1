//! Compiles a seccomp filter once and installs it later, which libseccomp 2.5 cannot do by itself.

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

    /// Prepends a check that fails every system call with a number of `first` or higher with `ENOSYS`, except for those
    /// in `exceptions`. The check applies to every ABI, since it does not look at the architecture.
    #[expect(clippy::cast_possible_truncation, reason = "codes have 16 bits, and the jumps are a few instructions")]
    pub fn without_calls_from<const N: usize>(self, first: u32, exceptions: [u32; N]) -> Self {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
        // Numbers from here on are left to the rules. They are x32 calls, and the -1 with which a tracer skips a call.
        const NO_ORDINARY_CALL: u32 = 1 << 30;
        let mut program = Vec::new();
        let mut add = |code: u32, if_true: usize, if_false: usize, value: u32| {
            program.extend((code as u16).to_ne_bytes());
            program.extend([if_true as u8, if_false as u8]);
            program.extend(value.to_ne_bytes());
        };
        // The call's number is the first word of `seccomp_data`. Every non-zero jump goes to the start of the rules.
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

    /// Installs the filter on this thread and on the threads and processes that it later creates.
    pub fn install(&self) -> nix::Result<()> {
        self.install_with(0).map(drop)
    }

    /// Installs the filter with `SECCOMP_FILTER_FLAG_*` flags, and returns the result of `seccomp(2)`.
    pub(super) fn install_with(&self, flags: libc::c_ulong) -> nix::Result<libc::c_long> {
        let len = u16::try_from(self.0.len() / size_of::<libc::sock_filter>()).map_err(|_| Errno::E2BIG)?;
        let program = libc::sock_fprog { len, filter: self.0.as_ptr().cast_mut().cast() };
        // SAFETY: `self.0` holds at least `len` instructions. The kernel only copies them, which needs no alignment.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        })
    }
}
