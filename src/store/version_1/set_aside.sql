-- Frees the names of version 1 for those of the current schema.

DROP TRIGGER count_new;
DROP TRIGGER count_moved;
DROP TRIGGER count_dropped;
DROP INDEX ids_by_age;
DROP INDEX messages_in_order;
DROP INDEX messages_by_expiry;
DROP INDEX messages_by_handover;
DROP INDEX messages_by_file;
DROP INDEX reports_by_expiry;
DROP TABLE store;
ALTER TABLE ids RENAME TO old_ids;
ALTER TABLE staged RENAME TO old_staged;
ALTER TABLE queues RENAME TO old_queues;
ALTER TABLE messages RENAME TO old_messages;
