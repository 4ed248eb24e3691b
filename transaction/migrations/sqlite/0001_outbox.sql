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
