//! Fires a webhook trigger for a caller who proves that they know its secret.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use agsh_base::hash::sha256;
use agsh_base::sync::lock;
use agsh_base::text;
use ring::hmac;
use subtle::ConstantTimeEq as _;

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::principal::RemotePeer;
use crate::triggers::service::Cause;

/// A webhook's body is limited because it stays in memory until its firing starts.
pub const MAX_BODY_BYTES: usize = 1 << 20;

/// How long a signed body is remembered. A signature has no timestamp, so anyone who saw one could replay it.
const REPLAY_WINDOW: Duration = Duration::from_hours(24);
const MAX_REMEMBERED: usize = 4096;

/// How the caller of a webhook authenticates.
pub enum WebhookAuth<'a> {
    Secret(&'a str),
    /// The body's HMAC-SHA256 in hex, as GitHub and others send it.
    Signature(&'a str),
    None,
}

impl WebhookAuth<'_> {
    fn is_valid(&self, secret: &str, body: &[u8]) -> bool {
        match self {
            _ if secret.is_empty() => false,
            Self::Secret(given) => given.as_bytes().ct_eq(secret.as_bytes()).into(),
            Self::Signature(given) => {
                let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
                hmac::verify(&key, body, &hex::decode(given).unwrap_or_default()).is_ok()
            }
            Self::None => false,
        }
    }
}

impl ControlApi {
    pub async fn call_webhook(
        &self,
        remote_peer: &RemotePeer,
        (uid, name): (u32, &str),
        proof: &WebhookAuth<'_>,
        body: &[u8],
    ) -> Result<(), ControlError> {
        if let Some(why) = &remote_peer.denial_reason {
            return Err(ControlError::Denied(why.clone()));
        }
        let armed =
            self.0.triggers.get(uid, name).ok().filter(|armed| proof.is_valid(&lock(&armed.stored).secret, body));
        let Some(armed) = armed else {
            // The error is the same whether or not the trigger exists.
            let why = ControlError::Unauthenticated(
                "send the webhook's secret as a bearer token, or sign with it in X-Hub-Signature-256".into(),
            );
            self.0.identities.log_refusal(None, &why, remote_peer.address.to_string()).await;
            return Err(why);
        };
        let signed = matches!(proof, WebhookAuth::Signature(_)).then(|| sha256(&[body]));
        if signed.is_some_and(|hash| !is_new(&mut lock(&armed.signed), hash)) {
            return Err(ControlError::Conflict("this signed body has been taken already".into()));
        }
        let cause = Cause::new(format!("a webhook from {}", remote_peer.address.ip()), text::from_bytes(body));
        let queued = self.0.triggers.queue(&armed, cause).await;
        if queued.is_err() {
            // The sender may retry a body that was not queued.
            lock(&armed.signed).retain(|(_, hash)| Some(*hash) != signed);
        }
        queued
    }
}

/// Returns whether `hash` has not been seen recently, and if so records it.
fn is_new(seen: &mut VecDeque<(Instant, [u8; 32])>, hash: [u8; 32]) -> bool {
    seen.retain(|(time, _)| time.elapsed() < REPLAY_WINDOW);
    let is_new = seen.iter().all(|(_, known)| *known != hash);
    if is_new {
        seen.truncate(MAX_REMEMBERED - 1);
        seen.push_front((Instant::now(), hash));
    }
    is_new
}
