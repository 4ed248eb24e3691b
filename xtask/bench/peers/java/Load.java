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
public class Load {
    private static final int STARTS = 4096;
    private static final int ORDER_KEYS = 1000;
    /** Keeps its threads between jobs, so that starting them is not timed. */
    private static final ExecutorService SENDERS = Executors.newCachedThreadPool();
    private static DefaultMQProducer plainProducer;

    interface Jobs {
        Load prepare(String[] job) throws Exception;
    }

    interface Sender {
        void send(Offer offer) throws Exception;
    }

    public static void main(String[] args) throws Exception {
        plainProducer = start(new DefaultMQProducer("bench-java"), args[0]);
        serve(Load::new);
    }

    static DefaultMQProducer start(DefaultMQProducer producer, String nameServer) throws Exception {
        producer.setNamesrvAddr(nameServer);
        // A full window of large bodies may wait for longer than the default 3 s.
        producer.setSendMsgTimeout(30_000);
        if (Boolean.getBoolean("autobatch")) {
            // This file also compiles against 4.9, which has no accumulator.
            DefaultMQProducer.class.getMethod("setAutoBatch", boolean.class).invoke(producer, true);
        }
        producer.start();
        producer.setAsyncSenderExecutor(new Inline());
        producer.setCallbackExecutor(new Inline());
        return producer;
    }

    static void serve(Jobs jobs) {
        try {
            BufferedReader lines = new BufferedReader(new InputStreamReader(System.in));
            for (String job; (job = lines.readLine()) != null; ) {
                System.out.println(jobs.prepare(job.split(" ")).run());
            }
        } catch (Throwable error) {
            error.printStackTrace();
        }
        Runtime.getRuntime().halt(0);
    }

    final String mode;
    final String topic;
    final int size;
    final long messages;
    final AtomicIntegerArray buckets = new AtomicIntegerArray(0x6000);
    DefaultMQProducer producer = plainProducer;
    long deadline;
    private final int width;
    private final long millis;
    private final byte[] random;
    private final AtomicLong offered = new AtomicLong();
    private final AtomicLong failed = new AtomicLong();

    Load(String[] job) {
        mode = job[0];
        topic = job[1];
        size = Integer.parseInt(job[2]);
        width = Integer.parseInt(job[3]);
        millis = Long.parseLong(job[4]);
        messages = Long.parseLong(job[5]);
        random = new byte[size + STARTS];
        new Random(1).nextBytes(random);
    }

    void perform() throws Exception {
        switch (mode) {
            case "single", "concurrent" -> sendEach(offer -> send(offer, null));
            case "ordered" -> sendInOrder();
            default -> pipeline();
        }
    }

    Message message(long number) {
        int start = (int) (number % STARTS);
        return new Message(topic, "tag", Long.toString(number), Arrays.copyOfRange(random, start, start + size));
    }

    private String run() throws Exception {
        long jitBefore = jitMillis();
        long started = System.nanoTime();
        deadline = started + millis * 1_000_000;
        perform();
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

    record Offer(long at, long number, Message message) {}

    /** Null once the job is over. */
    Offer next() {
        long now = System.nanoTime();
        long number = offered.getAndIncrement();
        if (number >= messages || now - deadline >= 0) {
            return null;
        }
        return new Offer(now, number, message(number));
    }

    void count(Offer offer, int acknowledged) {
        buckets.addAndGet(Float.floatToRawIntBits(System.nanoTime() - offer.at) >> 16, acknowledged);
    }

    void record(Offer offer, Object result) {
        if (result instanceof SendResult sent && sent.getSendStatus() == SendStatus.SEND_OK) {
            count(offer, 1);
        } else if (failed.getAndIncrement() == 0) {
            System.err.println("the first failure: " + result);
        }
    }

    private void send(Offer offer, MessageQueue queue) {
        try {
            record(offer, queue == null ? producer.send(offer.message) : producer.send(offer.message, queue));
        } catch (Exception error) {
            record(offer, error);
        }
    }

    void sendEach(Sender each) throws Exception {
        Callable<Void> sender = () -> {
            for (Offer offer; (offer = next()) != null; ) {
                try {
                    each.send(offer);
                } catch (Exception error) {
                    record(offer, error);
                }
            }
            return null;
        };
        SENDERS.invokeAll(java.util.Collections.nCopies(width, sender));
    }

    private void pipeline() throws Exception {
        Semaphore room = new Semaphore(width - 1);
        for (Offer next; (next = next()) != null; room.acquire()) {
            Offer offer = next;
            producer.send(offer.message, new SendCallback() {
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
        for (MessageQueue queue : producer.fetchPublishMessageQueues(topic)) {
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
