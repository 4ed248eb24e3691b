//! The request that carries messages to a broker.

use std::borrow::Cow;

use bytes::Bytes;

use crate::header::SendResponse;
use crate::payload::Field;
use crate::{DecodeError, Frame, Payload, Request, RequestCode};

/// Which names a send's fields have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SendForm {
    /// Long names: `SEND_MESSAGE`.
    V1,
    /// One-letter names: `SEND_MESSAGE_V2`.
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
    /// The [`sys_flag`](crate::sys_flag) bits.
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
    /// Whether the body is a [`batch`](crate::batch).
    pub batch: bool,
    /// The broker's name, which the proxy routes by.
    pub broker_name: Option<Cow<'a, str>>,
    /// The body.
    pub body: Bytes,
}

impl SendRequest<'_> {
    /// How many queues to ask for on each broker that creates the topic at its first message.
    pub const AUTO_CREATE_QUEUES: u32 = 4;
}

macro_rules! send_fields {
    ($($field:ident = $short:literal $long:literal,)*) => {
        impl SendRequest<'_> {
            pub(crate) fn visit_fields(&self, visit: &mut impl FnMut(&str, &str)) {
                let short = self.form == SendForm::V2;
                $(self.$field.visit(if short { $short } else { $long }, visit);)*
            }
        }

        impl Payload for SendRequest<'_> {
            fn write(&self, frame: &mut Frame) {
                self.visit_fields(&mut |name, value| frame.fields.push(name, value));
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
        // A batch has a code of its own too, but brokers before 5.1 check no permission on it.
        // The field `batch` is what they go by.
        match (self.form, self.reply) {
            (SendForm::V1, false) => RequestCode::SEND_MESSAGE,
            (SendForm::V1, true) => RequestCode::SEND_REPLY_MESSAGE,
            (SendForm::V2, false) => RequestCode::SEND_MESSAGE_V2,
            (SendForm::V2, true) => RequestCode::SEND_REPLY_MESSAGE_V2,
        }
    }

    fn rename(&mut self, rename: &dyn Fn(&mut String)) {
        rename(self.producer_group.to_mut());
        rename(self.topic.to_mut());
    }
}
