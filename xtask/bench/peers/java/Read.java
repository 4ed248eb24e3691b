import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.time.Instant;
import java.util.List;
import java.util.StringJoiner;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.RPCHook;

/**
 * The official consumers: `Read push|tuned-push|tuned-pull`. src/read_job.rs describes their jobs.
 */
@SuppressWarnings("deprecation")
public final class Read {
    private static final long HANDLER_WAIT_NANOS = 5_000_000;
    /** The job that the open consumer's messages count towards. */
    private static volatile Read current;

    public static void main(String[] args) {
        try {
            AutoCloseable consumer = null;
            BufferedReader lines = new BufferedReader(new InputStreamReader(System.in));
            for (String line; (line = lines.readLine()) != null; ) {
                if (line.equals("close")) {
                    consumer.close();
                    consumer = null;
                    System.out.println(line);
                    continue;
                }
                Read job = current = new Read(line.split(" "));
                if (consumer == null) {
                    consumer = args[0].equals("tuned-pull") ? job.pull() : job.push(args[0].equals("tuned-push"));
                }
                System.out.println(job.outcome());
            }
        } catch (Throwable error) {
            error.printStackTrace();
        }
        Runtime.getRuntime().halt(0);
    }

    private final String mode, nameServer, topic, group;
    private final long messages, millis;
    private final boolean hasLatencies, traces;
    private final AtomicIntegerArray buckets = new AtomicIntegerArray(0x6000);
    private final AtomicLong started = new AtomicLong(), handled = new AtomicLong();
    private final CountDownLatch first = new CountDownLatch(1), last = new CountDownLatch(1);
    private final long jitBefore = jitMillis();

    private Read(String[] job) {
        mode = job[0];
        nameServer = job[1];
        topic = job[2];
        group = job[3];
        messages = Long.parseLong(job[4]);
        millis = Long.parseLong(job[5]);
        traces = Boolean.parseBoolean(job[6]);
        hasLatencies = mode.equals("tail") || mode.equals("pop-lone");
    }

    private AutoCloseable push(boolean tuned) throws Exception {
        // This file also compiles against 4.9, whose client has no signer.
        var signer = System.getenv("RKTMQ_ACCESS_KEY") == null ? null : (RPCHook) Class.forName("Wide").getMethod("signer").invoke(null);
        var consumer = new DefaultMQPushConsumer(group, signer, new AllocateMessageQueueAveragely(), traces, null);
        consumer.setNamespace(System.getenv("RKTMQ_NAMESPACE"));
        consumer.setNamesrvAddr(nameServer);
        consumer.setInstanceName(group);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(topic, "*");
        // Otherwise a first pull can overtake a heartbeat, and its queue then waits for 3 s.
        consumer.setPostSubscriptionWhenPull(true);
        if (tuned) {
            // A whole pull for each callback, few threads, and buffers that never make it sleep.
            consumer.setConsumeMessageBatchMaxSize(32);
            consumer.setConsumeThreadMin(2);
            consumer.setConsumeThreadMax(2);
            consumer.setPullThresholdForQueue(65_535);
            consumer.setPullThresholdSizeForQueue(1024);
            consumer.setConsumeConcurrentlyMaxSpan(65_535);
        }
        if (mode.startsWith("pop")) {
            consumer.getClass().getMethod("setClientRebalance", boolean.class).invoke(consumer, false);
            if (tuned) {
                consumer.getClass().getMethod("setPopThresholdForQueue", int.class).invoke(consumer, 65_535);
            }
        }
        if (mode.equals("drain-by-key")) {
            consumer.registerMessageListener((MessageListenerOrderly) (batch, context) -> {
                current.begin();
                LockSupport.parkNanos(HANDLER_WAIT_NANOS * batch.size());
                current.handle(batch);
                return ConsumeOrderlyStatus.SUCCESS;
            });
        } else {
            consumer.registerMessageListener((MessageListenerConcurrently) (batch, context) -> {
                current.handle(batch);
                return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            });
        }
        consumer.start();
        return consumer::shutdown;
    }

    private AutoCloseable pull() throws Exception {
        var consumer = new DefaultLitePullConsumer(group);
        consumer.setNamesrvAddr(nameServer);
        consumer.setInstanceName(group);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setPullBatchSize(32);
        consumer.setPullThresholdForAll(1_000_000);
        consumer.setPullThresholdForQueue(65_535);
        consumer.setPullThresholdSizeForQueue(1024);
        consumer.setConsumeMaxSpan(65_535);
        consumer.subscribe(topic, "*");
        consumer.start();
        var closed = new CountDownLatch(1);
        Thread poller = new Thread(() -> {
            while (closed.getCount() > 0) {
                List<MessageExt> batch = consumer.poll(100);
                if (!batch.isEmpty()) {
                    current.handle(batch);
                }
            }
        });
        poller.start();
        return () -> {
            closed.countDown();
            poller.join();
            consumer.shutdown();
        };
    }

    private void begin() {
        if (started.get() == 0 && started.compareAndSet(0, System.nanoTime())) {
            first.countDown();
        }
    }

    private void handle(List<MessageExt> batch) {
        begin();
        if (hasLatencies) {
            for (MessageExt message : batch) {
                Instant now = Instant.now();
                long latency = now.getEpochSecond() * 1_000_000_000 + now.getNano() - ByteBuffer.wrap(message.getBody()).getLong();
                buckets.incrementAndGet(Float.floatToRawIntBits(Math.max(latency, 0)) >> 16);
            }
        }
        if (handled.addAndGet(batch.size()) >= messages) {
            last.countDown();
        }
    }

    private String outcome() throws Exception {
        first.await();
        last.await(millis, TimeUnit.MILLISECONDS);
        long nanos = System.nanoTime() - started.get();
        if (!hasLatencies) {
            buckets.set(0, (int) handled.get());
        }
        StringJoiner latencies = new StringJoiner(",", "{", "}");
        for (int bucket = 0; bucket < buckets.length(); bucket++) {
            if (buckets.get(bucket) > 0) {
                latencies.add("\"" + bucket + "\":" + buckets.get(bucket));
            }
        }
        return "{\"nanos\":" + nanos + ",\"failed\":0,\"latencies\":" + latencies
                + ",\"jit_nanos\":" + (jitMillis() - jitBefore) * 1_000_000 + "}";
    }

    private static long jitMillis() {
        return ManagementFactory.getCompilationMXBean().getTotalCompilationTime();
    }
}
