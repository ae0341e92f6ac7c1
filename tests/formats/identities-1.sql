PRAGMA application_id = 1634167140;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE identities (
        uid INTEGER NOT NULL, name TEXT NOT NULL, user TEXT NOT NULL, kind TEXT NOT NULL, tier TEXT NOT NULL,
        autonomy INTEGER NOT NULL, created INTEGER NOT NULL, created_by TEXT NOT NULL, UNIQUE (uid, name)
    ) STRICT;
INSERT INTO "identities" VALUES(65534,'owner','nobody','agent','owner',2,1798566314880234874,'nobody');
INSERT INTO "identities" VALUES(65534,'chat','nobody','agent','member',1,1798566314880245737,'nobody/owner');
INSERT INTO "identities" VALUES(65534,'builder','nobody','agent','member',2,1798566314886278335,'nobody');
INSERT INTO "identities" VALUES(65534,'guest','nobody','person','',0,1798566314891816854,'nobody');
CREATE TABLE logins (
        hash BLOB NOT NULL UNIQUE, csrf_hash BLOB NOT NULL, token_id TEXT NOT NULL, expires INTEGER NOT NULL
    ) STRICT;
CREATE TABLE tokens (
        id TEXT NOT NULL UNIQUE, hash BLOB NOT NULL UNIQUE, uid INTEGER NOT NULL, user TEXT NOT NULL,
        identity TEXT NOT NULL, kind TEXT NOT NULL, scopes TEXT NOT NULL, issued INTEGER NOT NULL,
        expires INTEGER NOT NULL, revoked INTEGER NOT NULL
    ) STRICT;
INSERT INTO "tokens" VALUES('52e361a06322',X'9E799866A430BBCA0433E263F82AD39D2FA9A667E59B48926CE9074212F6B509',65534,'nobody','guest','person','runs:read runs:control events:read requests:read requests:decide chat',1798566314902798923,1798652714902798923,0);
CREATE INDEX tokens_by_uid ON tokens (uid);
COMMIT;
