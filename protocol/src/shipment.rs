//! Messages as one send request, written straight from where they lie.

use std::borrow::Cow;

use bytes::{BufMut, Bytes, BytesMut};

use crate::encode::ONEWAY_FLAG;
use crate::property::{self, INSTANCE_ID, MSG_TYPE, ORDER_KEY, SHARDING_KEY, TRAN_MSG, UNIQ_KEY};
use crate::{BodySink, Compression, Encode, Head, InvalidInput, OrderKey, Prepared, Queue};
use crate::{Request, SendForm, SendRequest, batch, name, sys_flag};

/// What a send request says besides its messages. Names are as servers know them.
#[derive(Clone, Copy, Debug)]
pub struct Envelope<'a> {
    /// The sender's group.
    pub group: &'a str,
    /// The topic.
    pub topic: &'a str,
    /// The namespace that precedes those two; empty for none.
    pub namespace: &'a str,
    /// The queue.
    pub queue: &'a Queue,
    /// The time, in epoch milliseconds.
    pub now_ms: i64,
    /// Which field names to use.
    pub form: SendForm,
    /// Whether order keys travel as `__SHARDINGKEY`. The 5.x proxy demands that on a FIFO topic,
    /// and refuses it on any other.
    pub fifo: bool,
    /// Whether the broker is to send no response.
    pub oneway: bool,
}

impl<'a> Envelope<'a> {
    /// For an ordinary send, without a namespace.
    pub fn new(group: &'a str, topic: &'a str, queue: &'a Queue, now_ms: i64) -> Self {
        let (form, namespace, fifo, oneway) = (SendForm::default(), "", false, false);
        Self { group, topic, namespace, queue, now_ms, form, fifo, oneway }
    }
}

/// One message, or several as a batch, ready to be [encoded](Encode) without a copy in between.
///
/// Bodies travel compressed if all of them have been compressed in one format, since a batch has
/// one flag for that. Otherwise they all travel plain.
///
/// [`SendRequest::new`] is simpler, and this is faster:
///
/// ```
/// use rktmq_protocol::bytes::BytesMut;
/// use rktmq_protocol::{Encode, Envelope, Frame, IdGenerator, Message, Prepared, Queue, Shipment};
///
/// let (now_ms, queue) = (1_800_000_000_000, Queue::new("broker-a", 0));
/// let message = Prepared::new(Message::new("orders", "paid"), IdGenerator::new().next(now_ms));
/// Prepared::validate_together([&message])?;
///
/// let (mut scratch, mut wire) = (String::new(), BytesMut::new());
/// let envelope = Envelope::new("shop", "orders", &queue, now_ms);
/// let shipment = Shipment::new(envelope, [&message].into_iter(), &mut scratch)?;
/// shipment.write_header(1, &mut wire)?;
/// shipment.write_body(&mut wire);
/// assert_eq!(Frame::decode(&mut wire)?.unwrap().body, "paid");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Shipment<'a, M> {
    /// Its body stays empty.
    header: SendRequest<'a>,
    messages: M,
    body_len: usize,
    fifo: bool,
    oneway: bool,
}

impl<'a, M: Iterator<Item = &'a Prepared> + Clone> Shipment<'a, M> {
    /// The messages must have passed [`Prepared::validate_together`], or each be valid and free of
    /// [batch obstacles](Prepared::batch_obstacle). The header's properties are put together in
    /// `scratch`, which callers reuse.
    pub fn new(
        envelope: Envelope<'a>,
        messages: M,
        scratch: &'a mut String,
    ) -> Result<Self, InvalidInput> {
        let mut others = messages.clone();
        let first = others.next().ok_or_else(|| InvalidInput::new("batch", "it is empty"))?;
        let is_batch = others.clone().next().is_some();
        let format_of = |message: &Prepared| message.compressed().map(|(format, _)| format);
        let format = format_of(first).filter(|&one| others.all(|m| format_of(m) == Some(one)));
        let message = first.message();
        let order_key = message.wire_order_key(envelope.fifo).map_or("", OrderKey::as_str);

        scratch.clear();
        let body_len = if is_batch {
            // The proxy sees only these properties. An id, tag or key among them would replace
            // each member's own.
            property::append(scratch, SHARDING_KEY, if envelope.fifo { order_key } else { "" });
            batch_len(messages.clone(), format.is_some(), envelope.fifo)?
        } else {
            scratch.push_str(message.properties().as_str());
            if !message.has_id() {
                property::append(scratch, UNIQ_KEY, first.id().as_str());
            }
            property::append(scratch, order_key_name(envelope.fifo), order_key);
            wire_body(first, format.is_some()).len()
        };
        property::append(scratch, INSTANCE_ID, envelope.namespace);

        let is_half = message.system(TRAN_MSG) == Some("true");
        let queue_id = i32::try_from(envelope.queue.id);
        let header = SendRequest {
            form: envelope.form,
            reply: message.system(MSG_TYPE) == Some("reply"),
            producer_group: envelope.group.into(),
            topic: envelope.topic.into(),
            default_topic: name::AUTO_CREATE_TOPIC.into(),
            default_queues: SendRequest::AUTO_CREATE_QUEUES,
            queue_id: queue_id.map_err(|error| InvalidInput::new("queue", error))?,
            sys_flag: format.map_or(0, Compression::sys_flag)
                | if is_half { sys_flag::PREPARED } else { 0 },
            born_timestamp: envelope.now_ms,
            flag: if is_batch { 0 } else { message.user_flag() },
            properties: Some(Cow::Borrowed(scratch)),
            batch: is_batch,
            broker_name: Some((*envelope.queue.broker).into()),
            ..SendRequest::default()
        };
        Ok(Self { header, messages, body_len, fifo: envelope.fifo, oneway: envelope.oneway })
    }

    fn is_compressed(&self) -> bool {
        self.header.sys_flag & sys_flag::COMPRESSED != 0
    }

    /// A member is its size, two unused numbers, its flag, its body and its properties.
    fn write_member(&self, member: &Prepared, out: &mut impl BodySink) {
        let (message, body) = (member.message(), wire_body(member, self.is_compressed()));
        let properties_len = properties_len(member, self.fifo);
        let mut start = [0; 20];
        let mut numbers = &mut start[..];
        numbers.put_u32((batch::OVERHEAD + body.len() + properties_len) as u32);
        numbers.put_u64(0);
        numbers.put_i32(message.user_flag());
        numbers.put_u32(body.len() as u32);
        out.put_slice(&start);
        out.put_shared(body);
        out.put_slice(&(properties_len as u16).to_be_bytes());
        out.put_slice(message.properties().as_str().as_bytes());
        if !message.has_id() {
            write_property(UNIQ_KEY, member.id().as_bytes(), out);
        }
        if let Some(key) = message.wire_order_key(self.fifo) {
            write_property(order_key_name(self.fifo), key.as_str().as_bytes(), out);
        }
    }
}

impl<'a, M: Iterator<Item = &'a Prepared> + Clone> Encode for Shipment<'a, M> {
    fn head(&self) -> Head<'_> {
        let flag = if self.oneway { ONEWAY_FLAG } else { 0 };
        Head { flag, ..Head::request(self.header.code()) }
    }

    fn visit_fields(&self, visit: &mut impl FnMut(&str, &str)) {
        self.header.visit_fields(visit);
    }

    fn body_len(&self) -> usize {
        self.body_len
    }

    fn write_body(&self, out: &mut impl BodySink) {
        for message in self.messages.clone() {
            if self.header.batch {
                self.write_member(message, out);
            } else {
                out.put_shared(wire_body(message, self.is_compressed()));
            }
        }
    }
}

impl<'a> SendRequest<'a> {
    /// The request for one message, or for several as a batch. Refuses whatever a broker would
    /// refuse, misread or be harmed by.
    pub fn new(
        group: &'a str,
        queue: &'a Queue,
        now_ms: i64,
        messages: impl IntoIterator<Item = &'a Prepared, IntoIter: Clone>,
    ) -> Result<Self, InvalidInput> {
        name::check_group(group)?;
        let messages: Vec<&Prepared> = messages.into_iter().collect();
        Prepared::validate_together(messages.iter().copied())?;
        let topic = messages[0].message().topic();
        let envelope = Envelope::new(group, topic, queue, now_ms);
        let mut properties = String::new();
        let shipment = Shipment::new(envelope, messages.iter().copied(), &mut properties)?;
        let body: Bytes = if shipment.header.batch {
            let mut members = BytesMut::with_capacity(shipment.body_len);
            shipment.write_body(&mut members);
            members.freeze()
        } else {
            wire_body(messages[0], shipment.is_compressed()).clone()
        };
        let SendRequest { reply, queue_id, sys_flag, flag, batch, .. } = shipment.header;
        Ok(Self {
            reply,
            producer_group: group.into(),
            topic: topic.into(),
            default_topic: name::AUTO_CREATE_TOPIC.into(),
            default_queues: Self::AUTO_CREATE_QUEUES,
            queue_id,
            sys_flag,
            born_timestamp: now_ms,
            flag,
            properties: Some(properties.into()),
            batch,
            broker_name: Some((*queue.broker).into()),
            body,
            ..Self::default()
        })
    }
}

fn batch_len<'a>(
    members: impl Iterator<Item = &'a Prepared>,
    compressed: bool,
    fifo: bool,
) -> Result<usize, InvalidInput> {
    let mut total: usize = 0;
    for member in members {
        let properties_len = properties_len(member, fifo);
        // The one check that is never left to the caller: this could damage a broker's log.
        if properties_len > batch::MAX_PROPERTY_BYTES {
            return Err(InvalidInput::new("batch", "a member's properties are over 16 KiB"));
        }
        total += batch::OVERHEAD + wire_body(member, compressed).len() + properties_len;
    }
    Ok(total)
}

fn properties_len(member: &Prepared, fifo: bool) -> usize {
    let message = member.message();
    let mut length: usize = message.properties().as_str().len();
    if !message.has_id() {
        length += UNIQ_KEY.len() + member.id().as_bytes().len() + 2;
    }
    if let Some(key) = message.wire_order_key(fifo) {
        length += order_key_name(fifo).len() + key.as_str().len() + 2;
    }
    length
}

#[inline]
fn write_property(name: &str, value: &[u8], out: &mut impl BodySink) {
    out.put_slice(name.as_bytes());
    out.put_slice(&[property::NAME_END as u8]);
    out.put_slice(value);
    out.put_slice(&[property::VALUE_END as u8]);
}

fn order_key_name(fifo: bool) -> &'static str {
    if fifo { SHARDING_KEY } else { ORDER_KEY }
}

fn wire_body(message: &Prepared, compressed: bool) -> &Bytes {
    match message.compressed() {
        Some((_, body)) if compressed => body,
        _ => message.message().body(),
    }
}
