//! Where identities, tokens and logins are kept. Of each secret there is only the SHA-256.

use std::path::Path;
use std::sync::Mutex;

use rusqlite::{Connection, OptionalExtension as _, Params, Result, Row, params};

use crate::error::lock;
use crate::proto::{self, Identity, Token};
use crate::store::sqlite::{self, Layout};

pub const VALID: &str = "valid";
const REVOKED: &str = "revoked";
/// How many of a user's tokens that have ended are kept, so that their holders can be told why they fail.
const ENDED_TOKENS_KEPT: u32 = 256;
/// A login past this ends the token's oldest.
const LOGINS_PER_TOKEN: u32 = 32;

/// A revocation must outlast a power cut.
const LAYOUT: Layout =
    Layout { what: "store of identities", tag: *b"agid", format: 1, schema: SCHEMA, is_careful: true };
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

pub type Hash = [u8; 32];

pub struct StoredLogin {
    pub csrf_hash: Hash,
    pub token_id: String,
    pub expires_unix_nano: i64,
}

pub struct Store(Mutex<Connection>);

impl Store {
    pub fn open(state: &Path) -> Result<Self, sqlite::Error> {
        sqlite::open(&state.join("identities.sqlite"), &LAYOUT).map(|db| Self(Mutex::new(db)))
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

    /// Returns the tokens that it revoked with it.
    pub fn remove_identity(&self, identity: &Identity) -> Result<Vec<Token>> {
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        change.execute("DELETE FROM identities WHERE uid = ? AND name = ?", (identity.uid, &identity.name))?;
        let revoked = change
            .prepare("UPDATE tokens SET revoked = 1 WHERE uid = ? AND identity = ? AND NOT revoked RETURNING *")?
            .query_map((identity.uid, &identity.name), read_token)?
            .collect::<Result<_>>()?;
        change.commit().map(|()| revoked)
    }

    pub fn tokens(&self, uid: u32) -> Result<Vec<Token>> {
        self.select("SELECT * FROM tokens WHERE uid = ? ORDER BY rowid", [uid], read_token)
    }

    pub fn token(&self, id: &str) -> Result<Option<Token>> {
        Ok(self.select("SELECT * FROM tokens WHERE id = ?", [id], read_token)?.pop())
    }

    /// How long this takes depends only on the hash, which tells a guesser nothing about a secret.
    pub fn token_with(&self, hash: &Hash) -> Result<Option<Token>> {
        Ok(self.select("SELECT * FROM tokens WHERE hash = ?", [hash], read_token)?.pop())
    }

    pub fn add_token(&self, token: &Token, hash: &Hash) -> Result<()> {
        let Token { id, uid, user, identity, kind, scopes, issued_unix_nano, expires_unix_nano, status: _ } = token;
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        change.execute(
            "DELETE FROM tokens WHERE rowid IN (
                SELECT rowid FROM tokens WHERE uid = ? AND (revoked OR expires <= ?) ORDER BY rowid DESC LIMIT -1 OFFSET ?
            )",
            (uid, issued_unix_nano, ENDED_TOKENS_KEPT),
        )?;
        // A certificate can be given a new token once its last has ended.
        change.execute("DELETE FROM tokens WHERE hash = ?", [hash])?;
        change.execute(
            "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
            params![id, hash, uid, user, identity, kind, scopes.join(" "), issued_unix_nano, expires_unix_nano],
        )?;
        change.commit()
    }

    /// Returns the token, unless it was revoked already.
    pub fn revoke(&self, id: &str) -> Result<Option<Token>> {
        Ok(self
            .select("UPDATE tokens SET revoked = 1 WHERE id = ? AND NOT revoked RETURNING *", [id], read_token)?
            .pop())
    }

    /// A login that has not ended.
    pub fn login(&self, hash: &Hash) -> Result<Option<StoredLogin>> {
        let sql = "SELECT csrf_hash, token_id, expires FROM logins WHERE hash = ? AND expires > ?";
        let read = |row: &Row<'_>| {
            Ok(StoredLogin { csrf_hash: row.get(0)?, token_id: row.get(1)?, expires_unix_nano: row.get(2)? })
        };
        lock(&self.0).query_row(sql, (hash, proto::now_unix_nano()), read).optional()
    }

    pub fn add_login(&self, hash: &Hash, login: &StoredLogin) -> Result<()> {
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        change.execute(
            "INSERT INTO logins VALUES (?, ?, ?, ?)",
            (hash, login.csrf_hash, &login.token_id, login.expires_unix_nano),
        )?;
        change.execute(
            "DELETE FROM logins WHERE expires <= ?
             OR rowid IN (SELECT rowid FROM logins WHERE token_id = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            (proto::now_unix_nano(), &login.token_id, LOGINS_PER_TOKEN),
        )?;
        change.commit()
    }

    pub fn remove_login(&self, hash: &Hash) -> Result<()> {
        lock(&self.0).execute("DELETE FROM logins WHERE hash = ?", [hash]).map(drop)
    }
}

fn read_token(row: &Row<'_>) -> Result<Token> {
    let expires_unix_nano = row.get("expires")?;
    let unrevoked = if expires_unix_nano > proto::now_unix_nano() { VALID } else { "expired" };
    Ok(Token {
        id: row.get("id")?,
        uid: row.get("uid")?,
        user: row.get("user")?,
        identity: row.get("identity")?,
        kind: row.get("kind")?,
        scopes: row.get::<_, String>("scopes")?.split(' ').map(String::from).collect(),
        issued_unix_nano: row.get("issued")?,
        expires_unix_nano,
        status: if row.get("revoked")? { REVOKED } else { unrevoked }.into(),
    })
}
