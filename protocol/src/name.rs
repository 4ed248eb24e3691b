//! The rules for topic and group names.

use crate::InvalidInput;
use crate::error::quoted;

/// The topic whose route stands in for one that brokers will create at its first message.
pub const AUTO_CREATE_TOPIC: &str = "TBW102";
/// The topic for trace records.
pub const TRACE_TOPIC: &str = "RMQ_SYS_TRACE_TOPIC";
/// Follows a cluster's name in the name of its reply topic.
pub const REPLY_TOPIC_SUFFIX: &str = "_REPLY_TOPIC";
/// Precedes a consumer group's name in the name of its retry topic.
pub const RETRY_PREFIX: &str = "%RETRY%";
/// Precedes a consumer group's name in the name of its dead letter topic.
pub const DLQ_PREFIX: &str = "%DLQ%";

/// Topics that only brokers write to.
const INTERNAL_TOPICS: [&str; 8] = [
    "SCHEDULE_TOPIC_XXXX",
    "RMQ_SYS_TRANS_HALF_TOPIC",
    "RMQ_SYS_TRANS_OP_HALF_TOPIC",
    "RMQ_SYS_ROCKSDB_TRANS_HALF_TOPIC",
    "RMQ_SYS_ROCKSDB_TRANS_OP_HALF_TOPIC",
    "TRANS_CHECK_MAX_TIME_TOPIC",
    "SELF_TEST_TOPIC",
    "OFFSET_MOVED_EVENT",
];

/// Whether RocketMQ owns this topic. Such a topic has no namespace.
pub fn is_system_topic(topic: &str) -> bool {
    INTERNAL_TOPICS.contains(&topic)
        || [AUTO_CREATE_TOPIC, TRACE_TOPIC, "BenchmarkTest", "CHECKPOINT_TOPIC"].contains(&topic)
        || topic.starts_with("rmq_sys_")
}

/// Checks the length of a consumer group's name on the wire. A topic's name has at most 127 bytes, and
/// the group's retry topic has seven more than the group.
pub fn check_consumer_group(wire_name: &str) -> Result<(), InvalidInput> {
    const LIMIT: usize = 120;
    let length = wire_name.len();
    if length > LIMIT {
        let problem = format!(
            "it has {length} characters, counting any namespace, and a consumer group may have {LIMIT}"
        );
        return Err(InvalidInput::new("group", problem));
    }
    Ok(())
}

/// Whether RocketMQ or its tools own this consumer group.
pub fn is_system_group(group: &str) -> bool {
    let own = ["TOOLS_CONSUMER", "FILTERSRV_CONSUMER", "SELF_TEST_C_GROUP", "__MONITOR_CONSUMER"];
    let prefixes = ["CID_RMQ_SYS_", "CID_ONSAPI_", "CID_ONS-HTTP-PROXY", "CID_DefaultHeartBeat"];
    own.contains(&group) || prefixes.iter().any(|prefix| group.starts_with(prefix))
}

/// Checks that a topic can exist: 1 to 127 of `A-Z a-z 0-9 % | _ -`.
pub fn check_topic(topic: &str) -> Result<(), InvalidInput> {
    check("topic", topic, 127)
}

/// As [`check_topic`], but a retry or dead letter topic may be as long as its group makes it, and
/// the retry topic of a group that pops may have a `+`.
pub fn check_readable_topic(topic: &str) -> Result<(), InvalidInput> {
    if let Some((retries, popped)) =
        topic.split_once('+').filter(|_| topic.starts_with(RETRY_PREFIX))
    {
        return check_readable_topic(retries).and_then(|()| check_topic(popped));
    }
    let prefix = [RETRY_PREFIX, DLQ_PREFIX].into_iter().find(|prefix| topic.starts_with(prefix));
    check("topic", topic, prefix.map_or(127, |prefix| prefix.len() + 255))
}

/// Checks that clients may send to a topic.
pub fn check_writable_topic(topic: &str) -> Result<(), InvalidInput> {
    if INTERNAL_TOPICS.contains(&topic) {
        return Err(InvalidInput::new("topic", format_args!("{topic} is reserved for brokers")));
    }
    check_topic(topic)
}

/// Checks a group: 1 to 255 of `A-Z a-z 0-9 % | _ -`, and not a default of the Java client.
pub fn check_group(group: &str) -> Result<(), InvalidInput> {
    if ["DEFAULT_PRODUCER", "DEFAULT_CONSUMER"].contains(&group) {
        let problem = format_args!("{group} is reserved; name the group after the service");
        return Err(InvalidInput::new("group", problem));
    }
    check("group", group, 255)
}

fn check(field: &str, name: &str, limit: usize) -> Result<(), InvalidInput> {
    let allowed =
        |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'%' | b'|' | b'_' | b'-');
    let problem = if name.is_empty() {
        "it is empty".to_owned()
    } else if name.len() > limit {
        format!("{} is longer than {limit} bytes", quoted(name))
    } else if !name.bytes().all(allowed) {
        format!("{} may hold only A-Z, a-z, 0-9, %, |, _ and -", quoted(name))
    } else {
        return Ok(());
    };
    Err(InvalidInput::new(field, problem))
}
