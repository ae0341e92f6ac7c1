PRAGMA application_id = 1634168179;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE messages (
        place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, from_user TEXT NOT NULL,
        from_run TEXT NOT NULL, to_user TEXT NOT NULL, to_run TEXT NOT NULL, sent INTEGER NOT NULL,
        bytes INTEGER NOT NULL, text TEXT NOT NULL, delivered INTEGER NOT NULL
    ) STRICT;
INSERT INTO "messages" VALUES(1,'b90bd8c51b7363f5','nobody','952d89229f74','nobody','',1798566314931837517,5,'Kept.',0);
CREATE TABLE senders (user TEXT NOT NULL, sender TEXT NOT NULL, PRIMARY KEY (user, sender)) STRICT, WITHOUT ROWID;
INSERT INTO "senders" VALUES('nobody','nobody');
CREATE INDEX messages_by_users ON messages (to_user, from_user);
CREATE INDEX messages_delivered ON messages (to_run) WHERE delivered;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('messages',1);
COMMIT;
