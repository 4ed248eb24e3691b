//! Which messages of a topic a reader wants.

use std::fmt;

use rktmq_protocol::InvalidInput;
use rktmq_protocol::heartbeat::Subscription;

/// Which messages of a topic a reader wants. A group's offsets move past the other messages, so the
/// group skips them for good.
///
/// ```
/// use rktmq_client::Filter;
///
/// let everything = Filter::all();
/// let by_tag = Filter::tags(["paid", "refunded"]);
/// assert_eq!(by_tag, Filter::tag_expression("refunded || paid"));
/// let by_property = Filter::sql("region = 'eu' AND amount > 100");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter(Kind);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    All,
    /// Sorted, without repeats.
    Tags(Vec<String>),
    Sql(String),
}

impl Filter {
    /// Every message.
    pub fn all() -> Self {
        Self(Kind::All)
    }

    /// The messages that have one of these tags.
    pub fn tags(tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut tags: Vec<String> = tags.into_iter().map(Into::into).collect();
        tags.sort();
        tags.dedup();
        Self(Kind::Tags(tags))
    }

    /// Tags in the Java client's notation: `paid || shipped`, or `*` for every message.
    pub fn tag_expression(expression: &str) -> Self {
        if matches!(java_trim(expression), "" | "*") {
            return Self::all();
        }
        Self::tags(expression.split("||").map(java_trim).filter(|tag| !tag.is_empty()))
    }

    /// The messages whose properties meet an SQL92 condition. The brokers evaluate it, and need
    /// the setting `enablePropertyFilter`.
    pub fn sql(condition: impl Into<String>) -> Self {
        Self(Kind::Sql(condition.into()))
    }

    /// The filter that a running member has given to the brokers.
    #[doc(hidden)]
    pub fn of(subscription: &Subscription) -> Self {
        match subscription.expression_type.as_str() {
            "SQL92" => Self::sql(&subscription.expression),
            _ => Self::tag_expression(&subscription.expression),
        }
    }

    /// Refuses a filter that brokers would read as something else.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), InvalidInput> {
        let refuse = |problem: String| Err(InvalidInput::new("filter", problem));
        match &self.0 {
            Kind::Sql(condition) if condition.trim().is_empty() => {
                refuse("the SQL condition is empty; use Filter::all() for every message".into())
            }
            Kind::Tags(tags) if tags.is_empty() => {
                refuse("it lists no tag; use Filter::all() for every message".into())
            }
            Kind::Tags(tags) => {
                for tag in tags {
                    if tag == "*" || tag.contains("||") {
                        return refuse(format!(
                            "{tag:?} is an expression and not a tag; use Filter::tag_expression"
                        ));
                    } else if tag.is_empty() || java_trim(tag) != tag {
                        return refuse(format!(
                            "the tag {tag:?} is empty or has space at an end, so it cannot match"
                        ));
                    }
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    #[doc(hidden)]
    pub fn is_sql(&self) -> bool {
        matches!(self.0, Kind::Sql(_))
    }

    #[doc(hidden)]
    pub fn subscription(&self, topic: &str, version: i64) -> Subscription {
        match &self.0 {
            Kind::All => Subscription::tags(topic, "*", version),
            Kind::Tags(tags) => Subscription::tags(topic, &tags.join(" || "), version),
            Kind::Sql(condition) => Subscription::sql(topic, condition, version),
        }
    }

    /// Brokers compare only the hash of a tag, so the client must check the tag itself.
    #[doc(hidden)]
    pub fn accepts<'a>(&self, tag: impl FnOnce() -> Option<&'a str>) -> bool {
        match &self.0 {
            Kind::Tags(tags) => tag().is_some_and(|tag| tags.iter().any(|wanted| wanted == tag)),
            Kind::All | Kind::Sql(_) => true,
        }
    }
}

/// Its expression: `*`, tags joined by `||`, or the SQL condition.
impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.subscription("", 0).expression)
    }
}

/// Java's `trim` removes every character up to the space, and no wider ones.
fn java_trim(text: &str) -> &str {
    text.trim_matches(|c: char| c <= ' ')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_with_the_same_hash_is_not_accepted() {
        let filter = Filter::tags(["Aa"]);
        let hashes = |filter: &Filter| filter.subscription("t", 1).tag_hashes;
        assert_eq!(hashes(&filter), hashes(&Filter::tags(["BB"])));
        assert!(filter.accepts(|| Some("Aa")));
        assert!(!filter.accepts(|| Some("BB")));
        assert!(!filter.accepts(|| None));
        assert!(Filter::all().accepts(|| None));
    }

    #[test]
    fn filters_are_equal_however_they_were_written() {
        let java = Subscription::tags("t", " b||a || b", 7);
        assert_eq!(Filter::of(&java), Filter::tags(["a", "b"]));
        assert_eq!(Filter::of(&Subscription::tags("t", "", 7)), Filter::all());
        assert_ne!(Filter::of(&Subscription::sql("t", "a", 7)), Filter::tags(["a"]));
    }

    #[test]
    fn what_brokers_would_misread_is_refused() {
        for tag in ["*", "a || b", "", " a"] {
            assert!(Filter::tags([tag]).check().is_err(), "{tag:?}");
        }
        assert!(Filter::tag_expression("||").check().is_err());
        assert!(Filter::sql(" ").check().is_err());
        assert!(Filter::tags(["a b", "c|", "|d"]).check().is_ok());
    }
}
