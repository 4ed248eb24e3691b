import java.util.ArrayDeque;
import java.util.Base64;
import java.util.Deque;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.Callable;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.remoting.RPCHook;

/** One call's arguments, and the clients that last as long as it does. */
@SuppressWarnings("deprecation")
final class Call implements AutoCloseable {
    static final int TIMEOUT_MILLIS = 20_000;

    String op, nameServer, accessKey, secretKey, namespace;
    String topic, group, tags, sql, key, id, text, failTag;
    String[] args;
    int atLeast, queues, failures;
    long timeoutMillis;
    boolean batch, consumers, ordered, circle, lite, pop;
    List<HashKey> hashKeys;
    List<Outgoing> messages;

    private final transient Deque<Runnable> shutdowns = new ArrayDeque<>();

    /** Exactly one field is set. */
    static final class HashKey {
        String string;
        Integer int32;
        Long int64;

        Object value() {
            return string != null ? string : int32 != null ? (Object) int32 : (Object) int64;
        }
    }

    static final class Outgoing {
        String topic, body, tag;
        List<String> keys;
        Map<String, String> properties;
        HashKey hashKey;

        Message build() {
            Message message = new Message(topic, tag, String.join(" ", keys), Base64.getDecoder().decode(body));
            properties.forEach((name, value) -> MessageAccessor.putProperty(message, name, value));
            return message;
        }
    }

    RPCHook signer() {
        return accessKey == null ? null : new AclClientRPCHook(new SessionCredentials(accessKey, secretKey));
    }

    <C extends ClientConfig> C configure(C client) {
        client.setNamesrvAddr(nameServer);
        client.setNamespace(namespace);
        client.setMqClientApiTimeout(TIMEOUT_MILLIS);
        // Clients of one name share their connections, routes and keys.
        client.setInstanceName(UUID.randomUUID().toString());
        return client;
    }

    DefaultMQProducer producer() throws Exception {
        var producer = configure(new DefaultMQProducer("java-peer-producer", signer()));
        producer.setSendMsgTimeout(TIMEOUT_MILLIS);
        // A retry would hide a refusal, or store a message twice.
        producer.setRetryTimesWhenSendFailed(0);
        producer.start();
        onClose(producer::shutdown);
        return producer;
    }

    DefaultMQPullConsumer reader() throws Exception {
        var reader = configure(new DefaultMQPullConsumer("java-peer-reader", signer()));
        reader.start();
        onClose(reader::shutdown);
        MQClientManager.getInstance().getOrCreateMQClientInstance(reader).getMQAdminImpl().setTimeoutMillis(TIMEOUT_MILLIS);
        return reader;
    }

    void onClose(Runnable shutdown) {
        shutdowns.push(shutdown);
    }

    /** Hands this call's clients to an owner that outlives it. */
    Call detach() {
        Call owner = new Call();
        owner.shutdowns.addAll(shutdowns);
        shutdowns.clear();
        return owner;
    }

    /** Polls a count until it is at least `wanted`. */
    static void await(int wanted, String what, Callable<Integer> count) throws Exception {
        long deadline = System.nanoTime() + 30_000_000_000L;
        for (int found; (found = count.call()) < wanted; Thread.sleep(50)) {
            if (System.nanoTime() > deadline) {
                throw new IllegalStateException("found " + found + " of " + wanted + " " + what + " in 30 s");
            }
        }
    }

    @Override
    public void close() {
        shutdowns.forEach(Runnable::run);
    }
}
