CREATE TABLE IF NOT EXISTS rktmq_outbox_queues (
    topic     VARCHAR(255) NOT NULL PRIMARY KEY,
    absent_ms BIGINT,
    queues    BYTEA NOT NULL
);
ALTER TABLE rktmq_outbox SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000);
