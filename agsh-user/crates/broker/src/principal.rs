//! Who counts as a person at the human door, and what they may do there.

use std::ffi::CString;
use std::net::SocketAddr;

use agsh_audit::Filter;
use agsh_base::error::Context as _;
use agsh_ipc::run::RunRecord;
use nix::unistd::{Gid, Group, User, getgrouplist};

use crate::error::{ControlError, quoted};

/// Its members read every user's events.
const AUDITORS: &str = "agsh-auditors";
/// Its members see and decide every user's requests.
const APPROVERS: &str = "agsh-approvers";
pub(crate) const NOT_FOR_RUNS: &str = "this door is for people, and the caller is inside a run";

/// Someone at the human door.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Principal {
    pub uid: u32,
    /// For the log: the user's name, and after a slash that of the identity whose token they hold.
    pub name: String,
    /// Whether they may read other users' events.
    pub reads_all: bool,
    /// Whether they may decide requests, and see other users'.
    pub approves: bool,
    /// What limits them, unless the kernel says who they are.
    pub token: Option<TokenInfo>,
}

/// The token that a person came in with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenInfo {
    pub id: String,
    pub scopes: Vec<Scope>,
    /// When the token ends or, if that is sooner, the login.
    pub expires_unix_nano: i64,
    /// The hash of the login's cookie, if they logged in to the board.
    pub(crate) session: Option<[u8; 32]>,
}

/// What a token may be used for. A scope only narrows: it gives nothing that the token's user lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    RunsRead,
    RunsControl,
    EventsRead,
    RequestsRead,
    RequestsDecide,
    SecretsRead,
    SecretsWrite,
    MessagesRead,
    MessagesWrite,
    TriggersRead,
    TriggersWrite,
    Chat,
    MetricsRead,
    /// The only one for agents, and only for them.
    VerbsCall,
}

impl Scope {
    pub const ALL: [(Self, &str); 14] = [
        (Self::RunsRead, "runs:read"),
        (Self::RunsControl, "runs:control"),
        (Self::EventsRead, "events:read"),
        (Self::RequestsRead, "requests:read"),
        (Self::RequestsDecide, "requests:decide"),
        (Self::SecretsRead, "secrets:read"),
        (Self::SecretsWrite, "secrets:write"),
        (Self::MessagesRead, "messages:read"),
        (Self::MessagesWrite, "messages:write"),
        (Self::TriggersRead, "triggers:read"),
        (Self::TriggersWrite, "triggers:write"),
        (Self::Chat, "chat"),
        (Self::MetricsRead, "metrics:read"),
        (Self::VerbsCall, "verbs:call"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub fn parse(text: &str) -> Option<Self> {
        Self::ALL.iter().find(|(_, name)| *name == text).map(|(scope, _)| *scope)
    }
}

impl Principal {
    pub(crate) fn new(uid: u32, name: String, groups: &[u32]) -> Self {
        let is_in = |name| {
            // Services that run without root are their user's own.
            [0, nix::unistd::geteuid().as_raw()].contains(&uid)
                || Group::from_name(name).ok().flatten().is_some_and(|group| groups.contains(&group.gid.as_raw()))
        };
        Self { uid, name, reads_all: is_in(AUDITORS), approves: is_in(APPROVERS), token: None }
    }

    /// The holder of a token of `uid`, in the groups that the user has now and not those that they had then.
    pub(crate) fn with_token(token_info: TokenInfo, uid: u32, name: String) -> Self {
        let groups = User::from_uid(uid.into()).ok().flatten().and_then(|user| {
            let name = CString::new(user.name).ok()?;
            getgrouplist(&name, user.gid).ok()
        });
        let groups: Vec<_> = groups.into_iter().flatten().map(Gid::as_raw).collect();
        Self { token: Some(token_info), ..Self::new(uid, name, &groups) }
    }

    pub fn needs(&self, scope: Scope) -> Result<(), ControlError> {
        match &self.token {
            Some(token_info) if !token_info.scopes.contains(&scope) => Err(ControlError::Denied(format!(
                "this token lacks the scope {0}; `agsh identity token --scope {0}` issues one that has it",
                scope.name()
            ))),
            _ => Ok(()),
        }
    }

    /// Whether they may pause, resume and end `run`.
    pub(crate) fn controls(&self, run: &RunRecord) -> bool {
        self.uid == 0 || self.uid == run.uid
    }

    /// Whom a request is for: the caller if `name` is empty, and otherwise a user whom only root may choose.
    pub(crate) fn target_uid(&self, name: &str) -> Result<u32, ControlError> {
        match if name.is_empty() { self.uid } else { uid_of(name)? } {
            uid if uid == self.uid || self.uid == 0 => Ok(uid),
            _ => Err(ControlError::Denied("only root can act for another user".into())),
        }
    }

    /// The events that they may read.
    pub(crate) fn event_filter(&self) -> Result<Filter, ControlError> {
        self.needs(Scope::EventsRead)?;
        Ok(Filter { uid: (!self.reads_all).then_some(self.uid), ..Filter::default() })
    }

    pub(crate) fn sees_requests_of(&self, uid: u32) -> bool {
        self.approves || self.reads_all || self.uid == uid
    }

    pub(crate) fn require_approver(&self) -> Result<(), ControlError> {
        self.needs(Scope::RequestsDecide)?;
        self.approves
            .then_some(())
            .ok_or_else(|| ControlError::Denied("only root and the group agsh-approvers decide requests".into()))
    }
}

/// Someone on a TCP connection, before they show a token.
#[derive(Clone, Debug)]
pub struct RemotePeer {
    pub address: SocketAddr,
    /// Why no token will do, if what the kernel says of the connection rules them out.
    pub barred: Option<String>,
}

/// A user with no account, as containers often have, goes by their number.
pub(crate) fn name_of(uid: u32) -> Result<String, ControlError> {
    Ok(User::from_uid(uid.into()).context("cannot look up the user")?.map_or_else(|| uid.to_string(), |user| user.name))
}

pub(crate) fn uid_of(name: &str) -> Result<u32, ControlError> {
    let account = User::from_name(name).context("cannot look up the user")?.map(|user| user.uid.as_raw());
    let uid = account.or_else(|| name.parse().ok());
    uid.ok_or_else(|| ControlError::Invalid(format!("there is no user {}", quoted(name))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scope_has_its_own_name() {
        for (scope, name) in Scope::ALL {
            assert_eq!((scope.name(), Scope::parse(name)), (name, Some(scope)));
        }
    }
}
