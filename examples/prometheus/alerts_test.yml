# promtool test rules alerts_test.yml
# Each series has a value for each minute. A check without `exp_alerts` expects none.
rule_files: [alerts.yml]
tests:
  - name: a short gap is quiet, and a dead broker and then a dead service are not
    interval: 1m
    input_series:
      - series: 'rktmq_consumer_unread_queues{group="order-service"}'
        values: 0 4 0 0 4 4 4 stale
    alert_rule_test:
      - { eval_time: 3m, alertname: RktmqQueuesUnread }
      - eval_time: 6m
        alertname: RktmqQueuesUnread
        exp_alerts:
          - exp_labels: { group: order-service, severity: page }
            exp_annotations: { run: "rktmq doctor -g order-service" }
      - { eval_time: 6m, alertname: RktmqNoMember }
      - eval_time: 9m
        alertname: RktmqNoMember
        exp_alerts:
          - exp_labels: { group: order-service, severity: page }
            exp_annotations: { run: "rktmq doctor -g order-service" }

  - name: a message hangs
    interval: 1m
    input_series:
      - series: 'rktmq_consumer_oldest_unfinished_seconds{group="order-service",topic="order-events",queue="a/0"}'
        values: 0+60x3
    alert_rule_test:
      - { eval_time: 2m, alertname: RktmqMessageStuck }
      - eval_time: 3m
        alertname: RktmqMessageStuck
        exp_alerts:
          - exp_labels: { group: order-service, topic: order-events, severity: page }
            exp_annotations: { run: "rktmq doctor -g order-service" }

  - name: a lag that is unknown does not hide another queue's
    interval: 1m
    input_series:
      - series: 'rktmq_consumer_lag{group="order-service",topic="order-events",queue="a/0"}'
        values: 100 20000+0x11
      - series: 'rktmq_consumer_lag{group="order-service",topic="order-events",queue="b/0"}'
        values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN
    alert_rule_test:
      - { eval_time: 10m, alertname: RktmqGroupBehind }
      - eval_time: 11m
        alertname: RktmqGroupBehind
        exp_alerts:
          - exp_labels: { group: order-service, topic: order-events, severity: ticket }
            exp_annotations: { run: "rktmq group lag -g order-service" }

  - name: a few retries are quiet, and many are not
    interval: 1m
    input_series:
      - series: 'rktmq_consumer_messages_total{group="order-service",topic="order-events",outcome="ack"}'
        values: 0+100x20
      - series: 'rktmq_consumer_messages_total{group="order-service",topic="order-events",outcome="retry"}'
        values: 0+1x9 100+100x10
    alert_rule_test:
      - { eval_time: 9m, alertname: RktmqHandlersFailing }
      - eval_time: 20m
        alertname: RktmqHandlersFailing
        exp_alerts:
          - exp_labels: { group: order-service, topic: order-events, severity: ticket }
            exp_annotations: { run: "rktmq read -t %RETRY%order-service --last 10" }

  - name: one dead letter counts, until it is old
    interval: 1m
    input_series:
      - series: 'rktmq_consumer_dead_letters_total{group="order-service",topic="order-events"}'
        values: 0 0 1+0x20
    alert_rule_test:
      - { eval_time: 1m, alertname: RktmqDeadLetters }
      - eval_time: 2m
        alertname: RktmqDeadLetters
        exp_alerts:
          - exp_labels: { group: order-service, severity: ticket }
            exp_annotations: { run: "rktmq read -t %DLQ%order-service --last 10" }
      - { eval_time: 20m, alertname: RktmqDeadLetters }

  - name: an outbox is old, then recovers, and then cannot be measured
    interval: 1m
    input_series:
      - series: 'rktmq_outbox_backlog_age_seconds{table="rktmq_outbox"}'
        values: 0 70 130 190 0 NaN NaN NaN
    alert_rule_test:
      - eval_time: 3m
        alertname: RktmqOutboxStalled
        exp_alerts:
          - exp_labels: { table: rktmq_outbox, severity: page }
            exp_annotations: { run: "rktmq outbox status --table rktmq_outbox" }
      - { eval_time: 4m, alertname: RktmqOutboxStalled }
      - eval_time: 7m
        alertname: RktmqOutboxStalled
        exp_alerts:
          - exp_labels: { table: rktmq_outbox, severity: page }
            exp_annotations: { run: "rktmq outbox status --table rktmq_outbox" }

  - name: a message of the outbox stays failed
    interval: 1m
    input_series:
      - series: 'rktmq_outbox_failed_messages{table="rktmq_outbox"}'
        values: 0 1+0x11
    alert_rule_test:
      - { eval_time: 10m, alertname: RktmqOutboxMessagesFailed }
      - eval_time: 11m
        alertname: RktmqOutboxMessagesFailed
        exp_alerts:
          - exp_labels: { table: rktmq_outbox, severity: ticket }
            exp_annotations: { run: "rktmq outbox failed --table rktmq_outbox" }

  - name: one failed send is quiet, and a steady trickle is not
    interval: 1m
    input_series:
      - series: 'rktmq_messages_total{group="order-service",result="maybe_stored"}'
        values: 0 1+0x14 2+1x15
      - series: 'rktmq_messages_total{group="order-service",result="stored"}'
        values: 0+100x31
    alert_rule_test:
      - { eval_time: 12m, alertname: RktmqSendsFailing }
      - eval_time: 30m
        alertname: RktmqSendsFailing
        exp_alerts:
          - exp_labels: { group: order-service, severity: ticket }
            exp_annotations: { run: "rktmq doctor" }
