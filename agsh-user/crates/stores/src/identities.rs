//! The SQLite store of identities, tokens and logins. Only the SHA-256 of each secret is stored.

use std::path::Path;
use std::sync::Mutex;

use agsh_api::proto::{Identity, Token};
use agsh_audit::{Layout, sqlite};
use agsh_base::sync::lock;
use agsh_sys::clock;
use rusqlite::{Connection, OptionalExtension as _, Params, Result, Row, params};

use crate::validity::{self, Validity};

/// How long a login lasts: somewhat more than a working day.
pub const LOGIN_NANOS: i64 = 12 * 3600 * 1_000_000_000;
pub const VALID: &str = "valid";
const REVOKED: &str = "revoked";
/// How many of a user's expired or revoked tokens are kept, so that their holders can be told why they fail.
const ENDED_TOKENS_KEPT: u32 = 256;
/// A login beyond this number evicts the token's oldest one.
const LOGINS_PER_TOKEN: u32 = 32;

/// `sync_and_wipe` is set because a revocation must survive a power cut.
const LAYOUT: Layout =
    Layout { what: "store of identities", tag: *b"agid", format: 1, schema: SCHEMA, sync_and_wipe: true };
const SCHEMA: &str = "
    CREATE TABLE identities (
        uid INTEGER NOT NULL, name TEXT NOT NULL, user TEXT NOT NULL, kind TEXT NOT NULL, tier TEXT NOT NULL,
        autonomy INTEGER NOT NULL, created INTEGER NOT NULL, created_by TEXT NOT NULL, UNIQUE (uid, name)
    ) STRICT;
    CREATE TABLE tokens (
        id TEXT NOT NULL UNIQUE, hash BLOB NOT NULL UNIQUE, uid INTEGER NOT NULL, user TEXT NOT NULL,
        identity TEXT NOT NULL, kind TEXT NOT NULL, scopes TEXT NOT NULL, issued INTEGER NOT NULL,
        expires INTEGER NOT NULL, revoked INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX tokens_by_uid ON tokens (uid);
    CREATE TABLE logins (
        hash BLOB NOT NULL UNIQUE, csrf_hash BLOB NOT NULL, token_id TEXT NOT NULL, expires INTEGER NOT NULL
    ) STRICT;
";

/// The store of each token's and login's deadline on the boot clock, for this boot. Without this file, they expire by
/// the wall clock alone.
const ENDS_LAYOUT: Layout = Layout {
    what: "store of tokens' ends",
    tag: *b"agen",
    format: 1,
    schema: "CREATE TABLE ends (hash BLOB PRIMARY KEY, boot_id INTEGER NOT NULL, since_boot INTEGER NOT NULL) STRICT;",
    sync_and_wipe: true,
};
const TOKENS: &str = "SELECT * FROM tokens LEFT JOIN ends USING (hash)";

pub type Hash = [u8; 32];

pub struct StoredLogin {
    pub csrf_hash: Hash,
    pub token_id: String,
    pub expires_unix_nano: i64,
}

pub struct Store(Mutex<Connection>);

impl Store {
    pub fn open(state: &Path) -> Result<Self, sqlite::Error> {
        let db = sqlite::open(&state.join("identities.sqlite"), &LAYOUT)?;
        let ends = state.join("token-ends.sqlite");
        let failed = |cause: rusqlite::Error| ENDS_LAYOUT.failure(&ends, &cause);
        // The broker must start even on a full disk, where it can neither create this file nor delete rows from it.
        match sqlite::open(&ends, &ENDS_LAYOUT) {
            Err(sqlite::Error::NoRoom { .. }) => {
                let in_memory = ENDS_LAYOUT.schema.replace("CREATE", "CREATE TEMP");
                db.execute_batch(&in_memory).map_err(failed)?;
            }
            opened => {
                drop(opened?);
                db.execute("ATTACH ? AS this_boot", [ends.as_os_str().as_encoded_bytes()]).map_err(failed)?;
                let _ = db.execute("DELETE FROM ends WHERE boot_id != ?", [clock::boot_id()]);
            }
        }
        Ok(Self(Mutex::new(db)))
    }

    fn select<T>(&self, sql: &str, values: impl Params, read: fn(&Row<'_>) -> Result<T>) -> Result<Vec<T>> {
        lock(&self.0).prepare_cached(sql)?.query_map(values, read)?.collect()
    }

    pub fn identities(&self, uid: u32) -> Result<Vec<Identity>> {
        self.select("SELECT * FROM identities WHERE uid = ? ORDER BY rowid", [uid], |row| {
            Ok(Identity {
                name: row.get("name")?,
                uid: row.get("uid")?,
                user: row.get("user")?,
                kind: row.get("kind")?,
                tier: row.get("tier")?,
                autonomy: row.get("autonomy")?,
                created_unix_nano: row.get("created")?,
                created_by: row.get("created_by")?,
            })
        })
    }

    pub fn add_identities(&self, identities: &[Identity]) -> Result<()> {
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        for Identity { name, uid, user, kind, tier, autonomy, created_unix_nano, created_by } in identities {
            change.execute(
                "INSERT INTO identities VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                params![uid, name, user, kind, tier, autonomy, created_unix_nano, created_by],
            )?;
        }
        change.commit()
    }

    /// Removes an identity and revokes its tokens. Returns those tokens.
    pub fn remove_identity(&self, identity: &Identity) -> Result<Vec<Token>> {
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        change.execute("DELETE FROM identities WHERE uid = ? AND name = ?", (identity.uid, &identity.name))?;
        let revoked = change
            .prepare("UPDATE tokens SET revoked = 1 WHERE uid = ? AND identity = ? AND NOT revoked RETURNING *")?
            .query_map((identity.uid, &identity.name), read_token)?
            .collect::<Result<_>>()?;
        change.commit()?;
        Ok(revoked)
    }

    pub fn tokens(&self, uid: u32) -> Result<Vec<Token>> {
        self.select(&format!("{TOKENS} WHERE uid = ? ORDER BY tokens.rowid"), [uid], read_token)
    }

    pub fn token(&self, id: &str) -> Result<Option<Token>> {
        Ok(self.select(&format!("{TOKENS} WHERE id = ?"), [id], read_token)?.pop())
    }

    /// Looks a token up by its hash. The time taken depends only on the hash, which reveals nothing about a secret.
    pub fn token_with(&self, hash: &Hash) -> Result<Option<Token>> {
        Ok(self.select(&format!("{TOKENS} WHERE hash = ?"), [hash], read_token)?.pop())
    }

    pub fn add_token(&self, token: &Token, hash: &Hash) -> Result<()> {
        let Token { id, uid, user, identity, kind, scopes, issued_unix_nano, expires_unix_nano, status: _ } = token;
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        change.execute(
            "DELETE FROM tokens WHERE rowid IN (
                SELECT tokens.rowid FROM tokens LEFT JOIN ends USING (hash)
                WHERE uid = ? AND (revoked OR coalesce(since_boot <= ?, expires <= ?))
                ORDER BY tokens.rowid DESC LIMIT -1 OFFSET ?
            )",
            (uid, validity::since_boot(), issued_unix_nano, ENDED_TOKENS_KEPT),
        )?;
        // A certificate can be given a new token once its previous one has expired or been revoked.
        change.execute("DELETE FROM tokens WHERE hash = ?", [hash])?;
        change.execute(
            "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
            params![id, hash, uid, user, identity, kind, scopes.join(" "), issued_unix_nano, expires_unix_nano],
        )?;
        add_end(&change, hash, *expires_unix_nano)?;
        change.commit()
    }

    /// Revokes a token and returns it. Returns `None` if it was already revoked.
    pub fn revoke(&self, id: &str) -> Result<Option<Token>> {
        Ok(self
            .select("UPDATE tokens SET revoked = 1 WHERE id = ? AND NOT revoked RETURNING *", [id], read_token)?
            .pop())
    }

    /// Looks up a login that has not expired.
    pub fn login(&self, hash: &Hash) -> Result<Option<StoredLogin>> {
        let sql =
            "SELECT csrf_hash, token_id, expires, since_boot FROM logins LEFT JOIN ends USING (hash) WHERE hash = ?";
        let read = |row: &Row<'_>| {
            let login = StoredLogin { csrf_hash: row.get(0)?, token_id: row.get(1)?, expires_unix_nano: row.get(2)? };
            let validity = Validity {
                from_unix_nano: login.expires_unix_nano.saturating_sub(LOGIN_NANOS),
                until_unix_nano: login.expires_unix_nano,
                until_since_boot: row.get(3)?,
            };
            Ok(validity.remaining().is_some().then_some(login))
        };
        Ok(lock(&self.0).query_row(sql, [hash], read).optional()?.flatten())
    }

    pub fn add_login(&self, hash: &Hash, login: &StoredLogin) -> Result<()> {
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        change.execute(
            "INSERT INTO logins VALUES (?, ?, ?, ?)",
            (hash, login.csrf_hash, &login.token_id, login.expires_unix_nano),
        )?;
        change.execute(
            "DELETE FROM logins WHERE token_id NOT IN (SELECT id FROM tokens)
             OR hash IN (SELECT hash FROM ends WHERE since_boot <= ?)
             OR rowid IN (SELECT rowid FROM logins WHERE token_id = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            (validity::since_boot(), &login.token_id, LOGINS_PER_TOKEN),
        )?;
        add_end(&change, hash, login.expires_unix_nano)?;
        change.commit()
    }

    pub fn remove_login(&self, hash: &Hash) -> Result<()> {
        lock(&self.0).execute("DELETE FROM logins WHERE hash = ?", [hash])?;
        Ok(())
    }
}

/// Stores a deadline on the boot clock, and deletes the deadlines of tokens and logins that are gone.
fn add_end(db: &Connection, hash: &Hash, unix_nano: i64) -> Result<()> {
    db.execute("DELETE FROM ends WHERE hash NOT IN (SELECT hash FROM tokens UNION ALL SELECT hash FROM logins)", [])?;
    db.execute("REPLACE INTO ends VALUES (?, ?, ?)", (hash, clock::boot_id(), validity::to_since_boot(unix_nano)))?;
    Ok(())
}

/// Reads a row with the columns of [`TOKENS`]. A revoked token's row needs only those of the table `tokens`.
fn read_token(row: &Row<'_>) -> Result<Token> {
    let issued_unix_nano = row.get("issued")?;
    let expires_unix_nano = row.get("expires")?;
    let status = if row.get("revoked")? {
        REVOKED
    } else {
        let until_since_boot = row.get("since_boot")?;
        let validity =
            Validity { from_unix_nano: issued_unix_nano, until_unix_nano: expires_unix_nano, until_since_boot };
        if validity.remaining().is_some() { VALID } else { "expired" }
    };
    Ok(Token {
        id: row.get("id")?,
        uid: row.get("uid")?,
        user: row.get("user")?,
        identity: row.get("identity")?,
        kind: row.get("kind")?,
        scopes: row.get::<_, String>("scopes")?.split(' ').map(String::from).collect(),
        issued_unix_nano,
        expires_unix_nano,
        status: status.into(),
    })
}
