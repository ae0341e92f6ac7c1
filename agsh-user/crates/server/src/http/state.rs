//! The state that the handlers of one HTTP listener share.

use agsh_broker::ControlApi;

use crate::chat::turn::Chats;

/// One listener's configuration, and its handles to the broker.
#[derive(Clone)]
pub(crate) struct ListenerState {
    pub control: ControlApi,
    pub port: u16,
    pub has_tls: bool,
    pub chats: Chats,
}
