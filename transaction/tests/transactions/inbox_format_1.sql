-- An inbox in format 1. Later releases must read this; never edit it.
CREATE TABLE IF NOT EXISTS rktmq_inbox (
    id             VARCHAR(64)  NOT NULL PRIMARY KEY,
    format         BIGINT       NOT NULL,
    consumer_group VARCHAR(255) NOT NULL,
    claimed_ms     BIGINT       NOT NULL,
    UNIQUE (consumer_group, claimed_ms, id)
);
INSERT INTO rktmq_inbox VALUES
    -- Message "ID-1" of topic "orders", with the tag "paid", the keys "a b" and the body "42".
    ('669b2f602cbd0245b4022ddfd7b7b80aee88b137aa3d5fe6a2eaac50be663463', 1, 'shipping', 9000000000000),
    -- The business key "shipment-42".
    ('2a886eceb61eed13d7506cde2e13d70198f059d0e85f273168bee4d0a60b6986', 1, 'shipping', 9000000000000),
    ('expired', 1, 'shipping', 1700000000000),
    ('elsewhere', 1, 'billing', 1700000000000),
    ('newer', 2, 'shipping', 1700000000000);
