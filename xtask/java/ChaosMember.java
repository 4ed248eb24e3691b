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
 * <p>Arguments: the topic, the handler's time in milliseconds, and "ordered" to join only that group,
 * or "pop" to pop in the other.
 * The handler of a body "sick UNTIL" lasts until that epoch millisecond.
 */
public final class ChaosMember {
    private static boolean pops;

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
        pops = args.length > 2 && args[2].equals("pop");
        if (pops) {
            // This file also compiles against 4.9, whose client cannot pop.
            unordered.getClass().getMethod("setClientRebalance", boolean.class).invoke(unordered, false);
            unordered.getClass().getMethod("setPopInvisibleTime", long.class).invoke(unordered, 10_000L);
        }
        var consumers = args.length > 2 ? List.of(pops ? unordered : ordered) : List.of(unordered, ordered);
        for (var consumer : consumers) {
            consumer.setNamesrvAddr(System.getenv("NAMESRV_ADDR"));
            consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
            consumer.setMqClientApiTimeout(20_000);
            consumer.subscribe(topic, "*");
            consumer.start();
        }
        System.out.println("ready");
        System.in.readAllBytes();
        consumers.forEach(DefaultMQPushConsumer::shutdown);
        Runtime.getRuntime().halt(0);
    }

    private static void handle(String group, List<MessageExt> messages, long workNanos) {
        for (MessageExt message : messages) {
            String body = new String(message.getBody());
            if (body.startsWith("sick ")) {
                if (pops) {
                    System.out.println("sick");
                }
                long until = Long.parseLong(body.substring(5));
                while (System.currentTimeMillis() < until) {
                    LockSupport.parkUntil(until);
                }
                continue;
            }
            LockSupport.parkNanos(workNanos);
            long micros = ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now());
            System.out.println(String.join(" ", group, body,
                    message.getStoreTimestamp() + "", micros + "",
                    message.getBrokerName() + "/" + message.getQueueId() + "/" + message.getQueueOffset()));
        }
    }
}
