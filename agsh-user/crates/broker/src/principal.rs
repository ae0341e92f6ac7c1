//! The authenticated callers of the human door, and their rights.

use std::ffi::CString;
use std::net::SocketAddr;

use agsh_audit::Filter;
use agsh_base::error::Context as _;
use agsh_base::text::quoted;
use agsh_ipc::run::RunRecord;
use nix::unistd::{Gid, Group, User, getgrouplist};

use crate::error::ControlError;

/// The group whose members may read every user's events.
const AUDITORS: &str = "agsh-auditors";
/// The group whose members see and decide every user's requests.
const APPROVERS: &str = "agsh-approvers";
pub(crate) const NOT_FOR_RUNS: &str = "this door is for people, and the caller is inside a run";

/// An authenticated caller of the human door.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Principal {
    pub uid: u32,
    /// The name in the log: the user's name, followed by a slash and the identity's name if their token has one.
    pub name: String,
    /// Whether they may read other users' events.
    pub reads_all: bool,
    /// Whether they may decide requests, and see other users'.
    pub approves: bool,
    /// The token whose scopes limit them. `None` on the Unix socket, where the kernel identifies the caller.
    pub token: Option<TokenInfo>,
}

/// The token that a principal was authenticated with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenInfo {
    pub id: String,
    pub scopes: Vec<Scope>,
    /// When the token expires, or the login if that is sooner.
    pub expires_unix_nano: i64,
    /// The hash of the login's cookie, if the principal has logged in to the board.
    pub(crate) session: Option<[u8; 32]>,
}

/// An operation that a token may be used for. A scope only restricts: it gives no right that the token's user lacks.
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
    ChangesRead,
    /// The only scope that an agent's token can have. A person's token cannot have it.
    VerbsCall,
}

impl Scope {
    pub const ALL: [(Self, &str); 15] = [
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
        (Self::ChangesRead, "changes:read"),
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
            // Root counts as a member of every group. So does the services' own user, who runs them in rootless mode.
            [0, nix::unistd::geteuid().as_raw()].contains(&uid)
                || Group::from_name(name).ok().flatten().is_some_and(|group| groups.contains(&group.gid.as_raw()))
        };
        Self { uid, name, reads_all: is_in(AUDITORS), approves: is_in(APPROVERS), token: None }
    }

    /// Builds the principal for a token of `uid`. It has the user's current groups, not those from when the token was
    /// issued.
    pub(crate) fn with_token(token_info: TokenInfo, uid: u32, name: String) -> Self {
        let groups = User::from_uid(uid.into()).ok().flatten().and_then(|user| {
            let name = CString::new(user.name).ok()?;
            getgrouplist(&name, user.gid).ok()
        });
        let groups: Vec<_> = groups.into_iter().flatten().map(Gid::as_raw).collect();
        Self { token: Some(token_info), ..Self::new(uid, name, &groups) }
    }

    /// Fails if the principal has a token that lacks `scope`.
    pub fn require_scope(&self, scope: Scope) -> Result<(), ControlError> {
        match &self.token {
            Some(token_info) if !token_info.scopes.contains(&scope) => Err(ControlError::Denied(format!(
                "this token lacks the scope {0}; `agsh identity token --scope {0}` issues one that has it",
                scope.name()
            ))),
            _ => Ok(()),
        }
    }

    /// Whether the principal may pause, resume and kill `run`.
    pub(crate) fn controls(&self, run: &RunRecord) -> bool {
        self.uid == 0 || self.uid == run.uid
    }

    /// Returns the uid that a request acts on: the caller's if `name` is empty. Only root may name another user.
    pub(crate) fn target_uid(&self, name: &str) -> Result<u32, ControlError> {
        let uid = if name.is_empty() { self.uid } else { uid_of(name)? };
        if uid != self.uid && self.uid != 0 {
            return Err(ControlError::Denied("only root can act for another user".into()));
        }
        Ok(uid)
    }

    /// Returns the filter for the events that this principal may read.
    pub(crate) fn event_filter(&self) -> Result<Filter, ControlError> {
        self.require_scope(Scope::EventsRead)?;
        let uid = if self.reads_all { None } else { Some(self.uid) };
        Ok(Filter { uid, ..Filter::default() })
    }

    pub(crate) fn sees_requests_of(&self, uid: u32) -> bool {
        self.approves || self.reads_all || self.uid == uid
    }

    pub(crate) fn require_approver(&self) -> Result<(), ControlError> {
        self.require_scope(Scope::RequestsDecide)?;
        if !self.approves {
            return Err(ControlError::Denied("only root and the group agsh-approvers decide requests".into()));
        }
        Ok(())
    }
}

/// The peer of a TCP connection, before it is authenticated.
#[derive(Clone, Debug)]
pub struct RemotePeer {
    pub address: SocketAddr,
    /// Set, with the reason, if the kernel's information on the connection rules the peer out whatever token it has.
    pub denial_reason: Option<String>,
}

/// Returns the user's name or, for a uid without an account, as is common in containers, the number.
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
