import io.netty.buffer.Unpooled;
import java.io.ByteArrayOutputStream;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.*;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.remoting.RPCHook;
import org.apache.rocketmq.remoting.protocol.*;
import org.apache.rocketmq.remoting.protocol.header.*;

/** As `Load`, with the modes and extras of the wide scenario. It needs the 5.x client. */
@SuppressWarnings("deprecation")
public final class Wide extends Load {
    private static final int BATCH = 32;
    /** One for each set of extras. */
    private static final Map<String, DefaultMQProducer> PRODUCERS = new HashMap<>();
    private static DefaultMQPushConsumer responder;
    private static String nameServer;
    private static byte[] json;
    /** Keeps the compiler from leaving out the codec's work. */
    private static long checksum;

    public static void main(String[] args) {
        nameServer = args[0];
        serve(Wide::new);
    }

    /** Signs as rktmq does, if the same variables are set. */
    public static RPCHook signer() {
        String account = System.getenv("RKTMQ_ACCESS_KEY");
        return account == null ? null : new AclClientRPCHook(new SessionCredentials(account, System.getenv("RKTMQ_SECRET_KEY")));
    }

    private final List<String> extras;
    private final boolean isMixed, isDelayed;
    private final String[] topics;

    private Wide(String[] job) throws Exception {
        super(job);
        extras = job.length > 7 ? List.of(job[7].split(",")) : List.of();
        isMixed = extras.contains("mixed");
        isDelayed = mode.equals("delayed");
        topics = new String[Integer.parseInt(job[6])];
        Arrays.setAll(topics, index -> index == 0 ? topic : topic + "-" + index);
        if (json == null) {
            json = Files.readAllBytes(Path.of("orders.json"));
        }
        String name = extras + (mode.equals("transaction") ? mode : "");
        if (!PRODUCERS.containsKey(name)) {
            PRODUCERS.put(name, newProducer());
        }
        producer = PRODUCERS.get(name);
        if (mode.equals("request") && responder == null) {
            respond();
        }
    }

    private DefaultMQProducer newProducer() throws Exception {
        String group = "bench-java-" + PRODUCERS.size();
        DefaultMQProducer made = new DefaultMQProducer(group, signer(), extras.contains("trace"), null);
        if (mode.equals("transaction")) {
            var transactional = new TransactionMQProducer(group, signer());
            transactional.setTransactionListener(new TransactionListener() {
                public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
                    return LocalTransactionState.COMMIT_MESSAGE;
                }

                public LocalTransactionState checkLocalTransaction(MessageExt message) {
                    return LocalTransactionState.COMMIT_MESSAGE;
                }
            });
            made = transactional;
        }
        made.setNamespace(System.getenv("RKTMQ_NAMESPACE"));
        made.setInstanceName(group + "-" + ProcessHandle.current().pid());
        made.setCompressType(extras.contains("lz4") ? CompressionType.LZ4 : extras.contains("zstd") ? CompressionType.ZSTD : CompressionType.ZLIB);
        return start(made, nameServer);
    }

    private void respond() throws Exception {
        DefaultMQProducer replier = producer;
        responder = new DefaultMQPushConsumer("responder-java");
        responder.setNamesrvAddr(nameServer);
        responder.setPostSubscriptionWhenPull(true);
        responder.subscribe(topic, "*");
        responder.registerMessageListener((MessageListenerConcurrently) (requests, context) -> {
            try {
                replier.send(MessageUtil.createReplyMessage(requests.get(0), requests.get(0).getBody()));
            } catch (Exception error) {
                error.printStackTrace();
            }
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        responder.start();
    }

    @Override
    Message message(long number) {
        int place = (int) (number % 100);
        int length = !isMixed ? size : place == 0 ? 1 << 20 : place < 20 ? 8 << 10 : 300;
        int start = (int) (number * 7919 % (json.length - length));
        byte[] body = Arrays.copyOfRange(json, start, start + length);
        Message message = new Message(topics[(int) (number % topics.length)], "tag", Long.toString(number), body);
        if (isDelayed) {
            message.setDelayTimeLevel(1);
        }
        return message;
    }

    private final AtomicLong onewaySends = new AtomicLong();

    @Override
    void perform() throws Exception {
        switch (mode) {
            case "oneway" -> sendEach(offer -> {
                // Nothing holds a one-way sender back, and a flood makes this client drop messages.
                if (onewaySends.incrementAndGet() % 512 == 0) {
                    producer.send(offer.message());
                } else {
                    producer.sendOneway(offer.message());
                }
                count(offer, 1);
            });
            case "batch" -> sendEach(offer -> {
                List<Message> batch = new ArrayList<>(List.of(offer.message()));
                for (Offer more; batch.size() < BATCH && (more = next()) != null; ) {
                    batch.add(more.message());
                }
                producer.send(batch);
                count(offer, batch.size());
            });
            case "request" -> sendEach(offer -> {
                producer.request(offer.message(), 30_000);
                count(offer, 1);
            });
            case "transaction" -> sendEach(offer -> record(offer, producer.sendMessageInTransaction(offer.message(), null)));
            case "encode", "decode" -> codec();
            default -> super.perform();
        }
    }

    private void codec() throws Exception {
        byte[] pulled = pullBody();
        var wire = Unpooled.directBuffer();
        long count = 0;
        for (; count < messages && System.nanoTime() - deadline < 0; count += BATCH) {
            if (mode.equals("decode")) {
                for (MessageExt message : MessageDecoder.decodes(ByteBuffer.wrap(pulled))) {
                    checksum += message.getMsgId().length() + message.getTags().length();
                }
                continue;
            }
            for (long number = count; number < count + BATCH; number++) {
                RemotingCommand request = sendRequest(message(number));
                request.fastEncodeHeader(wire.clear());
                wire.writeBytes(request.getBody());
            }
        }
        buckets.set(0, (int) count);
    }

    private RemotingCommand sendRequest(Message message) {
        MessageClientIDSetter.setUniqID(message);
        var header = new SendMessageRequestHeaderV2();
        header.setA("bench");
        header.setB(topic);
        header.setC("TBW102");
        header.setD(4);
        header.setE(3);
        header.setF(0);
        header.setG(1_800_000_000_000L);
        header.setH(0);
        header.setI(MessageDecoder.messageProperties2String(message.getProperties()));
        header.setBrokerName("broker-a");
        var request = RemotingCommand.createRequestCommand(RequestCode.SEND_MESSAGE_V2, header);
        request.setBody(message.getBody());
        return request;
    }

    private byte[] pullBody() throws Exception {
        var body = new ByteArrayOutputStream();
        for (int number = 0; number < BATCH; number++) {
            Message message = message(number);
            MessageClientIDSetter.setUniqID(message);
            var stored = new MessageExt();
            stored.setTopic(topic);
            stored.setBody(message.getBody());
            MessageAccessor.setProperties(stored, message.getProperties());
            stored.setBornHost(new InetSocketAddress("127.0.0.1", 1));
            stored.setStoreHost(stored.getBornHost());
            body.write(MessageDecoder.encode(stored, false));
        }
        return body.toByteArray();
    }
}
