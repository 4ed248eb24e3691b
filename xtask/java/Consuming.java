import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragelyByCircle;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;

/** The calls that make this JVM a member of a consumer group. */
@SuppressWarnings("deprecation")
final class Consuming {
    /** What the listener was given since the last call that asked. */
    private static final Queue<Map<String, Object>> HANDLED = new ConcurrentLinkedQueue<>();
    private static DefaultMQPushConsumer consumer;
    private static Call settings;

    static void join(Call call) throws Exception {
        if (call.lite) {
            joinLite(call);
            return;
        }
        var strategy = call.circle ? new AllocateMessageQueueAveragelyByCircle() : new AllocateMessageQueueAveragely();
        settings = call;
        consumer = call.configure(new DefaultMQPushConsumer(call.group, call.signer(), strategy));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        // The retry topic's route appears after the start, and tests cannot wait 30 s for it.
        consumer.setPollNameServerInterval(500);
        consumer.setAwaitTerminationMillisWhenShutdown(Call.TIMEOUT_MILLIS);
        consumer.subscribe(call.topic, call.tags);
        if (call.pop) {
            // This file also compiles against 4.9, whose client cannot pop.
            consumer.getClass().getMethod("setClientRebalance", boolean.class).invoke(consumer, false);
        }
        if (call.ordered) {
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) ->
                    handle(messages) ? ConsumeOrderlyStatus.SUCCESS : ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT);
        } else {
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                context.setDelayLevelWhenNextConsume(1);
                return handle(messages) ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS : ConsumeConcurrentlyStatus.RECONSUME_LATER;
            });
        }
        consumer.start();
        Peer.emit(consumer.buildMQClientId());
    }

    /** It takes its share of the queues, and handles nothing. */
    private static void joinLite(Call call) throws Exception {
        var lite = call.configure(new DefaultLitePullConsumer(call.group, call.signer()));
        lite.subscribe(call.topic, call.tags);
        lite.start();
        Peer.emit(lite.buildMQClientId());
    }

    /** A listener gets one message at a time by default. */
    private static boolean handle(List<MessageExt> messages) {
        MessageExt message = messages.get(0);
        boolean isChosen = settings.failTag != null && settings.failTag.equals(message.getTags());
        boolean failed = isChosen && message.getReconsumeTimes() < settings.failures;
        HANDLED.add(Map.of("message", Reading.describe(message), "retries", message.getReconsumeTimes(), "failed", failed));
        return !failed;
    }

    static void handled() {
        while (!HANDLED.isEmpty()) {
            Peer.emit(HANDLED.remove());
        }
    }

    static void queues() {
        consumer.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable().forEach((queue, state) -> {
            if (!state.isDropped()) {
                Peer.emit(List.of(queue.getTopic(), queue.getBrokerName(), queue.getQueueId()));
            }
        });
    }

    static void leave() {
        consumer.shutdown();
        handled();
    }
}
