//! What a diagnosis reports, and the remedy for each fault.

use std::fmt::{self, Display};

use serde::Serialize;

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A check that passed.
    Ok,
    /// It works, but perhaps not as expected.
    Warning,
    /// Something is broken. Requests fail, or succeed only through the servers that are left.
    Fault,
}

impl Severity {
    /// `ok`, `warning` or `fault`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Fault => "fault",
        }
    }
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident = $text:literal: $severity:ident $(=> $remedy:literal)?,)*) => {
        /// What a [`Finding`] is about.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
        #[non_exhaustive]
        pub enum FindingKind {
            $($(#[$doc])* #[serde(rename = $text)] $name,)*
        }

        impl FindingKind {
            /// A name for logs and JSON that stays the same, such as `tls_required`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                }
            }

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
    Healthy = "healthy": Ok,
    /// The address is that of a 5.x proxy.
    Proxy = "proxy": Ok,
    /// There is no list of name servers to check.
    NoNameServers = "no_name_servers": Fault => "check the discovery URL, and that its first line \
        lists host:port",
    /// Nothing listens at a name server's address.
    Refused = "refused": Fault => "start the name server, or correct the address; the usual port \
        is 9876",
    /// A name server's host is unknown, or the dial gets no answer.
    Unreachable = "unreachable": Fault => "check the host name, the network and firewalls; with \
        TLS, also that the server does not hang",
    /// A server takes connections and does not answer.
    Hung = "hung": Fault => "check that this is a RocketMQ port, and the server's load and \
        garbage collection; restart it if it is stuck",
    /// What answers is not the kind of server that was expected.
    WrongService = "wrong_service": Fault => "use a name server's port, which is usually 9876; if \
        the port is right, the server's log says why it refuses",
    /// What answers is the gRPC port of a 5.x proxy.
    GrpcPort = "grpc_port": Fault => "use the proxy's remoting port, which is usually 8080",
    /// A server speaks TLS and refuses plain text.
    TlsRequired = "tls_required": Fault => "turn on TLS, with the CA that signed the server's \
        certificate",
    /// The TLS handshake fails before any certificate is judged.
    TlsUnavailable = "tls_unavailable": Fault => "turn TLS off, or set the server's \
        tls.server.mode to permissive or enforcing; if it is, the server may want a client \
        certificate",
    /// A server's certificate is not from a trusted CA.
    UntrustedCertificate = "untrusted_certificate": Fault => "give the CA that signed the \
        server's certificate; RocketMQ's test mode makes one that no CA has signed",
    /// A server's certificate has expired, or is not valid yet.
    ExpiredCertificate = "expired_certificate": Fault => "renew the certificate, or correct this \
        machine's clock",
    /// A server's certificate is of a kind that no CA can vouch for, as in Apache's TLS guide.
    UnverifiableCertificate = "unverifiable_certificate": Fault => "trust exactly the server's \
        certificate, or issue one with a subjectAltName",
    /// A server's certificate is none of those that were trusted one by one.
    OtherCertificate = "other_certificate": Fault => "give the certificate in the server's \
        tls.server.certPath",
    /// A server's certificate is for another name.
    WrongServerName = "wrong_server_name": Fault => "set the TLS server name to a name in the \
        certificate",
    /// A server wants a client certificate, or another one.
    ClientCertificateRefused = "client_certificate_refused": Fault => "give a client certificate \
        and key from a CA that the server trusts",
    /// A server wants credentials, and the client has none.
    CredentialsMissing = "credentials_missing": Fault => "give an access key and its secret key",
    /// A server refuses the client's credentials.
    CredentialsRefused = "credentials_refused": Fault => "check the access key, the secret key \
        and their permissions",
    /// Name servers give different brokers or routes.
    Disagreement = "disagreement": Fault => "list every name server in each broker's namesrvAddr; \
        one that has just started catches up within 30 s",
    /// No broker has registered.
    NoBrokers = "no_brokers": Fault => "start the brokers, or check their namesrvAddr",
    /// The topic does not exist, and no broker would create it.
    TopicMissing = "topic_missing": Fault => "create the topic; check its name, the namespace and \
        that its brokers run",
    /// The topic does not exist, but brokers would create it.
    TopicNotYetCreated = "topic_not_yet_created": Warning => "check the name and the namespace, \
        or create the topic so that every broker has it",
    /// None of the topic's queues may be written.
    TopicReadOnly = "topic_read_only": Fault => "give the topic write queues, and it and its \
        brokers write permission (perm 6)",
    /// Some of the topic's brokers take no writes.
    PartlyReadOnly = "partly_read_only": Warning => "unless that broker is being drained, give it \
        and the topic write permission (perm 6)",
    /// Producers may write to queues that no consumer may read.
    UnreadQueues = "unread_queues": Fault => "give the topic as many read queues as write queues, \
        and it and its brokers read permission (perm 6), with mqadmin updateTopic",
    /// A broker has only slaves.
    NoMaster = "no_master": Fault => "start the master (brokerId 0), or check its namesrvAddr",
    /// A group's members had queues on a broker that name servers no longer list.
    BrokerMissing = "broker_missing": Fault => "start its master, whose messages wait until then; if \
        it has been retired, restart the members",
    /// The address that a broker advertises cannot be reached.
    BrokerUnreachable = "broker_unreachable": Fault => "if the broker is up, set its brokerIP1 to \
        an address that clients reach (a container's own address is not one) and publish its \
        listenPort",
    /// The address that the proxy advertises cannot be reached.
    ProxyUnreachable = "proxy_unreachable": Fault => "set the proxy's remotingAccessAddr to an \
        address that clients reach, and publish its remotingListenPort",
    /// A server answers with an error, or with something unreadable.
    ServerError = "server_error": Fault => "see the server's log",
    /// A broker is older than 4.9.
    OldVersion = "old_version": Warning => "upgrade it: this client is made for 4.9 and 5.x",
    /// Brokers of 4.x and 5.x serve together.
    MixedVersions = "mixed_versions": Warning => "finish the upgrade: only the 5.x brokers take \
        timers",
    /// A broker's disk is 80% full or more.
    DiskNearlyFull = "disk_nearly_full": Warning => "free some space or lower fileReservedTime: by \
        default a broker deletes unread messages from 85%, and refuses sends from 90%",
    /// A broker's disk is so full that by default it refuses sends.
    DiskFull = "disk_full": Fault => "free some space or lower fileReservedTime: by default a \
        broker refuses sends from 90%",
    /// No broker has the consumer group.
    GroupMissing = "group_missing": Fault => "check its name and the namespace; brokers usually \
        create a group when its first member connects",
    /// A broker's settings forbid the group to read.
    GroupDisabled = "group_disabled": Fault => "set the group's consumeEnable, with mqadmin \
        updateSubGroup",
    /// A broker that holds queues of the group's topics does not have the group.
    GroupNotOnBroker = "group_not_on_broker": Fault => "create the group there; if \
        that broker creates groups by itself, check that the members reach it",
    /// An operator has forbidden the group to read a topic.
    TopicForbidden = "topic_forbidden": Fault => "unless that is meant, allow it again with the \
        Java admin client's updateAndGetGroupReadForbidden",
    /// The group's offset is one that its queue has not reached.
    OffsetBeyondEnd = "offset_beyond_end": Fault => "reset the group to the earliest message or to a \
        time, or it may skip messages; 4.9 keeps the offsets of a topic that mqadmin deletes",
    /// No member of the group is connected.
    NoMembers = "no_members": Fault => "start its consumers; to see those behind the proxy, connect \
        through the proxy, and otherwise to the name servers",
    /// The group's members do not subscribe to the topic.
    NotSubscribed = "not_subscribed": Fault => "check the topic's name and the namespace in the \
        consumers' settings",
    /// The members differ in their topics, filters or order, or in whether they pop.
    MembersDisagree = "members_disagree": Fault => "give all members the same settings, or give \
        each kind a group of its own; until then messages are skipped",
    /// Two members have one client id, so they read the same queues and leave others unread.
    RepeatedClientId = "repeated_client_id": Fault => "give each process its own client id \
        (instanceName in Java)",
    /// A member does not say what it is reading.
    SilentMember = "silent_member": Warning => "ask again in half a minute; if the member is \
        still silent, see its log",
    /// No member reads a queue.
    QueueWithoutOwner = "queue_without_owner": Fault => "check that all members have the same \
        allocation strategy; the queues of a member that has crashed wait for 15 to 60 s",
    /// Several members read one queue.
    QueueWithSeveralOwners = "queue_with_several_owners": Fault => "check that all members have \
        the same allocation strategy, and different client ids",
    /// Messages are waiting in a queue, and the group's offset there does not move.
    StuckOffset = "stuck_offset": Fault => "look in that member's log: a handler may hang or keep \
        failing on this message, or the member may be paused or have its pulls refused",
    /// A member that pops has not finished a message in a minute.
    StuckMessage = "stuck_message": Warning => "look in that member's log: a handler may hang or keep \
        failing on this message, which a skip makes a dead letter",
    /// Retries from the time when the group popped without an order are due, and no member reads them.
    StrandedRetries = "stranded_retries": Fault => "hand them over, with group redrive --pop-retries",
    /// The group has given up messages in the last 5 minutes, and they wait for a redrive.
    DeadLetters = "dead_letters": Warning => "read them with their reasons, remove the cause, and \
        give them back",
}

/// The result of one check by [`Client::diagnose`](crate::Client::diagnose).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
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
