//! Classifies events by how the writer must treat them.

use agsh_api::proto::event::Kind;

/// Whether the event grants someone rights. Such an event must be synced to disk before the rights take effect.
pub(crate) fn grants_rights(kind: &Kind) -> bool {
    match kind {
        Kind::RequestChanged(change) => change.request.as_ref().is_some_and(|request| request.status == "approved"),
        Kind::ServerChanged(change) => change.action == "accepted",
        Kind::RunStarted(_)
        | Kind::RunResumed(_)
        | Kind::IdentityAdded(_)
        | Kind::TokenIssued(_)
        | Kind::LoggedIn(_)
        | Kind::SecretChanged(_)
        | Kind::TriggerChanged(_)
        | Kind::ChatChanged(_)
        | Kind::InboxChanged(_) => true,
        _ => false,
    }
}

/// Whether the event may use the reserve of a full disk. These events record the end of something or the state of the
/// log, so no run can cause many of them.
pub(crate) fn may_use_reserve(kind: &Kind) -> bool {
    match kind {
        Kind::RequestChanged(change) => {
            change.request.as_ref().is_some_and(|request| !["pending", "approved"].contains(&request.status.as_str()))
        }
        Kind::ModelCall(call) => call.was_charged(),
        Kind::TriggerChanged(change) => change.action == "removed",
        Kind::SecretChanged(change) => change.action == "removed",
        Kind::ChatChanged(change) => change.action == "removed",
        Kind::ServiceStarted(_)
        | Kind::ServiceStopped(_)
        | Kind::HeadSigned(_)
        | Kind::SwitchThrown(_)
        | Kind::FloorTightened(_)
        | Kind::RunRefused(_)
        | Kind::UncleanStop(_)
        | Kind::DiskLow(_)
        | Kind::HooksUnreliable(_)
        | Kind::LogPruned(_)
        | Kind::ExportRejected(_)
        | Kind::RunEnded(_)
        | Kind::RunKilled(_)
        | Kind::RunPaused(_)
        | Kind::LimitHit(_)
        | Kind::EventsLost(_)
        | Kind::CallEnded(_)
        | Kind::HttpResponse(_)
        | Kind::IdentityRemoved(_)
        | Kind::TokenRevoked(_)
        | Kind::LoggedOut(_) => true,
        _ => false,
    }
}
