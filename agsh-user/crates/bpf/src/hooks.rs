//! Loads the hook programs, either as LSM programs or as programs on the kernel's `security_*` functions.
//!
//! aya has no program type for the second kind. So aya only creates the maps, and this module relocates and loads the
//! programs.

use std::collections::HashSet;
use std::ffi::CString;
use std::os::fd::{AsFd as _, AsRawFd as _, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use agsh_base::error::{Context as _, Error, Result};
use agsh_ipc::check::Check;
use agsh_ipc::refusal::Refusal;
use agsh_ipc::run::Attachment;
use agsh_sys::bpf::{self, Program, Target};
use aya::Ebpf;
use aya::maps::Map;
use aya_obj::generated::{bpf_attach_type, bpf_prog_type};
use aya_obj::{Object, ProgramSection};
use nix::errno::Errno;

use crate::btf::Btf;
use crate::object::OBJECT;

/// The hook that denies new user namespaces. On a kernel without it, such as RHEL 9's, seccomp refuses them.
pub(crate) const USER_NAMESPACE_HOOK: &str = "userns_create";
/// Hooks that only some kernels have. The other kernels either lack the system call, or send it through a hook that
/// every kernel has.
pub(crate) const OPTIONAL_HOOKS: [&str; 5] =
    ["file_ioctl_compat", "inode_file_setattr", "inode_remove_acl", "inode_set_acl", USER_NAMESPACE_HOOK];

/// The kernel function that the program of `hook` is attached to.
pub(crate) fn function(attachment: Attachment, hook: &str) -> String {
    match (attachment, hook) {
        (Attachment::Lsm, _) => format!("bpf_lsm_{hook}"),
        (Attachment::SecurityFunctions, "bprm_check_security") => "security_bprm_check".into(),
        (Attachment::SecurityFunctions, USER_NAMESPACE_HOOK) => "security_create_user_ns".into(),
        (Attachment::SecurityFunctions, _) => format!("security_{hook}"),
    }
}

/// Returns the number of arguments that the kernel passes to the program of `hook`.
pub(crate) fn argument_count(btf: &Btf<'_>, attachment: Attachment, hook: &str) -> Result<u64, Refusal> {
    let function = function(attachment, hook);
    btf.argument_count(&function).ok_or_else(|| missing(&function))
}

fn missing(function: &str) -> Refusal {
    let fix = "boot a kernel that was built with CONFIG_SECURITY_PATH=y and CONFIG_SECURITY_NETWORK=y";
    Check::failed("programs", format!("this kernel lacks the hook {function}"), fix).into()
}

/// Returns the sorted names of the hooks that `object` has a program for.
pub(crate) fn names(object: &Object) -> Vec<&str> {
    let hooks = object.programs.iter().filter(|(_, program)| matches!(program.section, ProgramSection::Lsm { .. }));
    let mut names: Vec<_> = hooks.map(|(name, _)| name.as_str()).collect();
    names.sort_unstable();
    names
}

/// Loads and attaches each hook program that has no link in the directory `links` yet, and pins its link there.
pub(crate) fn attach(maps: &Ebpf, btf: &Btf<'_>, attachment: Attachment, links: &Path) -> Result<(), Refusal> {
    let (kind, attach_type) = match attachment {
        Attachment::Lsm => (bpf_prog_type::BPF_PROG_TYPE_LSM, bpf_attach_type::BPF_LSM_MAC),
        Attachment::SecurityFunctions => (bpf_prog_type::BPF_PROG_TYPE_TRACING, bpf_attach_type::BPF_MODIFY_RETURN),
    };
    let (object, object_btf) = relocate(maps)?;
    for hook in names(&object) {
        let function = function(attachment, hook);
        let Some(function_id) = btf.function(&function) else {
            if OPTIONAL_HOOKS.contains(&hook) {
                continue;
            }
            return Err(missing(&function));
        };
        let pin = links.join(hook);
        if pin.exists() {
            continue;
        }
        let code = &object.functions[&object.programs[hook].function_key()];
        let functions = code.func_info.func_info_bytes();
        let target = Some(Target { attach_type, function_id, btf: object_btf.as_fd(), functions: &functions });
        let program = Program { name: hook, kind, license: &object.license, instructions: &code.instructions, target };
        let program = program.load().map_err(|failure| Refusal::of_program(hook, failure.errno, &failure.log))?;
        let link = bpf::attach_to_target(program.as_fd()).map_err(|errno| not_attached(&function, errno))?;
        let path = CString::new(pin.as_os_str().as_bytes()).context("cannot name a pin")?;
        bpf::pin(link.as_fd(), &path).context(format_args!("cannot pin the link for {hook}"))?;
    }
    Ok(())
}

fn not_attached(function: &str, errno: Errno) -> Refusal {
    let detail = format!("cannot attach to {function}");
    match errno {
        Errno::E2BIG => {
            let fix = "end a container that runs agsh, or stop the services of another AGSH_HOME";
            Check::failed("programs", format!("{detail}: it has the kernel's limit of 38 programs"), fix).into()
        }
        // This is the kernel's own ENOTSUPP, which has no name in user space.
        Errno::UnknownErrno if cfg!(target_arch = "aarch64") => {
            let detail = format!("{detail}: on arm64, Linux can do that only from 6.4, with ftrace's direct calls");
            Check::failed("programs", detail, "install a newer kernel, and reboot").into()
        }
        _ => Error::with_cause(detail, errno).into(),
    }
}

/// Relocates the object's calls and its references to `maps`, and loads its BTF into the kernel. Returns the relocated
/// object and the descriptor of that BTF.
fn relocate(maps: &Ebpf) -> Result<(Object, OwnedFd)> {
    let mut object = Object::parse(OBJECT).context("cannot parse the BPF object")?;
    let no_btf = || Error::new("the kernel takes no BTF from agsh");
    let features = aya::features().btf().ok_or_else(no_btf)?;
    let object_btf =
        object.fixup_and_sanitize_btf(features).context("cannot adapt the object's BTF")?.ok_or_else(no_btf)?;
    let object_btf = bpf::load_btf(&object_btf.to_bytes()).context("cannot load the object's BTF")?;

    let definitions = std::mem::take(&mut object.maps);
    let mut uses = Vec::new();
    for (name, definition) in &definitions {
        let Some(
            Map::Array(map)
            | Map::HashMap(map)
            | Map::HashOfMaps(map)
            | Map::LruHashMap(map)
            | Map::PerCpuArray(map)
            | Map::RingBuf(map),
        ) = maps.map(name)
        else {
            return Err(Error::new(format!("the map {name} is missing, or of a kind that the loader does not know")));
        };
        uses.push((name.as_str(), map.fd().as_fd().as_raw_fd(), definition));
    }
    let code: HashSet<usize> = object.functions.keys().map(|&(section, _)| section).collect();
    object.relocate_maps(uses.into_iter(), &code).context("cannot link the programs to their maps")?;
    object.relocate_calls(&code).context("cannot link the programs")?;
    Ok((object, object_btf))
}
