//! What a diagnosis reports, and the remedy for each fault.

use std::fmt::{self, Display};

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Severity {
    /// A check that passed.
    Ok,
    /// Sends work, but perhaps not as expected.
    Warning,
    /// Something is broken. Sends fail, or depend on the servers that are left.
    Fault,
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident: $severity:ident $(=> $remedy:literal)?,)*) => {
        /// What a [`Finding`] is about.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum FindingKind {
            $($(#[$doc])* $name,)*
        }

        impl FindingKind {
            fn advice(self) -> (Severity, Option<&'static str>) {
                match self {
                    $(Self::$name => (Severity::$severity, None$(.or(Some($remedy)))?),)*
                }
            }
        }
    };
}

kinds! {
    /// The check passed.
    Healthy: Ok,
    /// The address is that of a 5.x proxy.
    Proxy: Ok,
    /// There is no list of name servers to check.
    NoNameServers: Fault => "check the discovery URL, and that its first line lists host:port",
    /// Nothing listens at a name server's address.
    Refused: Fault => "start the name server, or correct the address; the usual port is 9876",
    /// A name server's host is unknown, or the dial gets no answer.
    Unreachable: Fault => "check the host name, the network and firewalls; with TLS, also that \
        the server does not hang",
    /// A server takes connections and does not answer.
    Hung: Fault => "check that this is a RocketMQ port, and the server's load and garbage \
        collection; restart it if it is stuck",
    /// What answers is not the kind of server that was expected.
    WrongService: Fault => "use a name server's port (9876), or the proxy's remoting port (8080) \
        and not its gRPC port (8081); if the port is right, the server's log says why it refuses",
    /// A server speaks TLS and refuses plain text.
    TlsRequired: Fault => "turn on TLS, with the CA that signed the server's certificate",
    /// The TLS handshake fails before any certificate is judged.
    TlsUnavailable: Fault => "turn TLS off, or set the server's tls.server.mode to permissive or \
        enforcing; if it is, the server may want a client certificate",
    /// A server's certificate is not from a trusted CA, or is not valid now.
    UntrustedCertificate: Fault => "give the CA that signed the server's certificate, and check \
        the certificate's dates; RocketMQ's test mode makes one that no CA has signed",
    /// A server's certificate is for another name.
    WrongServerName: Fault => "set the TLS server name to a name in the certificate",
    /// A server wants a client certificate, or another one.
    ClientCertificateRefused: Fault => "give a client certificate and key from a CA that the \
        server trusts",
    /// A server wants credentials, and the client has none.
    CredentialsMissing: Fault => "give an access key and its secret key",
    /// A server refuses the client's credentials.
    CredentialsRefused: Fault => "check the access key, the secret key and their permissions",
    /// Name servers give different brokers or routes.
    Disagreement: Fault => "list every name server in each broker's namesrvAddr; one that has \
        just started catches up within 30 s",
    /// No broker has registered.
    NoBrokers: Fault => "start the brokers, or check their namesrvAddr",
    /// The topic does not exist, and no broker would create it.
    TopicMissing: Fault => "create the topic; check its name, the namespace and that its brokers run",
    /// The topic does not exist, but brokers would create it.
    TopicNotYetCreated: Warning => "check the name and the namespace, or create the topic so that \
        every broker has it",
    /// None of the topic's queues may be written.
    TopicReadOnly: Fault => "give the topic write queues, and it and its brokers write permission \
        (perm 6)",
    /// Some of the topic's brokers take no writes.
    PartlyReadOnly: Warning => "unless that broker is being drained, give it and the topic write \
        permission (perm 6)",
    /// A broker has only slaves.
    NoMaster: Fault => "start the master (brokerId 0), or check its namesrvAddr",
    /// The address that a broker advertises cannot be reached.
    BrokerUnreachable: Fault => "if the broker is up, set its brokerIP1 to an address that clients \
        reach (a container's own address is not one) and publish its listenPort",
    /// The address that the proxy advertises cannot be reached.
    ProxyUnreachable: Fault => "set the proxy's remotingAccessAddr to an address that clients \
        reach, and publish its remotingListenPort",
    /// A server answers with an error, or with something unreadable.
    ServerError: Fault => "see the server's log",
    /// A broker is older than 4.9.
    OldVersion: Warning => "upgrade it: this client is made for 4.9 and 5.x",
    /// Brokers of 4.x and 5.x serve together.
    MixedVersions: Warning => "finish the upgrade: only the 5.x brokers take timers",
}

/// The result of one check by [`Client::diagnose`](crate::Client::diagnose).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What was found.
    pub kind: FindingKind,
    /// How much it matters.
    pub severity: Severity,
    /// What was checked, such as `name server 10.0.0.1:9876`.
    pub subject: String,
    /// What was seen.
    pub detail: String,
    /// What to do about it; `None` if the check passed.
    pub remedy: Option<&'static str>,
}

impl FindingKind {
    pub(super) fn about(self, subject: impl Display, detail: impl Display) -> Finding {
        // Servers choose their names, so those get no say over a terminal or a log line.
        let printable = |text: String| text.replace(char::is_control, "\u{fffd}");
        let (subject, detail) = (printable(subject.to_string()), printable(detail.to_string()));
        let (severity, remedy) = self.advice();
        Finding { kind: self, severity, subject, detail, remedy }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.subject, self.detail)?;
        self.remedy.map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
    }
}
