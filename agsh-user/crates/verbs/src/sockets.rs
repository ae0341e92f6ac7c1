//! Verbs that use sockets. The worker owns the sockets.

use std::time::Duration;

use agsh_common::net::flag::UDP;
use agsh_common::rights::Rights;
use agsh_ipc::run::Tier;
use agsh_jobs::binary;
use agsh_jobs::details::{Destination, SocketJob};
use agsh_jobs::job::Job;
use agsh_policy::Access;
use agsh_policy::address::parse_destination;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::context::{Call, Context, Entry};
use crate::failure::Failure;
use crate::http::failure;
use crate::json::is_default;
use crate::refusal::Refusal;
use crate::verb::{Effect, Verb, entry};
use crate::wait::{capped_wait, millis};

/// The limit for one `socket_send`.
const MAX_SEND_BYTES: usize = 1 << 20;
/// The limit for one `socket_receive`. It fits the largest datagram.
const MAX_RECEIVE_BYTES: usize = 64 << 10;
const DEFAULT_WAIT_SECONDS: u32 = 10;

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<OpenSocket>(), entry::<SocketSend>(), entry::<SocketReceive>(), entry::<CloseSocket>()]
}

async fn run_socket_job<T: DeserializeOwned>(call: &Call, job: SocketJob) -> Result<T, Failure> {
    Ok(call.run_job(&Job::Socket(job)).await?.value)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct OpenSocket {
    address: String,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Opened {
    socket: u64,
    peer: String,
}

impl OpenSocket {
    /// Resolves the address. Landlock cannot distinguish Unix sockets, so in that tier the rules for them are checked
    /// here.
    async fn destination(&self, call: &Call) -> Result<Destination, Failure> {
        let must_check = call.record.tier == Tier::Landlock;
        let refuse = |decision| Err(Refusal::by_rule("connect", decision).into());
        if let Some(name) = self.address.strip_prefix('@') {
            let decision = call.evaluator().decide(&Access::Abstract(name.into()));
            return if must_check && !decision.allowed {
                refuse(decision)
            } else {
                Ok(Destination::Abstract(name.into()))
            };
        }
        if self.address.starts_with(['/', '.', '~']) {
            let path: String = run_socket_job(call, SocketJob::RealPath(call.absolute(&self.address))).await?;
            let decision = call.decide(path.clone().into(), Rights::UNIX);
            // If the run may write to this path, it may have created the socket itself.
            let may_be_own = !decision.by_deny && call.decide(path.clone().into(), Rights::WRITE).allowed;
            return if must_check && !decision.allowed && !may_be_own {
                refuse(decision)
            } else {
                Ok(Destination::Path(path))
            };
        }
        let (protocol, host, port) = parse_destination(&self.address)
            .map_err(|problem| Failure::Error(format!("invalid address: {problem}")))?;
        let addresses =
            call.services.run_egress.locate(protocol, &host, port).await.map_err(|fault| failure("connect", fault))?;
        Ok(if protocol == UDP { Destination::Udp(addresses) } else { Destination::Tcp(addresses) })
    }
}

impl Verb for OpenSocket {
    const NAME: &str = "open_socket";
    const DESCRIPTION: &str = "Connect to HOST:PORT, udp://HOST:PORT, or a Unix socket's /path or @name.";
    const EFFECT: Effect = Effect::Anything;
    const LOGGED: &[&str] = &["peer"];
    type Output = Opened;

    fn target(&self, _: &Context) -> String {
        // Log only a valid address. A URL passed by mistake could contain a token.
        let is_valid = self.address.starts_with(['/', '.', '~', '@']) || parse_destination(&self.address).is_ok();
        if is_valid { self.address.clone() } else { String::new() }
    }

    async fn call(self, call: &Call) -> Result<Opened, Failure> {
        let (socket, peer) = run_socket_job(call, SocketJob::Open(self.destination(call).await?)).await?;
        Ok(Opened { socket, peer })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SocketSend {
    socket: u64,
    data: String,
    #[serde(default)]
    base64: bool,
    #[serde(default)]
    end: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Sent {
    size: usize,
}

impl Verb for SocketSend {
    const NAME: &str = "socket_send";
    const DESCRIPTION: &str = "Send text, or bytes in base64. `end` then closes this side.";
    const EFFECT: Effect = Effect::Anything;
    type Output = Sent;

    async fn call(self, call: &Call) -> Result<Sent, Failure> {
        let Self { socket, data, base64, end } = self;
        let data = if base64 { data } else { STANDARD.encode(data) };
        if data.len() > MAX_SEND_BYTES.div_ceil(3) * 4 {
            return Err(Failure::Error(format!("one call can send {MAX_SEND_BYTES} bytes; nothing was sent")));
        }
        Ok(Sent { size: run_socket_job(call, SocketJob::Send { socket, data, end }).await? })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SocketReceive {
    socket: u64,
    wait_seconds: Option<u32>,
}

#[derive(Default, Serialize, JsonSchema)]
pub(crate) struct Received {
    data: String,
    #[serde(skip_serializing_if = "is_default")]
    base64: bool,
    closed: bool,
}

impl SocketReceive {
    fn wait(&self) -> Duration {
        capped_wait(self.wait_seconds.unwrap_or(DEFAULT_WAIT_SECONDS).into())
    }
}

impl Verb for SocketReceive {
    const NAME: &str = "socket_receive";
    const DESCRIPTION: &str = "Wait for data, and take what has come. It is in base64 unless it is text.";
    const EFFECT: Effect = Effect::Anything;
    type Output = Received;

    fn timeout(&self) -> Option<Duration> {
        Some(Call::timeout_for_wait(self.wait()))
    }

    async fn call(self, call: &Call) -> Result<Received, Failure> {
        let wait_millis = millis(call.wait_budget(self.wait()));
        let job = SocketJob::Receive { socket: self.socket, max_bytes: MAX_RECEIVE_BYTES, wait_millis };
        let Some(data) = run_socket_job::<Option<String>>(call, job).await? else {
            return Ok(Received { closed: true, ..Received::default() });
        };
        let text = STANDARD.decode(&data).ok().and_then(|bytes| binary::as_text(&bytes, false).map(String::from));
        Ok(Received { base64: text.is_none(), data: text.unwrap_or(data), closed: false })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CloseSocket {
    socket: u64,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Closed {
    closed: bool,
}

impl Verb for CloseSocket {
    const NAME: &str = "close_socket";
    const DESCRIPTION: &str = "Close a socket.";
    const EFFECT: Effect = Effect::Overwrites;
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = Closed;

    async fn call(self, call: &Call) -> Result<Closed, Failure> {
        run_socket_job::<()>(call, SocketJob::Close { socket: self.socket }).await?;
        Ok(Closed { closed: true })
    }
}
