//! Checks the enforcer's signatures on the log's chain, with the public key alone.

use std::collections::BTreeSet;
use std::path::Path;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, HeadSigned, VerifyResponse};
use agsh_ipc::signing::{self, Link, PUBLIC_KEY_PREFIX, SignedHead};
use prost::Message as _;
use ring::signature::{ED25519, UnparsedPublicKey};
use rusqlite::{Connection, OptionalExtension as _};

use crate::error::Error;
use crate::schema::{IS_RARE, LAYOUT};
use crate::{chain, sqlite};

pub struct PublicKey {
    key: UnparsedPublicKey<Vec<u8>>,
    id: String,
}

impl PublicKey {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let der = pem::parse(text).map_err(|_| "the key is not in PEM")?.into_contents();
        let key = der.strip_prefix(&PUBLIC_KEY_PREFIX).ok_or("the key is not an Ed25519 public key")?;
        Ok(Self { key: UnparsedPublicKey::new(&ED25519, key.into()), id: signing::key_id(&der) })
    }

    fn has_signed(&self, signed: &HeadSigned) -> bool {
        let claim = SignedHead {
            head: Link { seq: signed.through_seq, hash: signed.through_hash.clone() },
            previous: Link { seq: signed.previous_seq, hash: signed.previous_hash.clone() },
            unix_nano: signed.signed_unix_nano,
            may_be_pruned: signed.may_be_pruned,
            ..SignedHead::default()
        };
        hex::decode(&signed.signature)
            .is_ok_and(|signature| self.key.verify(claim.message().as_bytes(), &signature).is_ok())
    }
}

/// Verifies a copy of a log, which needs neither the services nor the private key.
pub fn verify_file(path: &Path, key: &PublicKey) -> Result<VerifyResponse, Error> {
    let db = sqlite::open_reader(path).map_err(|cause| LAYOUT.failure(path, &cause))?;
    sqlite::check_format(&db, path, &LAYOUT)?;
    verify(&db, key, chain::verify(&db, None, None)?)
}

/// Adds to the `report` on an intact chain what its signatures show.
pub(crate) fn verify(db: &Connection, key: &PublicKey, mut report: VerifyResponse) -> Result<VerifyResponse, Error> {
    if report.intact
        && let Some((seq, problem)) = first_problem(db, key, &mut report)?
    {
        report = VerifyResponse { intact: false, broken_seq: seq, problem: format!("event {seq} {problem}"), ..report };
    }
    Ok(report)
}

fn first_problem(
    db: &Connection,
    key: &PublicKey,
    report: &mut VerifyResponse,
) -> Result<Option<(u64, String)>, Error> {
    let _snapshot = db.unchecked_transaction()?;
    let pruned = chain::last_pruning(db)?.through_seq;
    let has_link = |seq: u64, hash: &str| {
        let mut select = db.prepare_cached("SELECT hash FROM events WHERE seq = ?")?;
        let stored = select.query_row([seq.cast_signed()], |row| row.get::<_, Vec<u8>>(0)).optional()?;
        Ok::<_, Error>(seq <= pruned || stored.is_some_and(|stored| hex::encode(stored) == hash))
    };
    let mut select = db.prepare(&format!(
        "SELECT body FROM events INDEXED BY events_by_kind WHERE {IS_RARE} AND kind = 'head_signed' AND seq BETWEEN ? AND ? ORDER BY seq"
    ))?;
    let mut rows = select.query([pruned + 1, report.head_seq].map(u64::cast_signed))?;
    let mut signed_heads = BTreeSet::new();
    // The signatures of an earlier key prove nothing here, and do no harm.
    let mut by_other_key = None;
    let mut may_be_pruned = true;
    while let Some(row) = rows.next()? {
        let Ok(Event { seq, kind: Some(Kind::HeadSigned(signed)), .. }) =
            Event::decode(row.get::<_, Vec<u8>>(0)?.as_slice())
        else {
            continue;
        };
        if signed.key_id != key.id {
            by_other_key.get_or_insert((seq, format!("is signed by another key, {}", signed.key_id)));
            continue;
        }
        by_other_key = None;
        if !key.has_signed(&signed) {
            return Ok(Some((seq, "has a signature that this key did not make".into())));
        }
        let previous = signed.previous_seq;
        if !has_link(previous, &signed.previous_hash)? || (previous > pruned && !signed_heads.contains(&previous)) {
            return Ok(Some((
                previous,
                "was signed, and the log no longer has it as it was, or lacks that signature".into(),
            )));
        }
        if !has_link(signed.through_seq, &signed.through_hash)? {
            return Ok(Some((
                signed.through_seq,
                "does not have the hash that was signed: it or an earlier one was rewritten".into(),
            )));
        }
        if signed_heads.is_empty() {
            report.signed_since_unix_nano = signed.signed_unix_nano;
        }
        signed_heads.insert(signed.through_seq);
        report.signed_through_seq = signed.through_seq;
        may_be_pruned = signed.may_be_pruned;
    }
    let forged_pruning = (pruned != 0 && !may_be_pruned)
        .then(|| (pruned, "was dropped, but it is signed that this log has no retention".into()));
    Ok(by_other_key.or(forged_pruning))
}
