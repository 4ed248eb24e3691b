# Alerts for a service that has a consumer and an outbox. docs/on-call.md says what to do about each.
groups:
  - name: rktmq
    rules:
      - alert: RktmqNoMember
        # Name each of your consumer groups in a rule like this. All the others need a running member.
        expr: absent(rktmq_consumer_unread_queues{group="order-service"})
        for: 2m
        labels: { severity: page }
        annotations: { run: "rktmq doctor -g {{ $labels.group }}" }

      - alert: RktmqQueuesUnread
        expr: sum by (group) (rktmq_consumer_unread_queues) > 0
        for: 2m
        labels: { severity: page }
        annotations: { run: "rktmq doctor -g {{ $labels.group }}" }

      - alert: RktmqMessageStuck
        # Keep this above the time of your slowest handler.
        expr: max by (group, topic) (rktmq_consumer_oldest_unfinished_seconds) > 120
        labels: { severity: page }
        annotations: { run: "rktmq doctor -g {{ $labels.group }}" }

      - alert: RktmqGroupBehind
        # The comparison leaves out a lag that could not be measured, which would make the sum NaN.
        expr: sum by (group, topic) (rktmq_consumer_lag >= 0) > 10000
        for: 10m
        labels: { severity: ticket }
        annotations: { run: "rktmq group lag -g {{ $labels.group }}" }

      - alert: RktmqHandlersFailing
        expr: >
          sum by (group, topic) (rate(rktmq_consumer_messages_total{outcome="retry"}[5m]))
          / sum by (group, topic) (rate(rktmq_consumer_messages_total[5m])) > 0.1
        for: 5m
        labels: { severity: ticket }
        annotations: { run: "rktmq read -t %RETRY%{{ $labels.group }} --last 10" }

      - alert: RktmqDeadLetters
        expr: sum by (group) (increase(rktmq_consumer_dead_letters_total[15m])) > 0
        labels: { severity: ticket }
        annotations: { run: "rktmq read -t %DLQ%{{ $labels.group }} --last 10" }

      - alert: RktmqOutboxStalled
        # A value differs from itself only if it is NaN, as it is while the database cannot be asked.
        expr: >
          count by (table) (
            rktmq_outbox_backlog_age_seconds > 60
            or rktmq_outbox_backlog_age_seconds != rktmq_outbox_backlog_age_seconds
          )
        for: 2m
        labels: { severity: page }
        annotations: { run: "rktmq outbox status --table {{ $labels.table }}" }

      - alert: RktmqOutboxMessagesFailed
        expr: max by (table) (rktmq_outbox_failed_messages) > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { run: "rktmq outbox failed --table {{ $labels.table }}" }

      - alert: RktmqSendsFailing
        expr: sum by (group) (rate(rktmq_messages_total{result=~"not_stored|maybe_stored"}[5m])) > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { run: "rktmq doctor" }
