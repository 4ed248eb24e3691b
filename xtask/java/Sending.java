import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.FutureTask;
import org.apache.commons.lang3.ArrayUtils;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;

/** The calls that send: messages, requests and replies. */
@SuppressWarnings("deprecation")
final class Sending {
    /** Each request that the responder took, or the reason why it could not reply. */
    private static final Queue<FutureTask<MessageExt>> REPLIES = new ConcurrentLinkedQueue<>();
    private static Call responder;

    static void send(Call call) throws Exception {
        var producer = call.producer();
        if (call.batch) {
            emit(producer.send(call.messages.stream().map(Call.Outgoing::build).toList()));
            return;
        }
        for (var message : call.messages) {
            emit(message.hashKey == null
                    ? producer.send(message.build())
                    : producer.send(message.build(), new SelectMessageQueueByHash(), message.hashKey.value()));
        }
    }

    /** A batch has one result, with its members' ids joined by commas. */
    private static void emit(SendResult result) {
        long offset = result.getQueueOffset();
        for (String id : result.getMsgId().split(",")) {
            Peer.emit(Map.of(
                    "id", id,
                    "status", result.getSendStatus(),
                    "broker", result.getMessageQueue().getBrokerName(),
                    "queue", result.getMessageQueue().getQueueId(),
                    "offset", offset++));
        }
    }

    static void request(Call call) throws Exception {
        var reply = call.producer().request(call.messages.get(0).build(), call.timeoutMillis);
        Peer.emit(Reading.describe((MessageExt) reply));
    }

    static void respond(Call call) throws Exception {
        var producer = call.producer();
        var consumer = call.configure(new DefaultMQPushConsumer(call.group, call.signer(), new AllocateMessageQueueAveragely()));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(call.topic, "*");
        consumer.registerMessageListener((MessageListenerConcurrently) (requests, context) -> {
            for (var request : requests) {
                var reply = new FutureTask<>(() -> {
                    producer.send(MessageUtil.createReplyMessage(request, ArrayUtils.addAll(call.text.getBytes(), request.getBody())));
                    return request;
                });
                REPLIES.add(reply);
                reply.run();
            }
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        call.onClose(consumer::shutdown);

        String topic = consumer.withNamespace(call.topic);
        var assigned = consumer.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable().keySet();
        Call.await(consumer.fetchSubscribeMessageQueues(call.topic).size(), "queues assigned",
                () -> (int) assigned.stream().filter(queue -> queue.getTopic().equals(topic)).count());
        responder = call.detach();
    }

    static void stopResponding() throws Exception {
        try (Call clients = responder) {
            while (!REPLIES.isEmpty()) {
                Peer.emit(Reading.describe(REPLIES.remove().get()));
            }
        }
    }
}
