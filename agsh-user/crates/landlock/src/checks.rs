//! The lines of `agsh doctor` that say what the Landlock tier holds on this host.

use agsh_ipc::check::Check;
use agsh_ipc::run::NO_NAMESPACE;
use landlock::ABI;

/// `namespace` says whether a run gets a user and mount namespace, or why not.
pub fn describe(abi: ABI, namespace: nix::Result<()>) -> Vec<Check> {
    let mut rules = vec![
        ("grants of files and programs", true),
        ("no network unless some is granted", true),
        ("TCP ports", abi >= ABI::V4),
        ("UDP ports", abi >= ABI::V10),
        ("signals and abstract sockets", abi >= ABI::V6),
        ("Unix sockets by path", abi >= ABI::V9),
    ];
    let mounts = match namespace {
        Ok(()) => {
            rules.push(("denies and guards inside a grant, on files that exist at the start", true));
            rules.push(("denies and guards on new files", false));
            "with a user namespace for mounts".into()
        }
        Err(errno) => {
            rules.push(("denies and guards inside a grant, such as on .env and .git/hooks", false));
            format!("but {NO_NAMESPACE} ({})", errno.desc())
        }
    };
    rules.push(("modes and times of files", namespace.is_ok()));
    rules.extend(["addresses and host names", "limits on memory and processors"].map(|rule| (rule, false)));
    let list = |wanted| {
        let chosen = rules.iter().filter(|(_, is_held)| *is_held == wanted).map(|(rule, _)| *rule);
        chosen.collect::<Vec<_>>().join("; ")
    };
    vec![
        Check::passed("landlock", format!("ABI {}, {mounts}", abi as u32)),
        Check::passed("landlock holds", list(true)),
        Check::passed("landlock lacks", list(false)),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_follows_the_abi_and_the_namespace() {
        let [_, holds, lacks] = &describe(ABI::V2, Err(nix::errno::Errno::EPERM))[..] else { panic!() };
        assert_eq!(holds.detail, "grants of files and programs; no network unless some is granted");
        assert!(lacks.detail.contains("TCP ports") && lacks.detail.contains(".env"));
        let [first, holds, lacks] = &describe(ABI::V6, Ok(()))[..] else { panic!() };
        assert!(first.detail.starts_with("ABI 6, with"));
        assert!(holds.detail.contains("TCP ports; signals") && holds.detail.contains("denies and guards"));
        assert!(lacks.detail.contains("UDP ports") && !lacks.detail.contains(".env"));
    }
}
