-- A log as release 0.1 writes it. Later releases must read this; never edit it.
CREATE TABLE IF NOT EXISTS rktmq_transactions (
    id             VARCHAR(128) NOT NULL PRIMARY KEY,
    format         BIGINT       NOT NULL,
    producer_group VARCHAR(512) NOT NULL,
    state          VARCHAR(16)  NOT NULL,
    changed_ms     BIGINT       NOT NULL,
    broker         BLOB,
    topic          VARCHAR(255),
    queue_id       BIGINT,
    flag           BIGINT,
    properties     BLOB,
    body           BLOB,
    UNIQUE (producer_group, state, changed_ms, id)
);
INSERT INTO rktmq_transactions VALUES
    ('OVERDUE', 1, '%%order-tx', 'committed', 1700000000000, CAST('broker-a' AS BLOB), 'orders', 3, -7,
        CAST('TAGS' || char(1) || 'paid' || char(2) || 'KEYS' || char(1) || 'a b' || char(2)
            || 'city' || char(1) || '杭州' || char(2) AS BLOB), X'00FF10'),
    ('DELIVERED', 1, '%%order-tx', 'delivered', 1700000000000, CAST('broker-a' AS BLOB), 'orders', NULL, 0, NULL, NULL),
    ('FENCED', 1, '%%order-tx', 'fenced', 1700000000000, NULL, NULL, NULL, NULL, NULL, NULL),
    ('ELSEWHERE', 1, '%shop%order-tx', 'committed', 1700000000000, CAST('broker-a' AS BLOB), 'orders', NULL, 0, X'', X'01'),
    ('ELSEWHERE_V2', 1, 'shop%%order-tx', 'committed', 1700000000000, CAST('broker-a' AS BLOB), 'orders', NULL, 0, X'', X'02'),
    ('NEWER', 2, '%%order-tx', 'committed', 1700000000000, NULL, NULL, NULL, NULL, NULL, NULL);
