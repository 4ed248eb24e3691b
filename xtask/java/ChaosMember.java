import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.List;
import java.util.concurrent.locks.LockSupport;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;

/**
 * Java's member in the consumers' chaos run, with default settings but for longer time limits.
 * It reads the topic in two groups, prints each delivery, and shuts down when its input closes.
 *
 * <p>Arguments: the topic, and the handler's time in milliseconds.
 */
public final class ChaosMember {
    public static void main(String[] args) throws Exception {
        // A cold JVM on a busy machine needs more than the usual 3 s, and its start would fail.
        System.setProperty("com.rocketmq.remoting.client.connect.timeout", "20000");
        String topic = args[0];
        long workNanos = Long.parseLong(args[1]) * 1_000_000;
        var unordered = new DefaultMQPushConsumer(topic + "-unordered");
        unordered.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            handle("unordered", messages, workNanos);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        var ordered = new DefaultMQPushConsumer(topic + "-ordered");
        ordered.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            handle("ordered", messages, workNanos);
            return ConsumeOrderlyStatus.SUCCESS;
        });
        for (var consumer : List.of(unordered, ordered)) {
            consumer.setNamesrvAddr(System.getenv("NAMESRV_ADDR"));
            consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
            consumer.setMqClientApiTimeout(20_000);
            consumer.subscribe(topic, "*");
            consumer.start();
        }
        System.out.println("ready");
        System.in.readAllBytes();
        unordered.shutdown();
        ordered.shutdown();
        Runtime.getRuntime().halt(0);
    }

    private static void handle(String group, List<MessageExt> messages, long workNanos) {
        for (MessageExt message : messages) {
            LockSupport.parkNanos(workNanos);
            long micros = ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now());
            System.out.println(String.join(" ", group, new String(message.getBody()),
                    message.getStoreTimestamp() + "", micros + "",
                    message.getBrokerName() + "/" + message.getQueueId() + "/" + message.getQueueOffset()));
        }
    }
}
