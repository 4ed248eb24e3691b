import static org.apache.commons.lang3.reflect.MethodUtils.invokeMethod;

import java.util.List;
import org.apache.rocketmq.broker.BrokerStartup;

/**
 * Starts a 5.x broker and registers it once it reaches its name server. By itself it usually tries
 * before that connection is open, and then waits 10 s.
 */
public final class PromptBroker {
    public static void main(String[] args) throws Exception {
        var broker = BrokerStartup.start(BrokerStartup.createBrokerController(args));
        // By reflection, as this is also compiled against 4.9.
        Object client = invokeMethod(broker.getBrokerOuterAPI(), "getRemotingClient");
        while (((List<?>) invokeMethod(client, "getAvailableNameSrvList")).isEmpty()) {
            Thread.sleep(20);
        }
        broker.registerBrokerAll(true, false, true);
    }
}
