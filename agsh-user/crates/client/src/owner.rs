//! Chooses the user whose triggers, chat or secrets a command acts on.

#[derive(clap::Args)]
pub(crate) struct Owner {
    /// The user that it belongs to. Only root may name another user [default: the caller, or whoever ran sudo].
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

impl Owner {
    pub(crate) fn user(self) -> String {
        owner(self.user)
    }
}

/// Returns the value for a request's `user` field, in which an empty string means the caller. Under sudo the default is
/// whoever ran sudo, as it is for a run.
pub(crate) fn owner(named: Option<String>) -> String {
    choose(named, std::env::var("SUDO_UID").ok(), nix::unistd::geteuid().is_root())
}

fn choose(named: Option<String>, sudo_uid: Option<String>, is_root: bool) -> String {
    match (named, sudo_uid) {
        (Some(name), _) => name,
        (None, Some(uid)) if is_root => uid,
        (None, _) => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_acts_for_whoever_ran_sudo_unless_it_names_another() {
        let sudo_uid = || Some("1000".into());
        assert_eq!(choose(None, sudo_uid(), true), "1000");
        assert_eq!(choose(Some("nobody".into()), sudo_uid(), true), "nobody");
        assert_eq!(choose(None, sudo_uid(), false), "");
    }
}
