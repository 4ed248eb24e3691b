CREATE TABLE IF NOT EXISTS rktmq_outbox (
    seq         BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    format      BIGINT       NOT NULL,
    id          VARCHAR(128) NOT NULL,
    state       VARCHAR(16)  NOT NULL,
    due_ms      BIGINT       NOT NULL,
    since_ms    BIGINT       NOT NULL,
    topic       VARCHAR(255) NOT NULL,
    key_hash    BIGINT,
    key_type    VARCHAR(16)  NOT NULL,
    order_key   LONGBLOB,
    broker      LONGBLOB,
    queue_id    BIGINT,
    flag        BIGINT       NOT NULL,
    properties  LONGBLOB,
    body        LONGBLOB,
    failures    BIGINT       NOT NULL,
    error       LONGBLOB,
    sent_broker LONGBLOB,
    sent_queue  BIGINT,
    sent_offset BIGINT,
    UNIQUE (state, due_ms, seq),
    INDEX (id),
    INDEX (key_hash, state, seq)
) ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin;
CREATE TABLE IF NOT EXISTS rktmq_outbox_lease (
    id         BIGINT NOT NULL PRIMARY KEY,
    owner      BIGINT NOT NULL,
    expires_ms BIGINT NOT NULL
) ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin;
