//! The request that carries messages to a broker.

use std::borrow::Cow;

use bytes::Bytes;

use crate::header::SendResponse;
use crate::payload::Field;
use crate::property::{self, MSG_TYPE, SHARDING_KEY, TRAN_MSG};
use crate::{Compression, DecodeError, Frame, InvalidInput, Payload, Prepared, Queue};
use crate::{Request, RequestCode, batch, name, sys_flag};

/// Which names a send's fields have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SendForm {
    /// Long names: `SEND_MESSAGE`.
    V1,
    /// One-letter names: `SEND_MESSAGE_V2` and `SEND_BATCH_MESSAGE`.
    #[default]
    V2,
}

/// One message, or a batch, for one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SendRequest<'a> {
    /// Which field names to use.
    pub form: SendForm,
    /// Whether this answers a request message.
    pub reply: bool,
    /// The sender's group.
    pub producer_group: Cow<'a, str>,
    /// The topic.
    pub topic: Cow<'a, str>,
    /// The topic to copy if the broker has to create this one.
    pub default_topic: Cow<'a, str>,
    /// How many queues it then gets.
    pub default_queues: u32,
    /// The queue; a negative id leaves the choice to the broker.
    pub queue_id: i32,
    /// The [`sys_flag`] bits.
    pub sys_flag: i32,
    /// When the request was made, in epoch milliseconds.
    pub born_timestamp: i64,
    /// The user's flag.
    pub flag: i32,
    /// The properties in wire form. A batch's may be added to each member, overriding its own.
    pub properties: Option<Cow<'a, str>>,
    /// How often a consumer has failed the message.
    pub reconsume_times: Option<i32>,
    /// Whether the sender belongs to a unit deployment.
    pub unit_mode: bool,
    /// After how many failures a message on a retry topic is a dead letter.
    pub max_reconsume_times: Option<i32>,
    /// Whether the body is a [`batch`].
    pub batch: bool,
    /// The broker's name, which the proxy routes by.
    pub broker_name: Option<Cow<'a, str>>,
    /// The body.
    pub body: Bytes,
}

impl<'a> SendRequest<'a> {
    /// How many queues to ask for on each broker that creates the topic at its first message.
    pub const AUTO_CREATE_QUEUES: u32 = 4;

    /// The request for one message, or for several as a batch. Refuses whatever a broker would
    /// refuse, misread or be harmed by.
    pub fn new(
        group: &'a str,
        queue: &'a Queue,
        now_ms: i64,
        messages: impl IntoIterator<Item = &'a Prepared, IntoIter: Clone>,
    ) -> Result<Self, InvalidInput> {
        name::check_group(group)?;
        let messages = messages.into_iter();
        let (first, size) = check(messages.clone())?;
        let message = first.message();
        let is_half = message.system(TRAN_MSG).is_some_and(|value| value == "true");
        let mut request = Self {
            reply: message.system(MSG_TYPE) == Some("reply"),
            producer_group: group.into(),
            topic: message.topic().into(),
            default_topic: name::AUTO_CREATE_TOPIC.into(),
            default_queues: Self::AUTO_CREATE_QUEUES,
            queue_id: i32::try_from(queue.id).map_err(|error| InvalidInput::new("queue", error))?,
            sys_flag: first.compression().map_or(0, Compression::sys_flag)
                | if is_half { sys_flag::PREPARED } else { 0 },
            born_timestamp: now_ms,
            batch: size > first.wire_size(),
            broker_name: Some((*queue.broker).into()),
            ..Self::default()
        };
        let mut properties = String::with_capacity(128);
        if request.batch {
            let mut body = Vec::with_capacity(size);
            for member in messages {
                member.write_properties(&mut properties);
                batch::append(
                    &mut body,
                    member.message().user_flag(),
                    member.wire_body(),
                    &properties,
                );
                properties.clear();
            }
            // The proxy sees only the envelope. An id, tag or key here would replace each member's.
            property::append(
                &mut properties,
                SHARDING_KEY,
                first.sharding_key().unwrap_or_default(),
            );
            request.body = body.into();
        } else {
            first.write_properties(&mut properties);
            request.flag = message.user_flag();
            request.body = first.wire_body().clone();
        }
        request.properties = Some(properties.into());
        Ok(request)
    }

    /// Checks that these messages are valid and can travel in one request.
    pub fn check(messages: impl IntoIterator<Item = &'a Prepared>) -> Result<(), InvalidInput> {
        check(messages.into_iter()).map(drop)
    }
}

/// Returns the first message, and the most bytes that all take.
fn check<'a>(
    mut messages: impl Iterator<Item = &'a Prepared>,
) -> Result<(&'a Prepared, usize), InvalidInput> {
    let refuse = |problem: &str| Err(InvalidInput::new("batch", problem));
    let Some(first) = messages.next() else { return refuse("it is empty") };
    name::check_writable_topic(first.message().topic())?;
    first.validate_content()?;
    let (mut size, first_obstacle) = (first.wire_size(), first.batch_obstacle());
    for other in messages {
        size += other.wire_size();
        if other.message().topic() != first.message().topic() {
            return refuse("its messages have different topics");
        }
        other.validate_content()?;
        if let Some(obstacle) = first_obstacle.or(other.batch_obstacle()) {
            return refuse(obstacle);
        } else if other.compression() != first.compression() {
            return refuse("it mixes compressed and plain bodies");
        } else if other.sharding_key() != first.sharding_key() {
            return refuse("on a FIFO topic its messages need the same order key");
        } else if size > batch::MAX_BYTES {
            return refuse("it is over the 4 MiB limit");
        }
    }
    Ok((first, size))
}

macro_rules! send_fields {
    ($($field:ident = $short:literal $long:literal,)*) => {
        impl Payload for SendRequest<'_> {
            fn write(&self, frame: &mut Frame) {
                let short = self.form == SendForm::V2;
                frame.fields.reserve(192 + self.properties.as_ref().map_or(0, |text| text.len()));
                $(self.$field.put(if short { $short } else { $long }, &mut frame.fields);)*
                if short && self.batch {
                    // Where proxies before 5.3.3 look on a batch.
                    self.broker_name.put("bname", &mut frame.fields);
                }
                frame.body = self.body.clone();
            }

            fn read(frame: &Frame) -> Result<Self, DecodeError> {
                use RequestCode as Code;
                let code = frame.request_code();
                let short = !matches!(code, Code::SEND_MESSAGE | Code::SEND_REPLY_MESSAGE);
                Ok(Self {
                    form: if short { SendForm::V2 } else { SendForm::V1 },
                    reply: matches!(code, Code::SEND_REPLY_MESSAGE | Code::SEND_REPLY_MESSAGE_V2),
                    $($field: Field::take(if short { $short } else { $long }, &frame.fields)?,)*
                    body: frame.body.clone(),
                })
            }
        }
    };
}

send_fields! {
    producer_group = "a" "producerGroup",
    topic = "b" "topic",
    default_topic = "c" "defaultTopic",
    default_queues = "d" "defaultTopicQueueNums",
    queue_id = "e" "queueId",
    sys_flag = "f" "sysFlag",
    born_timestamp = "g" "bornTimestamp",
    flag = "h" "flag",
    properties = "i" "properties",
    reconsume_times = "j" "reconsumeTimes",
    unit_mode = "k" "unitMode",
    max_reconsume_times = "l" "maxReconsumeTimes",
    batch = "m" "batch",
    broker_name = "n" "bname",
}

impl Request for SendRequest<'_> {
    type Response = SendResponse;

    fn code(&self) -> RequestCode {
        match (self.form, self.reply) {
            (SendForm::V1, false) => RequestCode::SEND_MESSAGE,
            (SendForm::V1, true) => RequestCode::SEND_REPLY_MESSAGE,
            (SendForm::V2, false) if self.batch => RequestCode::SEND_BATCH_MESSAGE,
            (SendForm::V2, false) => RequestCode::SEND_MESSAGE_V2,
            (SendForm::V2, true) => RequestCode::SEND_REPLY_MESSAGE_V2,
        }
    }
}
