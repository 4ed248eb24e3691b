import java.io.IOException;
import java.lang.instrument.ClassDefinition;
import java.lang.instrument.Instrumentation;
import javassist.ClassPool;
import javassist.CtClass;

/** An agent that keeps a JVM on loopback. With the argument "server", it ends it with its parent. */
public final class Confine {
    public static void premain(String argument, Instrumentation jvm) throws Exception {
        keepToLoopback(jvm);
        if ("server".equals(argument)) {
            Thread watcher = new Thread(Confine::haltWhenInputCloses, "parent-watcher");
            watcher.setDaemon(true);
            watcher.start();
        }
    }

    /**
     * No setting moves 4.9's ports, the replication port or the proxy's ports off the wildcard
     * address, or stops a 5.x name server from dialling this machine's outer address. So change
     * the JDK methods that all of them pass through. A failure aborts the JVM.
     */
    private static void keepToLoopback(Instrumentation jvm) throws Exception {
        CtClass net = ClassPool.getDefault().get("sun.nio.ch.Net");
        String signature = "(Ljava/net/ProtocolFamily;Ljava/io/FileDescriptor;Ljava/net/InetAddress;I)";
        net.getMethod("bind", signature + "V").insertBefore("$3 = java.net.InetAddress.getLoopbackAddress();");
        net.getMethod("connect", signature + "I").insertBefore(
                "if (!$3.isLoopbackAddress()) throw new java.net.ConnectException(\"not on loopback: \" + $3);");
        jvm.redefineClasses(new ClassDefinition(Class.forName(net.getName()), net.toBytecode()));
    }

    /** Standard input closes however the parent dies. It writes a byte first to let us live on. */
    private static void haltWhenInputCloses() {
        try {
            if (System.in.read() >= 0) {
                return;
            }
        } catch (IOException e) {
            e.printStackTrace();
        }
        Runtime.getRuntime().halt(1);
    }
}
