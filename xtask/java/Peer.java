import com.google.gson.Gson;
import java.io.BufferedOutputStream;
import java.io.BufferedReader;
import java.io.ByteArrayOutputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.client.trace.TraceDataEncoder;
import org.apache.rocketmq.common.MixAll;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.tools.command.MQAdminStartup;

/**
 * The official client behind JSON lines; src/java is the other side. It serves one call at a time,
 * answering with any number of "item" lines and then "done" or an "error".
 *
 * <p>This compiles against 4.9 and 5.x alike: `var` hides the classes that moved between them.
 */
public final class Peer {
    private static final Gson JSON = new Gson().newBuilder().disableHtmlEscaping().create();
    private static final PrintStream ANSWERS = new PrintStream(new BufferedOutputStream(System.out, 1 << 16));
    /** What RocketMQ has printed during this call. */
    private static final ByteArrayOutputStream PRINTED = new ByteArrayOutputStream();

    public static void main(String[] args) throws Exception {
        // A cold TLS handshake on a busy machine takes longer than the usual 3 s.
        System.setProperty("com.rocketmq.remoting.client.connect.timeout", String.valueOf(Call.TIMEOUT_MILLIS));
        // The proxy never tells members of a change, and tests cannot wait the usual 20 s.
        System.setProperty("rocketmq.client.rebalance.waitInterval", "1000");
        PrintStream errors = System.err;
        System.setOut(new PrintStream(PRINTED));
        System.setErr(System.out);
        // mqadmin exits when it is misused.
        Runtime.getRuntime().addShutdownHook(new Thread(() -> errors.print(PRINTED)));

        var calls = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = calls.readLine()) != null; ) {
            PRINTED.reset();
            Call call = JSON.fromJson(line, Call.class);
            try {
                serve(call);
                ANSWERS.println("\"done\"");
            } catch (Throwable error) {
                ANSWERS.println(JSON.toJson(Map.of("error", causes(error))));
            }
            ANSWERS.flush();
            // A 5.x client often takes 3 s to shut down.
            new Thread(call::close).start();
        }
        Runtime.getRuntime().halt(0);
    }

    static void emit(Object item) {
        ANSWERS.println(JSON.toJson(Map.of("item", item)));
    }

    private static void serve(Call call) throws Exception {
        System.setProperty(MixAll.NAMESRV_ADDR_PROPERTY, call.nameServer);
        switch (call.op) {
            case "admin" -> admin(call);
            case "hash" -> hash(call);
            case "trace" -> trace(call);
            case "read" -> Reading.read(call);
            case "query" -> Reading.query(call);
            case "connections" -> Reading.connections(call);
            case "send" -> Sending.send(call);
            case "request" -> Sending.request(call);
            case "respond" -> Sending.respond(call);
            case "answered" -> Sending.stopResponding();
            case "join" -> Consuming.join(call);
            case "queues" -> Consuming.queues();
            case "handled" -> Consuming.handled();
            case "leave" -> Consuming.leave();
            default -> throw new IllegalArgumentException("no such call: " + call.op);
        }
    }

    private static void admin(Call call) throws Exception {
        // 4.9 takes its keys from this file alone. JSON is valid YAML.
        var keys = call.accessKey == null ? Map.of() : Map.of("accessKey", call.accessKey, "secretKey", call.secretKey);
        Files.writeString(Path.of("conf/tools.yml"), JSON.toJson(keys));
        // Its time limits are fixed, and a JVM that is still cold can miss them on a busy machine.
        String output;
        int attempts = 0;
        do {
            PRINTED.reset();
            MQAdminStartup.main(call.args);
            output = PRINTED.toString();
        } while (output.contains("RemotingTimeoutException") && ++attempts < 3);
        // It reports a failure only by printing.
        if (List.of("\tat org.apache.rocketmq.", "usage: mqadmin", "The sub command").stream().anyMatch(output::contains)) {
            throw new IllegalStateException("mqadmin " + String.join(" ", call.args) + ":\n" + output);
        }
        emit(output);
    }

    private static void hash(Call call) {
        var queues = IntStream.range(0, call.queues).mapToObj(id -> new MessageQueue("t", "b", id)).toList();
        for (Call.HashKey key : call.hashKeys) {
            emit(new SelectMessageQueueByHash().select(queues, null, key.value()).getQueueId());
        }
    }

    private static void trace(Call call) {
        for (var context : TraceDataEncoder.decoderFromTraceDataString(call.text)) {
            for (var bean : context.getTraceBeans()) {
                var record = JSON.toJsonTree(context).getAsJsonObject();
                JSON.toJsonTree(bean).getAsJsonObject().entrySet().forEach(f -> record.add(f.getKey(), f.getValue()));
                emit(record);
            }
        }
    }

    private static String causes(Throwable error) {
        return error + (error.getCause() == null ? "" : "\ncaused by " + causes(error.getCause()));
    }
}
