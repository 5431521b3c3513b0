-- Format version 1 of a store. Times are milliseconds since 1970.

CREATE TABLE store (node TEXT NOT NULL, starts INTEGER NOT NULL, edits INTEGER NOT NULL) STRICT;

-- The messages that have ended here. A key is a digest of the origin, the destination and the id.
CREATE TABLE ids (
    key BLOB PRIMARY KEY,
    hash BLOB NOT NULL,
    is_delivered INTEGER NOT NULL,
    noted INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX ids_by_age ON ids (noted);

-- Files in an inbox that may still have their hidden names.
CREATE TABLE staged (
    seq INTEGER PRIMARY KEY,
    key BLOB NOT NULL UNIQUE,
    folder BLOB NOT NULL,
    file TEXT NOT NULL,
    name BLOB NOT NULL
) STRICT;

-- The messages from one origin to one destination. The triggers below keep the sums.
CREATE TABLE queues (
    queue INTEGER PRIMARY KEY AUTOINCREMENT,
    destination TEXT NOT NULL,
    origin TEXT NOT NULL,
    end_node TEXT NOT NULL,
    is_report INTEGER NOT NULL,
    waiting INTEGER NOT NULL DEFAULT 0,
    undeliverable INTEGER NOT NULL DEFAULT 0,
    reports INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0,
    -- The waiting messages up to this seq may have arrived.
    offered INTEGER NOT NULL DEFAULT 0,
    last_failure TEXT,
    UNIQUE (destination, origin, end_node, is_report)
) STRICT;

CREATE TABLE messages (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    queue INTEGER NOT NULL,
    -- 0 waiting, 1 undeliverable, 2 report.
    state INTEGER NOT NULL,
    id BLOB NOT NULL,
    name BLOB,
    -- The nodes that it passed before this one.
    via TEXT NOT NULL,
    first_store TEXT NOT NULL,
    since INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    -- A copy may have arrived, apart from what `offered` and `handover` say.
    is_repeat INTEGER NOT NULL,
    -- The session in which it came, until the holder before has said that it dropped its copy.
    handover INTEGER,
    verdict TEXT,
    -- What it counts against the queue limit.
    cost INTEGER NOT NULL,
    size INTEGER NOT NULL,
    hash BLOB NOT NULL,
    -- The body is in this file of `bodies`, or else here.
    file TEXT,
    body BLOB
) STRICT;
CREATE INDEX messages_in_order ON messages (queue) WHERE state = 0;
CREATE INDEX messages_by_expiry ON messages (queue, expires) WHERE state = 0;
CREATE INDEX messages_by_handover ON messages (handover) WHERE handover IS NOT NULL;
CREATE INDEX messages_by_file ON messages (file) WHERE file IS NOT NULL;
CREATE INDEX reports_by_expiry ON messages (expires) WHERE state = 2;

CREATE TRIGGER count_new AFTER INSERT ON messages BEGIN
    UPDATE queues SET
        waiting = waiting + (new.state = 0),
        undeliverable = undeliverable + (new.state = 1),
        reports = reports + (new.state = 2),
        bytes = bytes + new.cost
    WHERE queue = new.queue;
END;

CREATE TRIGGER count_moved AFTER UPDATE OF state ON messages BEGIN
    UPDATE queues SET
        waiting = waiting + (new.state = 0) - (old.state = 0),
        undeliverable = undeliverable + (new.state = 1) - (old.state = 1)
    WHERE queue = new.queue;
END;

CREATE TRIGGER count_dropped AFTER DELETE ON messages BEGIN
    UPDATE queues SET
        waiting = waiting - (old.state = 0),
        undeliverable = undeliverable - (old.state = 1),
        reports = reports - (old.state = 2),
        bytes = bytes - old.cost
    WHERE queue = old.queue;
    DELETE FROM queues WHERE queue = old.queue AND bytes = 0;
END;
