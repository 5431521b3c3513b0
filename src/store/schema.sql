-- Format version 2 of a store. Times are milliseconds on the store's own clocks.
-- A `checksum` covers the columns before it. A store's schema must be this text, to the letter.

CREATE TABLE store (
    node TEXT NOT NULL,
    checksum INTEGER AS (checksum(node)) STORED,
    edits INTEGER NOT NULL
) STRICT;

-- How many commits the node has made, and its clocks at the last one.
CREATE TABLE progress (
    commits INTEGER NOT NULL,
    running INTEGER NOT NULL,
    elapsed INTEGER NOT NULL,
    wall INTEGER NOT NULL,
    checksum INTEGER AS (checksum(commits, running, elapsed, wall)) STORED
) STRICT;

-- The messages that have ended here. A key is a digest of the origin, the destination and the id.
CREATE TABLE ids (
    cluster INTEGER NOT NULL,
    key BLOB NOT NULL,
    hash BLOB NOT NULL,
    is_delivered INTEGER NOT NULL,
    noted INTEGER NOT NULL,
    checksum INTEGER AS (checksum(cluster, key, hash, is_delivered, noted)) STORED,
    PRIMARY KEY (cluster, key)
) STRICT, WITHOUT ROWID;
CREATE INDEX ids_by_age ON ids (noted);

-- Files in an inbox that may still have their hidden names.
CREATE TABLE staged (
    seq INTEGER PRIMARY KEY,
    key BLOB NOT NULL UNIQUE,
    folder BLOB NOT NULL,
    file TEXT NOT NULL,
    name BLOB NOT NULL,
    mount_point BLOB,
    cluster INTEGER NOT NULL,
    checksum INTEGER AS (checksum(seq, key, folder, file, name, mount_point, cluster)) STORED
) STRICT;

-- The messages that a later store may report on. A pair is a digest of an origin and a destination.
CREATE TABLE handed_on (
    pair BLOB NOT NULL,
    id BLOB NOT NULL,
    expires INTEGER NOT NULL,
    checksum INTEGER AS (checksum(pair, id, expires)) STORED,
    reports INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (pair, id)
) STRICT, WITHOUT ROWID;
CREATE INDEX handed_on_by_expiry ON handed_on (expires);

-- The messages from one origin to one destination. The triggers below keep the sums.
CREATE TABLE queues (
    queue INTEGER PRIMARY KEY AUTOINCREMENT,
    destination TEXT NOT NULL,
    origin TEXT NOT NULL,
    end_node TEXT NOT NULL,
    -- 0 messages, 1 reports, 2 calls, 3 answers, 4 envelopes, 5 views, 6 receipts.
    kind INTEGER NOT NULL,
    -- It is not generated, or else each new sum would rewrite the index too.
    checksum INTEGER NOT NULL DEFAULT 0,
    waiting INTEGER NOT NULL DEFAULT 0,
    undeliverable INTEGER NOT NULL DEFAULT 0,
    reports INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0,
    -- The waiting messages up to this seq may have arrived.
    offered INTEGER NOT NULL DEFAULT 0,
    last_failure TEXT
) STRICT;
-- With the checksum, this is a second copy of the one record that many messages depend on.
CREATE INDEX queues_by_key ON queues (destination, origin, end_node, kind, checksum);

CREATE TRIGGER sum_queue AFTER INSERT ON queues BEGIN
    UPDATE queues SET checksum = checksum(queue, destination, origin, end_node, kind)
    WHERE queue = new.queue;
END;

CREATE TABLE messages (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    queue INTEGER NOT NULL,
    -- 0 waiting, 1 undeliverable, 2 report, or in a queue of calls, answer.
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
    -- The body is in this file of `bodies`, or else in `body`. The hash covers it.
    file TEXT,
    checksum INTEGER AS (checksum(
        seq, queue, state, id, name, via, first_store, since, expires, is_repeat, handover, verdict,
        cost, size, hash, file
    )) STORED,
    body BLOB
) STRICT;
CREATE INDEX messages_in_order ON messages (queue) WHERE state = 0;
CREATE INDEX messages_by_expiry ON messages (queue, expires) WHERE state = 0;
CREATE INDEX messages_by_handover ON messages (handover) WHERE handover IS NOT NULL;
CREATE INDEX messages_by_file ON messages (file) WHERE file IS NOT NULL;
CREATE INDEX reports_by_expiry ON messages (expires) WHERE state = 2;
CREATE INDEX damaged_messages ON messages (queue) WHERE state = 1 AND verdict GLOB 'damaged at *';

-- This node's own envelopes, each with the messages of one queue from `first_seq` to `last_seq`.
-- Their files are never synced, and a salvage drops them, since they can be sealed again.
CREATE TABLE envelopes (
    last_seq INTEGER PRIMARY KEY,
    first_seq INTEGER NOT NULL,
    queue INTEGER NOT NULL,
    messages INTEGER NOT NULL,
    recipient BLOB NOT NULL,
    expires INTEGER NOT NULL,
    size INTEGER NOT NULL,
    hash BLOB NOT NULL,
    file TEXT NOT NULL,
    checksum INTEGER AS (checksum(
        last_seq, first_seq, queue, messages, recipient, expires, size, hash, file
    )) STORED,
    -- The node that has said that it holds a copy.
    carrier TEXT
) STRICT;
CREATE INDEX envelopes_in_order ON envelopes (queue);
CREATE INDEX envelopes_by_file ON envelopes (file);

-- The other members of a fleet that this store has had to do with.
CREATE TABLE correspondents (
    node TEXT PRIMARY KEY,
    -- How far the clock that the two share is ahead of `elapsed`.
    lead INTEGER NOT NULL,
    checksum INTEGER AS (checksum(node, lead)) STORED,
    -- How many of this store's messages it has confirmed.
    confirmed INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;

-- The attempts that came in an envelope after their time. A queue is a digest of one at their
-- origin. They matter only to order, so a salvage drops them.
CREATE TABLE lapsed (
    key BLOB PRIMARY KEY,
    queue BLOB NOT NULL,
    attempt INTEGER NOT NULL,
    -- On the clock that is shared with the origin.
    expires INTEGER NOT NULL,
    noted INTEGER NOT NULL,
    is_overtaken INTEGER NOT NULL,
    checksum INTEGER AS (checksum(key, queue, attempt, expires, noted, is_overtaken)) STORED
) STRICT;
CREATE INDEX lapsed_in_order ON lapsed (queue, attempt) WHERE NOT is_overtaken;
CREATE INDEX lapsed_by_age ON lapsed (noted);

-- An update would give a damaged record a checksum that fits it.
CREATE TRIGGER verify_message BEFORE UPDATE ON messages WHEN old.checksum IS NOT checksum(
    old.seq, old.queue, old.state, old.id, old.name, old.via, old.first_store, old.since,
    old.expires, old.is_repeat, old.handover, old.verdict, old.cost, old.size, old.hash, old.file
) BEGIN
    SELECT RAISE(ABORT, 'a record does not match its checksum');
END;

CREATE TRIGGER verify_id BEFORE UPDATE ON ids
WHEN old.checksum IS NOT checksum(old.cluster, old.key, old.hash, old.is_delivered, old.noted) BEGIN
    SELECT RAISE(ABORT, 'a record does not match its checksum');
END;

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
    DELETE FROM queues
    WHERE queue = old.queue AND bytes = 0 AND waiting = 0 AND undeliverable = 0 AND reports = 0;
END;
