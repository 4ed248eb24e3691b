//! Numbers with names. Each is an open newtype, so a value from a newer server survives.

use std::fmt;

macro_rules! codes {
    ($(#[$doc:meta])* $name:ident($int:ty) { $($constant:ident = $value:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub $int);

        impl $name {
            $(#[doc = concat!("Code ", $value, ".")] pub const $constant: Self = Self($value);)*

            /// The name of the constant with this value, if there is one.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($value => Some(stringify!($constant)),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{} ({})", self.0, self.name().unwrap_or("unknown"))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

codes! {
    /// What a request asks for.
    RequestCode(i32) {
        SEND_MESSAGE = 10,
        PULL_MESSAGE = 11,
        QUERY_MESSAGE = 12,
        QUERY_CONSUMER_OFFSET = 14,
        UPDATE_CONSUMER_OFFSET = 15,
        UPDATE_AND_CREATE_TOPIC = 17,
        GET_ALL_TOPIC_CONFIG = 21,
        GET_BROKER_RUNTIME_INFO = 28,
        SEARCH_OFFSET_BY_TIMESTAMP = 29,
        GET_MAX_OFFSET = 30,
        GET_MIN_OFFSET = 31,
        VIEW_MESSAGE_BY_ID = 33,
        HEART_BEAT = 34,
        UNREGISTER_CLIENT = 35,
        CONSUMER_SEND_MSG_BACK = 36,
        END_TRANSACTION = 37,
        GET_CONSUMER_LIST_BY_GROUP = 38,
        CHECK_TRANSACTION_STATE = 39,
        NOTIFY_CONSUMER_IDS_CHANGED = 40,
        LOCK_BATCH_MQ = 41,
        UNLOCK_BATCH_MQ = 42,
        GET_ALL_CONSUMER_OFFSET = 43,
        CHECK_CLIENT_CONFIG = 46,
        GET_ROUTEINFO_BY_TOPIC = 105,
        GET_BROKER_CLUSTER_INFO = 106,
        UPDATE_AND_CREATE_SUBSCRIPTIONGROUP = 200,
        GET_ALL_SUBSCRIPTIONGROUP_CONFIG = 201,
        GET_CONSUMER_CONNECTION_LIST = 203,
        GET_ALL_TOPIC_LIST_FROM_NAMESERVER = 206,
        DELETE_SUBSCRIPTIONGROUP = 207,
        GET_CONSUME_STATS = 208,
        DELETE_TOPIC_IN_BROKER = 215,
        DELETE_TOPIC_IN_NAMESRV = 216,
        RESET_CONSUMER_CLIENT_OFFSET = 220,
        GET_CONSUMER_STATUS_FROM_CLIENT = 221,
        INVOKE_BROKER_TO_RESET_OFFSET = 222,
        QUERY_TOPIC_CONSUME_BY_WHO = 300,
        GET_CONSUMER_RUNNING_INFO = 307,
        CONSUME_MESSAGE_DIRECTLY = 309,
        SEND_MESSAGE_V2 = 310,
        SEND_BATCH_MESSAGE = 320,
        SEND_REPLY_MESSAGE = 324,
        SEND_REPLY_MESSAGE_V2 = 325,
        PUSH_REPLY_MESSAGE_TO_CLIENT = 326,
        LITE_PULL_MESSAGE = 361,
        GET_TOPIC_CONFIG = 351,
        UPDATE_AND_GET_GROUP_FORBIDDEN = 353,
        RECALL_MESSAGE = 370,
        QUERY_ASSIGNMENT = 400,
        SET_MESSAGE_REQUEST_MODE = 401,
        POP_MESSAGE = 200050,
        ACK_MESSAGE = 200051,
        CHANGE_MESSAGE_INVISIBLETIME = 200053,
        NOTIFICATION = 200054,
        BATCH_ACK_MESSAGE = 200151,
    }
}

codes! {
    /// How a request ended.
    ResponseCode(i32) {
        SUCCESS = 0,
        SYSTEM_ERROR = 1,
        SYSTEM_BUSY = 2,
        REQUEST_CODE_NOT_SUPPORTED = 3,
        FLUSH_DISK_TIMEOUT = 10,
        SLAVE_NOT_AVAILABLE = 11,
        FLUSH_SLAVE_TIMEOUT = 12,
        MESSAGE_ILLEGAL = 13,
        SERVICE_NOT_AVAILABLE = 14,
        VERSION_NOT_SUPPORTED = 15,
        NO_PERMISSION = 16,
        TOPIC_NOT_EXIST = 17,
        PULL_NOT_FOUND = 19,
        PULL_RETRY_IMMEDIATELY = 20,
        PULL_OFFSET_MOVED = 21,
        QUERY_NOT_FOUND = 22,
        SUBSCRIPTION_PARSE_FAILED = 23,
        SUBSCRIPTION_NOT_EXIST = 24,
        SUBSCRIPTION_NOT_LATEST = 25,
        SUBSCRIPTION_GROUP_NOT_EXIST = 26,
        FILTER_DATA_NOT_EXIST = 27,
        FILTER_DATA_NOT_LATEST = 28,
        INVALID_PARAMETER = 29,
        NO_BUYER_ID = 204,
        NOT_IN_CURRENT_UNIT = 205,
        CONSUMER_NOT_ONLINE = 206,
        CONSUME_MSG_TIMEOUT = 207,
        NO_MESSAGE = 208,
        POLLING_FULL = 209,
        POLLING_TIMEOUT = 210,
        FLOW_CONTROL = 215,
        NOT_LEADER_FOR_QUEUE = 501,
        ILLEGAL_OPERATION = 604,
        GO_AWAY = 1500,
        LMQ_QUOTA_EXCEEDED = 2017,
    }
}

codes! {
    /// The language that a peer is written in. Servers only list it.
    Language(u8) {
        JAVA = 0,
        CPP = 1,
        DOTNET = 2,
        PYTHON = 3,
        DELPHI = 4,
        ERLANG = 5,
        RUBY = 6,
        OTHER = 7,
        HTTP = 8,
        GO = 9,
        PHP = 10,
        OMS = 11,
        RUST = 12,
        NODE_JS = 13,
    }
}

impl Language {
    pub(crate) fn from_name(name: &str) -> Self {
        let mut known = (0..=Self::NODE_JS.0).map(Self);
        known.find(|language| language.name() == Some(name)).unwrap_or(Self::OTHER)
    }
}

/// A RocketMQ release, as its position in Apache's list of versions. Every frame carries one.
///
/// ```
/// assert_eq!(rktmq_protocol::Version(409).to_string(), "4.9.8");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Version(pub i32);

impl Version {
    const V4_0_0: Self = Self(213);
    /// RocketMQ 4.9.0, the first that stores batches safely in every mode.
    pub const V4_9_0: Self = Self(393);
    /// RocketMQ 4.9.8.
    pub const V4_9_8: Self = Self(409);
    /// RocketMQ 5.0.0, the first with timers.
    pub const V5_0_0: Self = Self(413);
    /// 5.1.3, the first release that takes the acks of popped messages in batches.
    pub const V5_1_3: Self = Self(439);
    /// RocketMQ 5.3.3, which new frames announce. A client that does must handle
    /// [`GO_AWAY`](ResponseCode::GO_AWAY).
    pub const V5_3_3: Self = Self(479);
    /// RocketMQ 5.4.0, the first with priorities.
    pub const V5_4_0: Self = Self(493);
    /// RocketMQ 5.5.0, from which a popped message can be given back without counting as a failure.
    pub const V5_5_0: Self = Self(513);
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // From 4.0.0 to 5.9.9 the list has a snapshot and a release for every three digits.
        match self.0.saturating_sub(Self::V4_0_0.0) {
            steps @ 0..=398 => {
                let digits = 400 + (steps + 1) / 2;
                write!(f, "{}.{}.{}", digits / 100, digits / 10 % 10, digits % 10)
            }
            _ => write!(f, "version number {}", self.0),
        }
    }
}
