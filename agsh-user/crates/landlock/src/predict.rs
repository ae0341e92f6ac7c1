//! Predicts, for `agsh why`, whether the kernel enforces a denial against a program in the Landlock tier.

use std::path::Path;

use agsh_base::error::Result;
use agsh_common::net::NetRule;
use agsh_common::rights::Rights;
use agsh_policy::{Access, Evaluator, Kind, PathRule};
use agsh_sys::namespace::OwnIds;
use landlock::ABI;

use crate::abi;
use crate::mounts::RestrictingMounts;
use crate::paths::{SHARED_MEMORY, is_excluded_from, rights_of};
use crate::ports::Ports;

/// Whether the kernel would refuse an `access` that `evaluator` denies, in a Landlock-tier run started now on this
/// host. If not, only the verbs enforce the denial. Call this as the run's user.
pub fn landlock_enforces(evaluator: &Evaluator, access: &Access) -> Result<bool> {
    let abi = abi::abi()?;
    match access {
        Access::Abstract(_) => Ok(abi >= ABI::V6),
        Access::Net(request) => {
            let port = u16::try_from(request.port).unwrap_or(u16::MAX);
            let rule = NetRule { first_port: port, last_port: port, flags: request.flags, ..NetRule::default() };
            Ok(!Ports::new(evaluator.sealed(), None)?.allows_any(&rule, abi))
        }
        Access::Path { path, need } => {
            if !landlock_grants(evaluator, abi, path, *need) {
                return Ok(true);
            }
            if OwnIds::now().probe().is_err() {
                return Ok(false);
            }
            // A file that a program reads is assumed to exist by the time the run starts, and would then get a mount.
            let would_be_covered = *need == Rights::READ && !path.exists();
            Ok(would_be_covered
                || evaluator.sealed().private_dir_of(path).is_some()
                || RestrictingMounts::find(evaluator, &evaluator.sealed().path_rules().collect::<Vec<_>>())?
                    .denies(path, *need))
        }
    }
}

/// Whether the Landlock rules alone, which cannot express denies, grant all of `need` on `path`.
fn landlock_grants(evaluator: &Evaluator, abi: ABI, path: &Path, need: Rights) -> bool {
    let right = if need.intersects(Rights::UNIX) {
        Rights::UNIX
    } else if need.intersects(Rights::EXEC) {
        Rights::EXEC
    } else if need.intersects(Rights::WRITE | Rights::WRITE_DIR | Rights::REMOVE) {
        Rights::WRITE
    } else {
        // This includes `MAP`, since Landlock lets any readable file be mapped as code.
        Rights::READ
    };
    if right == Rights::UNIX && abi < ABI::V9 {
        return true;
    }
    if let Some(private) = evaluator.sealed().private_dir_of(path) {
        return private == Path::new(SHARED_MEMORY) && right != Rights::UNIX;
    }
    let rules: Vec<_> = evaluator.sealed().path_rules().filter(|rule| !rule.is_abstract()).collect();
    let reaches = |rule: &PathRule| {
        let is_all_of_proc = rule.prefix == Path::new("/proc") || rule.prefix.starts_with("/proc/self");
        if is_all_of_proc && path.starts_with("/proc") {
            return true;
        }
        // `top` is the directory or file that gets the Landlock rule. The rule is dropped if a deny covers `top`.
        let Some(top) = path.ancestors().filter(|above| rule.covers(above)).last() else { return false };
        let need = if right == Rights::WRITE && top.is_dir() { Rights::WRITE_DIR } else { right };
        let is_left_out = rules.iter().any(|other| is_excluded_from(other, rule, &rules) && other.covers(path));
        !is_left_out && evaluator.decide_on_host(top, need).allowed
    };
    let grants = rules.iter().filter(|rule| rule.kind.grants() && rule.kind != Kind::Listing && !rule.is_carve_out);
    grants.filter(|rule| rights_of(rule.kind).contains(right)).any(reaches)
}

#[cfg(test)]
mod tests {
    use agsh_base::home::Home;
    use agsh_manifest::{Request, seal};
    use agsh_policy::Source;

    use super::*;

    #[test]
    fn a_deny_inside_a_grant_is_enforced_only_for_a_file_that_exists() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        let workspace = top.join("work");
        std::fs::create_dir(&workspace).unwrap();
        std::fs::write(workspace.join("old.key"), "").unwrap();
        let manifest = Source::received("m", "version = 1\nfs.write = [\".\"]\nfs.deny = [\"*.key\"]").unwrap();
        let request = Request {
            manifest: Some(&manifest),
            roles: &[],
            workspace: &workspace,
            tilde: &top,
            user_home: &top,
            chosen_by: &[],
        };
        let evaluator = Evaluator::new(seal::seal(&request, &Home::at(&top.join("agsh"))).unwrap().0).unwrap();
        let is_enforced =
            |name| landlock_enforces(&evaluator, &Access::Path { path: top.join(name), need: Rights::WRITE }).unwrap();
        assert_eq!(["work/old.key", "work/new.key", "outside"].map(is_enforced), [true, false, true]);
    }
}
