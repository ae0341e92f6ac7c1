//! Fires a trigger for whoever has its secret.

use hmac::{Hmac, KeyInit as _, Mac as _};
use sha2::Sha256;
use subtle::ConstantTimeEq as _;

use super::firing::Cause;
use crate::broker::control::{Control, ControlError};
use crate::broker::identities::Visitor;
use crate::error::lock;
use crate::text;

/// It is held until its firing's turn.
pub const MAX_BODY_BYTES: usize = 1 << 20;

pub enum Proof<'a> {
    Secret(&'a str),
    /// The body's HMAC-SHA256 in hex, as GitHub and others send it.
    Signature(&'a str),
    None,
}

impl Proof<'_> {
    fn shows(&self, secret: &str, body: &[u8]) -> bool {
        match self {
            _ if secret.is_empty() => false,
            Self::Secret(given) => given.as_bytes().ct_eq(secret.as_bytes()).into(),
            Self::Signature(given) => Hmac::<Sha256>::new_from_slice(secret.as_bytes())
                .is_ok_and(|mac| mac.chain_update(body).verify_slice(&hex::decode(given).unwrap_or_default()).is_ok()),
            Self::None => false,
        }
    }
}

impl Control {
    pub async fn call_webhook(
        &self,
        visitor: &Visitor,
        (uid, name): (u32, &str),
        proof: &Proof<'_>,
        body: &[u8],
    ) -> Result<(), ControlError> {
        if let Some(why) = &visitor.barred {
            return Err(ControlError::Denied(why.clone()));
        }
        let armed = self.0.triggers.get(uid, name).ok().filter(|armed| proof.shows(&lock(&armed.stored).secret, body));
        let Some(armed) = armed else {
            // The same whether or not there is such a trigger.
            let why = ControlError::Unauthenticated(
                "send the webhook's secret as a bearer token, or sign with it in X-Hub-Signature-256".into(),
            );
            self.log_refusal(None, &why, visitor.address.to_string()).await;
            return Err(why);
        };
        self.0
            .queue(&armed, Cause::new(format!("a webhook from {}", visitor.address.ip()), text::from_bytes(body)))
            .await
    }
}
