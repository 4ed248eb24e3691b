//! What a broker lets through to a group.

use std::collections::BTreeSet;

use rktmq_protocol::StoredMessage;
use rktmq_protocol::heartbeat::Subscription;

use super::sql92::Condition;

pub(crate) enum Filter {
    All,
    /// Only the hashes are compared, so `Aa` lets `BB` through.
    TagHashes(BTreeSet<i32>),
    Sql(Condition),
}

impl Filter {
    /// `None` if the expression cannot be parsed.
    pub(crate) fn of(subscription: &Subscription) -> Option<Self> {
        if is_sql(subscription) {
            Condition::parse(&subscription.expression).map(Self::Sql)
        } else if subscription.expression == "*" {
            Some(Self::All)
        } else {
            Some(Self::TagHashes(subscription.tag_hashes.clone()))
        }
    }

    pub(crate) fn matches(&self, message: &StoredMessage) -> bool {
        let properties = message.properties();
        match self {
            Self::All => true,
            Self::TagHashes(hashes) => hashes.contains(&properties.tag().map_or(0, java_hash)),
            Self::Sql(condition) => condition.matches(properties),
        }
    }
}

pub(crate) fn is_sql(subscription: &Subscription) -> bool {
    !matches!(&*subscription.expression_type, "" | "TAG")
}

fn java_hash(tag: &str) -> i32 {
    tag.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}
