//! Apache's own Java client and `mqadmin`, as independent witnesses.

mod member;
mod program;
mod types;

use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::member::{Handled, Joining, Member};
use self::program::Program;
pub use self::types::{
    ClientInfo, Connection, ConsumerInfo, HashKey, Outgoing, Received, Sent, TraceRecord,
};
use crate::jvm::{Jvm, QUICK_START};
use crate::{Certificates, Server};

/// The official client of a server's own version.
///
/// Clones share their JVMs, and one is started only when all the others are busy: keep a handle,
/// and only its first call is slow. Each call has a new client, which knows no routes yet.
///
/// A broker acknowledges a message a moment before it can be read. So calls that read take
/// `at_least`: they return all that they find, and fail if that is still fewer after 30 s.
#[derive(Clone, Debug)]
pub struct Java {
    server: Server,
    name_server: String,
    keys: Option<(String, String)>,
    namespace: Option<String>,
    certificates: Option<Certificates>,
    idle: Arc<Mutex<Vec<Program>>>,
}

impl Java {
    /// A client without keys, TLS or namespace.
    pub fn new(server: Server, name_server: impl Into<String>) -> Self {
        Self {
            server,
            name_server: name_server.into(),
            keys: None,
            namespace: None,
            certificates: None,
            idle: Arc::default(),
        }
    }

    /// Uses another name server, such as the proxy or the testkit.
    pub fn name_server(self, address: impl Into<String>) -> Self {
        Self { name_server: address.into(), ..self }
    }

    /// Signs requests.
    pub fn acl(self, access_key: &str, secret_key: &str) -> Self {
        Self { keys: Some((access_key.into(), secret_key.into())), ..self }
    }

    /// Puts `namespace%` before topics and groups, except in [`admin`](Self::admin).
    pub fn namespace(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// Connects with TLS, trusting `ca` and offering the client certificate.
    pub fn tls(self, certificates: &Certificates) -> Self {
        // RocketMQ has one TLS setting for a whole JVM.
        Self { certificates: Some(certificates.clone()), idle: Arc::default(), ..self }
    }

    /// Runs `mqadmin` and returns what it printed. The name server is already set.
    pub fn admin(&self, args: &[&str]) -> Result<String> {
        self.one(json!({ "op": "admin", "args": args }))
    }

    /// Reads a topic from its start, sorted by broker, queue and offset.
    pub fn read(&self, topic: &str, at_least: usize) -> Result<Vec<Received>> {
        self.read_tags(topic, "*", at_least)
    }

    /// As [`read`](Self::read), through a tag filter such as `paid || shipped`.
    pub fn read_tags(&self, topic: &str, tags: &str, at_least: usize) -> Result<Vec<Received>> {
        self.messages(json!({ "op": "read", "topic": topic, "tags": tags, "atLeast": at_least }))
    }

    /// As [`read`](Self::read), through a SQL filter. Brokers need `enablePropertyFilter`.
    pub fn read_sql(&self, topic: &str, sql: &str, at_least: usize) -> Result<Vec<Received>> {
        self.messages(json!({ "op": "read", "topic": topic, "sql": sql, "atLeast": at_least }))
    }

    /// Looks up a key in the brokers' indexes, each of which gives at most 64 messages.
    pub fn query_key(&self, topic: &str, key: &str, at_least: usize) -> Result<Vec<Received>> {
        self.messages(json!({ "op": "query", "topic": topic, "key": key, "atLeast": at_least }))
    }

    /// Looks up the id that a producer gave a message. Java searches from the time in the id.
    pub fn query_id(&self, topic: &str, id: &str) -> Result<Received> {
        self.one(json!({ "op": "query", "topic": topic, "id": id, "atLeast": 1 }))
    }

    /// For each key, the place among `queues` queues that `SelectMessageQueueByHash` picks.
    pub fn hash_queues(&self, keys: &[HashKey], queues: usize) -> Result<Vec<usize>> {
        self.call(json!({ "op": "hash", "hashKeys": keys, "queues": queues }))
    }

    /// Sends messages one by one, without retries.
    pub fn send(&self, messages: &[Outgoing]) -> Result<Vec<Sent>> {
        self.call(json!({ "op": "send", "messages": messages }))
    }

    /// Sends messages as one batch.
    pub fn send_batch(&self, messages: &[Outgoing]) -> Result<Vec<Sent>> {
        self.call(json!({ "op": "send", "messages": messages, "batch": true }))
    }

    /// Sends a request and returns its reply.
    pub fn request(&self, message: &Outgoing, timeout: Duration) -> Result<Received> {
        let millis = u64::try_from(timeout.as_millis())?;
        self.one(json!({ "op": "request", "messages": [message], "timeoutMillis": millis }))
    }

    /// Starts a push consumer, alone in `group`, that answers each request in `topic` with
    /// `prefix` and the request's body. Returns once it has all the topic's queues.
    pub fn respond(&self, topic: &str, group: &str, prefix: &str) -> Result<Responder> {
        let call = json!({ "op": "respond", "topic": topic, "group": group, "text": prefix });
        let mut program = self.program()?;
        program.call::<()>(&self.with_settings(call))?;
        Ok(Responder { java: self.clone(), program })
    }

    /// Starts a push consumer. It takes its share of the queues a moment later.
    pub fn join(&self, joining: &Joining) -> Result<Member> {
        Member::join(self, joining)
    }

    /// The command that runs a class of `xtask/java` on this name server, with `home` as the only
    /// folder that it writes to.
    pub fn command(&self, home: &Path, class: &str) -> Result<Command> {
        // Without one, RocketMQ asks an outside host.
        ensure!(!self.name_server.trim().is_empty(), "the name server address is empty");
        let jvm = Jvm::prepare(self.server.into())?;
        let mut command = jvm.command(home, &self.name_server, "OFF")?;
        command.arg(format!("-javaagent:{}", jvm.jar.display()));
        command.args(QUICK_START).args(["-Xms64m", "-Xmx1g"]);
        command.args(self.certificates.iter().flat_map(Certificates::client_flags)).arg(class);
        Ok(command)
    }

    /// Decodes the body of a trace message with Apache's `TraceDataEncoder`, which skips kinds of
    /// record that it does not know: 4.9 has no `Recall`.
    pub fn decode_trace(&self, body: &[u8]) -> Result<Vec<TraceRecord>> {
        self.call(json!({ "op": "trace", "text": str::from_utf8(body)? }))
    }

    /// A producer group's connections to every broker, slaves too.
    pub fn producer_connections(&self, group: &str) -> Result<Vec<Connection>> {
        self.call(json!({ "op": "connections", "group": group }))
    }

    /// A consumer group's connections to every broker, slaves too.
    pub fn consumer_connections(&self, group: &str) -> Result<Vec<Connection>> {
        self.call(json!({ "op": "connections", "group": group, "consumers": true }))
    }

    fn messages(&self, call: Value) -> Result<Vec<Received>> {
        let mut messages: Vec<Received> = self.call(call)?;
        messages
            .sort_by(|a, b| (&a.broker, a.queue, a.offset).cmp(&(&b.broker, b.queue, b.offset)));
        Ok(messages)
    }

    fn one<T: DeserializeOwned>(&self, call: Value) -> Result<T> {
        self.call(call)?.pop().context("the Java client gave no answer")
    }

    fn call<T: DeserializeOwned>(&self, call: Value) -> Result<Vec<T>> {
        self.call_on(self.program()?, call)
    }

    fn call_on<T: DeserializeOwned>(&self, mut program: Program, call: Value) -> Result<Vec<T>> {
        let items = program.call(&self.with_settings(call))?;
        self.idle().push(program);
        Ok(items)
    }

    fn with_settings(&self, mut call: Value) -> Value {
        call["nameServer"] = json!(self.name_server);
        call["namespace"] = json!(self.namespace);
        if let Some((access_key, secret_key)) = &self.keys {
            call["accessKey"] = json!(access_key);
            call["secretKey"] = json!(secret_key);
        }
        call
    }

    fn program(&self) -> Result<Program> {
        // Without one, RocketMQ asks an outside host.
        ensure!(!self.name_server.trim().is_empty(), "the name server address is empty");
        let idle = self.idle().pop();
        idle.map_or_else(|| Program::start(self), Ok)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Program>> {
        self.idle.lock().expect("pushing and popping do not panic")
    }
}

/// A Java consumer that answers requests until it is stopped or dropped.
#[derive(Debug)]
#[must_use = "dropping it ends the consumer"]
pub struct Responder {
    java: Java,
    program: Program,
}

impl Responder {
    /// Shuts down and returns the requests that it answered. Fails if a reply was refused.
    pub fn stop(self) -> Result<Vec<Received>> {
        self.java.call_on(self.program, json!({ "op": "answered" }))
    }
}
