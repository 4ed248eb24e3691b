import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.StringJoiner;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageQueue;

/** The official client: `Load NAME_SERVER`. src/job.rs describes jobs and outcomes. */
public final class Load {
    private static final int STARTS = 4096;
    private static final int ORDER_KEYS = 1000;
    /** Keeps its threads between jobs, so that starting them is not timed. */
    private static final ExecutorService SENDERS = Executors.newCachedThreadPool();
    private static final DefaultMQProducer PRODUCER = new DefaultMQProducer("bench-java");

    public static void main(String[] args) {
        try {
            PRODUCER.setNamesrvAddr(args[0]);
            // A full window of large bodies may wait for longer than the default 3 s.
            PRODUCER.setSendMsgTimeout(30_000);
            if (Boolean.getBoolean("autobatch")) {
                // This file also compiles against 4.9, which has no accumulator.
                DefaultMQProducer.class.getMethod("setAutoBatch", boolean.class).invoke(PRODUCER, true);
            }
            PRODUCER.start();
            PRODUCER.setAsyncSenderExecutor(new Inline());
            PRODUCER.setCallbackExecutor(new Inline());
            BufferedReader jobs = new BufferedReader(new InputStreamReader(System.in));
            for (String job; (job = jobs.readLine()) != null; ) {
                System.out.println(new Load(job.split(" ")).run());
            }
        } catch (Throwable error) {
            error.printStackTrace();
        }
        Runtime.getRuntime().halt(0);
    }

    private final String mode;
    private final String topic;
    private final int size;
    private final int width;
    private final long messages;
    private final byte[] random;
    private final AtomicIntegerArray buckets = new AtomicIntegerArray(0x6000);
    private final AtomicLong offered = new AtomicLong();
    private final AtomicLong failed = new AtomicLong();
    private final long jitBefore;
    private final long started;
    private final long deadline;

    private Load(String[] job) {
        mode = job[0];
        topic = job[1];
        size = Integer.parseInt(job[2]);
        width = Integer.parseInt(job[3]);
        messages = Long.parseLong(job[5]);
        random = new byte[size + STARTS];
        new Random(1).nextBytes(random);
        jitBefore = jitMillis();
        started = System.nanoTime();
        deadline = started + Long.parseLong(job[4]) * 1_000_000;
    }

    private String run() throws Exception {
        switch (mode) {
            case "single", "concurrent" -> sendEach();
            case "ordered" -> sendInOrder();
            default -> pipeline();
        }
        long nanos = System.nanoTime() - started;
        StringJoiner latencies = new StringJoiner(",", "{", "}");
        for (int bucket = 0; bucket < buckets.length(); bucket++) {
            if (buckets.get(bucket) > 0) {
                latencies.add("\"" + bucket + "\":" + buckets.get(bucket));
            }
        }
        return "{\"nanos\":" + nanos + ",\"failed\":" + failed + ",\"latencies\":" + latencies
                + ",\"jit_nanos\":" + (jitMillis() - jitBefore) * 1_000_000 + "}";
    }

    /** A job of one message times the start, which must not pay for the management classes. */
    private long jitMillis() {
        return messages == 1 ? 0 : ManagementFactory.getCompilationMXBean().getTotalCompilationTime();
    }

    private record Offer(long at, long number, Message message) {}

    /** Null once the job is over. */
    private Offer next() {
        long now = System.nanoTime();
        long number = offered.getAndIncrement();
        if (number >= messages || now - deadline >= 0) {
            return null;
        }
        int start = (int) (number % STARTS);
        byte[] body = Arrays.copyOfRange(random, start, start + size);
        return new Offer(now, number, new Message(topic, "tag", Long.toString(number), body));
    }

    private void record(Offer offer, Object result) {
        if (result instanceof SendResult sent && sent.getSendStatus() == SendStatus.SEND_OK) {
            buckets.incrementAndGet(Float.floatToRawIntBits(System.nanoTime() - offer.at) >> 16);
        } else if (failed.getAndIncrement() == 0) {
            System.err.println("the first failure: " + result);
        }
    }

    private void send(Offer offer, MessageQueue queue) {
        try {
            record(offer, queue == null ? PRODUCER.send(offer.message) : PRODUCER.send(offer.message, queue));
        } catch (Exception error) {
            record(offer, error);
        }
    }

    private void sendEach() throws Exception {
        Callable<Void> sender = () -> {
            for (Offer offer; (offer = next()) != null; ) {
                send(offer, null);
            }
            return null;
        };
        SENDERS.invokeAll(java.util.Collections.nCopies(width, sender));
    }

    private void pipeline() throws Exception {
        Semaphore room = new Semaphore(width - 1);
        for (Offer next; (next = next()) != null; room.acquire()) {
            Offer offer = next;
            PRODUCER.send(offer.message, new SendCallback() {
                public void onSuccess(SendResult result) {
                    record(offer, result);
                    room.release();
                }

                public void onException(Throwable error) {
                    record(offer, error);
                    room.release();
                }
            });
        }
        room.acquire(width - 1);
    }

    /** One sender for each queue, since asynchronous sends may overtake each other. */
    private void sendInOrder() throws Exception {
        Semaphore room = new Semaphore(width - 1);
        Offer end = new Offer(0, 0, null);
        List<BlockingQueue<Offer>> lanes = new ArrayList<>();
        for (MessageQueue queue : PRODUCER.fetchPublishMessageQueues(topic)) {
            BlockingQueue<Offer> lane = new LinkedBlockingQueue<>();
            lanes.add(lane);
            SENDERS.submit(() -> {
                for (Offer offer; (offer = lane.take()) != end; room.release()) {
                    send(offer, queue);
                }
                return null;
            });
        }
        for (Offer offer; (offer = next()) != null; room.acquire()) {
            lanes.get((int) (offer.number % ORDER_KEYS % lanes.size())).add(offer);
        }
        room.acquire(width - 1);
        lanes.forEach(lane -> lane.add(end));
    }

    /** Runs a task on the caller's thread, which spares each message two hand-overs. */
    private static final class Inline extends ThreadPoolExecutor {
        Inline() {
            super(0, 1, 0, TimeUnit.SECONDS, new SynchronousQueue<>());
        }

        @Override
        public void execute(Runnable task) {
            task.run();
        }
    }
}
