import java.util.ArrayList;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.PullStatus;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.MQClientAPIImpl;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.common.message.MessageClientExt;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** The calls that look at what brokers hold. */
@SuppressWarnings("deprecation")
final class Reading {
    private static final int CONSUMER_NOT_ONLINE = 206;
    private static final int NO_MESSAGE = 208;

    static void read(Call call) throws Exception {
        var reader = call.reader();
        var selector = call.sql != null ? MessageSelector.bySql(call.sql) : MessageSelector.byTag(call.tags);
        if (call.sql != null) {
            learnBrokerVersions(reader, call.topic);
        }
        var offsets = new HashMap<MessageQueue, Long>();
        var count = new AtomicInteger();
        Call.await(call.atLeast, "messages in " + call.topic, () -> {
            for (var queue : reader.fetchSubscribeMessageQueues(call.topic)) {
                while (true) {
                    long offset = offsets.getOrDefault(queue, 0L);
                    // A pull may add the namespace to the queue that it is given.
                    var copy = new MessageQueue(queue.getTopic(), queue.getBrokerName(), queue.getQueueId());
                    var result = reader.pull(copy, selector, offset, 1024, Call.TIMEOUT_MILLIS);
                    if (result.getPullStatus() == PullStatus.FOUND) {
                        for (var message : result.getMsgFoundList()) {
                            message.setBrokerName(queue.getBrokerName());
                            Peer.emit(describe(message));
                            count.incrementAndGet();
                        }
                    }
                    if (result.getNextBeginOffset() <= offset) {
                        break;
                    }
                    offsets.put(queue, result.getNextBeginOffset());
                }
            }
            return count.get();
        });
    }

    /** The client refuses SQL filters until a broker has shown its version, in answer to a heartbeat. */
    private static void learnBrokerVersions(DefaultMQPullConsumer reader, String topic) throws Exception {
        var client = MQClientManager.getInstance().getOrCreateMQClientInstance(reader);
        var brokers = reader.fetchSubscribeMessageQueues(topic).stream().map(MessageQueue::getBrokerName).distinct().toList();
        Call.await(brokers.size(), "broker versions", () -> {
            client.updateTopicRouteInfoFromNameServer(reader.withNamespace(topic));
            client.sendHeartbeatToAllBrokerWithLock();
            return (int) brokers.stream().filter(name -> client.findBrokerAddressInSubscribe(name, 0, true).getBrokerVersion() > 0).count();
        });
    }

    static void query(Call call) throws Exception {
        var reader = call.reader();
        var found = new ArrayList<MessageExt>();
        Call.await(call.atLeast, "indexed messages in " + call.topic, () -> {
            found.clear();
            try {
                if (call.key != null) {
                    found.addAll(reader.queryMessage(call.topic, call.key, 64, 0, Long.MAX_VALUE).getMessageList());
                } else {
                    // Not viewMessage, which first reads the id as a broker's address and dials that.
                    var impl = reader.getDefaultMQPullConsumerImpl();
                    var message = impl.queryMessageByUniqKey(reader.withNamespace(call.topic), call.id);
                    found.addAll(message == null ? List.of() : List.of(message));
                }
            } catch (MQClientException error) {
                if (error.getResponseCode() != NO_MESSAGE) {
                    throw error;
                }
            }
            return found.size();
        });
        found.forEach(message -> Peer.emit(describe(message)));
    }

    static void connections(Call call) throws Exception {
        var producer = call.producer();
        var api = MQClientManager.getInstance().getOrCreateMQClientInstance(producer).getMQClientAPIImpl();
        for (var brokers : api.getBrokerClusterInfo(Call.TIMEOUT_MILLIS).getBrokerAddrTable().values()) {
            for (String broker : brokers.getBrokerAddrs().values()) {
                try {
                    connectionsOn(api, broker, producer.withNamespace(call.group), call.consumers);
                } catch (MQBrokerException error) {
                    boolean noProducer = String.valueOf(error.getErrorMessage()).endsWith("] not exist");
                    if (error.getResponseCode() != CONSUMER_NOT_ONLINE && !noProducer) {
                        throw error;
                    }
                }
            }
        }
    }

    private static void connectionsOn(MQClientAPIImpl api, String broker, String group, boolean consumers) throws Exception {
        if (!consumers) {
            for (var client : api.getProducerConnectionList(broker, group, Call.TIMEOUT_MILLIS).getConnectionSet()) {
                Peer.emit(Map.of("broker", broker, "client", client));
            }
            return;
        }
        var listing = api.getConsumerConnectionList(broker, group, Call.TIMEOUT_MILLIS);
        var subscriptions = new TreeMap<String, String>();
        listing.getSubscriptionTable().forEach((topic, data) -> subscriptions.put(topic, data.getSubString()));
        var consumer = Map.of(
                "consumeType", listing.getConsumeType(),
                "messageModel", listing.getMessageModel(),
                "consumeFromWhere", listing.getConsumeFromWhere(),
                "subscriptions", subscriptions);
        for (var client : listing.getConnectionSet()) {
            Peer.emit(Map.of("broker", broker, "client", client, "consumer", consumer));
        }
    }

    static Map<String, Object> describe(MessageExt message) {
        var fields = new HashMap<String, Object>();
        fields.put("topic", message.getTopic());
        fields.put("body", Base64.getEncoder().encodeToString(message.getBody() == null ? new byte[0] : message.getBody()));
        fields.put("tag", message.getTags());
        fields.put("keys", message.getKeys() == null ? new String[0] : message.getKeys().split(" "));
        fields.put("properties", message.getProperties());
        fields.put("id", message.getMsgId());
        fields.put("offsetId", message instanceof MessageClientExt stored ? stored.getOffsetMsgId() : null);
        fields.put("broker", message.getBrokerName());
        fields.put("queue", message.getQueueId());
        fields.put("offset", message.getQueueOffset());
        fields.put("flag", message.getFlag());
        fields.put("sysFlag", message.getSysFlag());
        fields.put("bornMillis", message.getBornTimestamp());
        fields.put("storeMillis", message.getStoreTimestamp());
        return fields;
    }
}
