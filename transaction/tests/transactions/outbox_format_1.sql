-- An outbox in format 1. Later releases must read this; never edit it.
CREATE TABLE IF NOT EXISTS rktmq_outbox (
    seq         INTEGER PRIMARY KEY AUTOINCREMENT,
    format      BIGINT       NOT NULL,
    id          VARCHAR(128) NOT NULL,
    state       VARCHAR(16)  NOT NULL,
    due_ms      BIGINT       NOT NULL,
    since_ms    BIGINT       NOT NULL,
    topic       VARCHAR(255) NOT NULL,
    key_hash    BIGINT,
    key_type    VARCHAR(16)  NOT NULL,
    order_key   BLOB,
    broker      BLOB,
    queue_id    BIGINT,
    flag        BIGINT       NOT NULL,
    properties  BLOB,
    body        BLOB,
    failures    BIGINT       NOT NULL,
    error       BLOB,
    sent_broker BLOB,
    sent_queue  BIGINT,
    sent_offset BIGINT,
    UNIQUE (state, due_ms, seq)
);
CREATE INDEX IF NOT EXISTS rktmq_outbox_id ON rktmq_outbox (id) WHERE state = 'timer' OR state = 'cancelled';
CREATE INDEX IF NOT EXISTS rktmq_outbox_key ON rktmq_outbox (key_hash, state, seq) WHERE state = 'failed' OR state = 'held';
CREATE TABLE IF NOT EXISTS rktmq_outbox_lease (
    id         BIGINT NOT NULL PRIMARY KEY,
    owner      BIGINT NOT NULL,
    expires_ms BIGINT NOT NULL
);
INSERT INTO rktmq_outbox_lease VALUES (1, 77, 1700000000000);
INSERT INTO rktmq_outbox VALUES
    (1, 1, 'SENT', 'sent', 1700000000000, 1700000000000, 'orders', 7660023723545791928, 'text', CAST('a' AS BLOB),
        NULL, NULL, 0, X'', CAST('SENT' AS BLOB), 0, NULL, CAST('broker-a' AS BLOB), 1, 0),
    (2, 1, 'FAILED', 'failed', 1700000000000, 1700000000000, 'orders', 7660023723545791928, 'text', CAST('a' AS BLOB),
        NULL, NULL, 0, X'', CAST('FAILED' AS BLOB), 2, CAST('busy' AS BLOB), NULL, NULL, NULL),
    (3, 1, 'HELD', 'held', 0, 1700000000000, 'orders', 7660023723545791928, 'text', CAST('a' AS BLOB),
        NULL, NULL, 0, X'', CAST('HELD' AS BLOB), 0, NULL, NULL, NULL, NULL),
    (4, 1, 'READY', 'ready', 0, 1700000000000, 'orders', -8773311895041667162, 'int', CAST('-42' AS BLOB),
        NULL, NULL, -7, CAST('TAGS' || char(1) || 'paid' || char(2) || 'KEYS' || char(1) || 'a b' || char(2)
            || 'city' || char(1) || '杭州' || char(2) AS BLOB), X'00FF10', 0, NULL, NULL, NULL, NULL),
    (5, 1, 'DUE', 'timer', 1700000000000, 1700000000000, 'orders', NULL, 'none', NULL,
        CAST('broker-a' AS BLOB), 3, 0, X'', CAST('DUE' AS BLOB), 0, NULL, NULL, NULL, NULL),
    (6, 1, 'WAITING', 'timer', 9000000000000, 1700000000000, 'orders', NULL, 'none', NULL,
        NULL, NULL, 0, X'', CAST('WAITING' AS BLOB), 0, NULL, NULL, NULL, NULL),
    (7, 1, 'CANCELLED', 'cancelled', 1700000000000, 1700000000000, 'orders', NULL, 'none', NULL,
        NULL, NULL, 0, NULL, NULL, 0, NULL, NULL, NULL, NULL),
    (8, 1, 'DISCARDED', 'failed', 0, 1700000000000, 'orders', -7363666397227409438, 'text', CAST('b' AS BLOB),
        NULL, NULL, 0, X'', NULL, 1, CAST('illegal' AS BLOB), NULL, NULL, NULL),
    (9, 2, 'NEWER', 'ready', 0, 1700000000000, 'orders', NULL, 'none', NULL,
        NULL, NULL, 0, X'', CAST('NEWER' AS BLOB), 0, NULL, NULL, NULL, NULL);
