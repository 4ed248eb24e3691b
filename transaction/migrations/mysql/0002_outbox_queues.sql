CREATE TABLE IF NOT EXISTS rktmq_outbox_queues (
    topic     VARCHAR(255) NOT NULL PRIMARY KEY,
    absent_ms BIGINT,
    queues    LONGBLOB NOT NULL
) ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin;
