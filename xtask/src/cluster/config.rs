//! Each server's configuration files and command line.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::{ACCESS_KEY, CLUSTER_NAME, Certificates, Node, Options, SECRET_KEY, Tls};
use crate::jvm::{Jvm, QUICK_START};
use crate::{Deployment, Server};

const MIB: u64 = 1 << 20;
const NAME_SERVER: &str = "org.apache.rocketmq.namesrv.NamesrvStartup";
const BROKER: &str = "org.apache.rocketmq.broker.BrokerStartup";
const PROXY: &str = "org.apache.rocketmq.proxy.ProxyStartup";

/// What the servers of one cluster have in common.
pub(super) struct Config<'a> {
    pub(super) options: &'a Options,
    pub(super) jvm: &'a Jvm,
    pub(super) name_server: &'a str,
    /// Every server of the cluster, with its main port.
    pub(super) ports: &'a [(Node, u16)],
    pub(super) certificates: Option<&'a Certificates>,
}

/// Settings in the order written; a later one overrides an earlier one of the same name.
type Settings = Vec<(String, Value)>;

impl Config<'_> {
    /// Writes a server's files into `home` and returns the command that starts it.
    pub(super) fn install(&self, node: Node, port: u16, home: &Path) -> Result<Command> {
        let options = self.options;
        let mut command = self.jvm.command(home, self.name_server, "INFO")?;
        command.arg(format!("-javaagent:{}=server", self.jvm.jar.display()));
        if options.benchmark {
            command.args(["-XX:+UseParallelGC", "-Xmx2g"]);
        } else {
            command.args(QUICK_START).args(["-Xms128m", "-Xmx768m"]);
        }
        if options.tls == Tls::Off {
            command.arg("-Dtls.server.mode=disabled");
        }
        if let Some(certificates) = self.certificates {
            command.args(certificates.client_flags());
            command.args(certificates.server_flags(options.tls != Tls::Enforcing));
        }
        let (class, flags, text): (&str, &[&str], String) = match node {
            Node::NameServer => (NAME_SERVER, &["-c"], properties(self.name_server(port))),
            Node::Broker(_) | Node::Slave | Node::Replica(_) => {
                // A replica must not register before the election has given it a role.
                let is_plain_5x = options.server() != Server::V4 && !self.is_elected(node);
                let class = if is_plain_5x { "PromptBroker" } else { BROKER };
                (class, &["-c"], properties(self.broker(node, port)))
            }
            Node::Proxy => {
                let object = Value::Object(Map::from_iter(self.proxy(port)));
                (PROXY, &["-pm", "cluster", "-pc"], object.to_string())
            }
        };
        let file = home.join("conf/server.conf");
        fs::write(&file, text)?;
        if options.acl && options.server() == Server::V4 {
            let account =
                format!("accessKey: {ACCESS_KEY}\n  secretKey: {SECRET_KEY}\n  admin: true");
            fs::write(home.join("conf/plain_acl.yml"), format!("accounts:\n- {account}\n"))?;
        }
        command.arg(class).args(flags).arg(file);
        Ok(command)
    }

    fn is_elected(&self, node: Node) -> bool {
        self.options.deployment.replicas() > 1 && node.replica().is_some()
    }

    fn name_server(&self, port: u16) -> Settings {
        let mut all = settings(json!({ "listenPort": port, "bindAddress": "127.0.0.1" }));
        if self.options.deployment == Deployment::Controller {
            all.extend(settings(json!({
                "enableControllerInNamesrv": true,
                "controllerDLegerGroup": "controller",
                "controllerDLegerPeers": format!("n0-{}", self.controller()),
                "controllerDLegerSelfId": "n0",
                "mappedFileSize": 16 * MIB,
            })));
        }
        all
    }

    /// The controller runs inside the name server, one port above it.
    fn controller(&self) -> String {
        format!("127.0.0.1:{}", self.ports[0].1 + 1)
    }

    /// What makes a broker one of the replicas of `broker-a`.
    fn election(&self, node: Node) -> Settings {
        match (self.options.deployment, node.replica()) {
            (Deployment::Dledger, Some(number)) => {
                // DLedger takes the place of the usual replication, so it can have that port.
                let peers = self.ports.iter().filter_map(|(peer, port)| {
                    Some(format!("n{}-127.0.0.1:{}", peer.replica()?, port + 1))
                });
                settings(json!({
                    "enableDLegerCommitLog": true,
                    "dLegerGroup": node.broker_name(),
                    "dLegerPeers": peers.collect::<Vec<String>>().join(";"),
                    "dLegerSelfId": format!("n{number}"),
                }))
            }
            (Deployment::Controller, Some(_)) => settings(json!({
                "enableControllerMode": true,
                "controllerAddr": self.controller(),
                "brokerId": -1,
                "brokerRole": "SLAVE",
                // Without it a master acknowledges what its successor may never get.
                "allAckInSyncStateSet": true,
            })),
            _ => Settings::new(),
        }
    }

    /// The store needs no setting: it goes under `user.home`.
    fn broker(&self, node: Node, port: u16) -> Settings {
        let options = self.options;
        let mut all = settings(json!({
            "brokerClusterName": CLUSTER_NAME,
            "brokerName": node.broker_name(),
            "namesrvAddr": self.name_server,
            "bindAddress": "127.0.0.1",
            "brokerIP1": "127.0.0.1",
            "brokerIP2": "127.0.0.1",
            "listenPort": port,
            "haListenPort": port + 1,
        }));
        if !options.benchmark {
            all.extend(settings(json!({
                "mappedFileSizeCommitLog": 64 * MIB,
                "mappedFileSizeTimerLog": 4 * MIB,
                "mappedFileSizeConsumeQueue": 600_000,
                "maxHashSlotNum": 100_000,
                "maxIndexNum": 400_000,
            })));
        }
        all.extend(self.election(node));
        match (options.acl, options.server()) {
            (false, _) => {}
            (true, Server::V4) => all.push(("aclEnable".into(), true.into())),
            (true, _) => all.extend(acl_2(
                "auth.authentication.provider.LocalAuthenticationMetadataProvider",
                "auth.authorization.provider.LocalAuthorizationMetadataProvider",
            )),
        }
        all.extend(options.properties.iter().map(|(name, value)| (name.clone(), json!(value))));
        if node == Node::Slave {
            all.extend(settings(json!({ "brokerId": 1, "brokerRole": "SLAVE" })));
        }
        all
    }

    fn proxy(&self, port: u16) -> Settings {
        let mut all = settings(json!({
            "rocketMQClusterName": CLUSTER_NAME,
            "namesrvAddr": self.name_server,
            "localServeAddr": "127.0.0.1",
            "remotingAccessAddr": "127.0.0.1",
            "remotingListenPort": port,
            "grpcServerPort": port + 1,
            "traceOn": self.options.for_tests,
            // Until then, brokers do not know where to send a new group's checks.
            "transactionHeartbeatPeriodSecond": if self.options.for_tests { 1 } else { 20 },
        }));
        if let Some(certificates) = self.certificates {
            all.extend(settings(json!({
                "tlsTestModeEnable": false,
                "tlsCertPath": certificates.server_cert,
                "tlsKeyPath": certificates.server_key,
            })));
        }
        if self.options.acl {
            all.push(("enableAclRpcHookForClusterMode".into(), true.into()));
            all.extend(acl_2(
                "proxy.auth.ProxyAuthenticationMetadataProvider",
                "proxy.auth.ProxyAuthorizationMetadataProvider",
            ));
        }
        all
    }
}

/// A broker creates its own account as a super user, so that one serves as our admin.
fn acl_2(users: &str, rules: &str) -> Settings {
    let account = json!({ "accessKey": ACCESS_KEY, "secretKey": SECRET_KEY });
    settings(json!({
        "authenticationEnabled": true,
        "authorizationEnabled": true,
        "authenticationMetadataProvider": format!("org.apache.rocketmq.{users}"),
        "authorizationMetadataProvider": format!("org.apache.rocketmq.{rules}"),
        "innerClientAuthenticationCredentials": account.to_string(),
    }))
}

fn settings(object: Value) -> Settings {
    object.as_object().cloned().into_iter().flatten().collect()
}

/// A Java properties file, which is Latin-1 text with backslash escapes.
fn properties(settings: Settings) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii_graphic() && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    let line = |(name, value): (String, Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        format!("{name}={}\n", text.encode_utf16().map(escape).collect::<String>())
    };
    settings.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn property_values_stay_on_their_line() {
        let text = properties(settings(json!({ "a": "1s 杭\\\nb=2", "c": 3 })));
        assert_eq!(text, "a=1s\\u0020\\u676d\\u005c\\u000ab=2\nc=3\n");
    }
}
