-- Copies the records of version 1, which gives them their checksums and adds up the queues anew.

UPDATE sqlite_sequence SET name = 'messages' WHERE name = 'old_messages';
INSERT INTO ids SELECT 0, * FROM old_ids;
INSERT INTO staged SELECT *, NULL, 0 FROM old_staged;
INSERT INTO queues (queue, destination, origin, end_node, kind, offered, last_failure)
SELECT queue, destination, origin, end_node, is_report, offered, last_failure FROM old_queues;
INSERT INTO messages SELECT * FROM old_messages;
DELETE FROM queues WHERE bytes = 0;
DROP TABLE old_ids;
DROP TABLE old_staged;
DROP TABLE old_queues;
DROP TABLE old_messages;
