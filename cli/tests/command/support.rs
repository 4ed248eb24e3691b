use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::ops::Deref;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use rktmq_consumer::{Consumer, Filter};
use rktmq_producer::{Client, Message, Producer, ProducerBuilder};
use rktmq_testkit::{Builder, Cluster};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use serde_json::Value;
use tokio::runtime::Runtime;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// A testkit cluster on a thread of its own, with the topic `orders`.
pub(crate) struct Site {
    cluster: Cluster,
    runtime: Runtime,
}

impl Site {
    /// One broker with one queue, so that messages have one order.
    pub(crate) fn new() -> Self {
        Self::with(Cluster::builder().brokers(1))
    }

    pub(crate) fn with(builder: Builder) -> Self {
        let runtime = Runtime::new().unwrap();
        Self { cluster: runtime.block_on(builder.topic("orders", 1).start()).unwrap(), runtime }
    }

    pub(crate) fn rktmq(&self, words: &str) -> Rktmq {
        rktmq(words).env("NAMESRV_ADDR", self.name_server())
    }

    pub(crate) fn produce(&self, message: Message) {
        self.produce_with(|builder| builder, message);
    }

    pub(crate) fn produce_with(
        &self,
        adjust: impl FnOnce(ProducerBuilder) -> ProducerBuilder,
        message: Message,
    ) {
        self.runtime.block_on(async {
            let client = Client::connect(self.name_server()).await.unwrap();
            let producer = adjust(Producer::builder(&client, "test")).build().await.unwrap();
            producer.send(message).await.unwrap();
        });
    }

    /// Has a group give up the next message of `orders`.
    pub(crate) fn dead_letter(&self, group: &str) {
        dead_letter(self.name_server(), group, "orders", 1);
    }

    /// Starts a broadcasting member that reads `orders`.
    pub(crate) fn broadcast(&self, group: &str) -> Consumer {
        self.runtime.block_on(async {
            let client = Client::connect(self.name_server()).await.unwrap();
            let builder = Consumer::builder(&client, group).subscribe("orders", Filter::all());
            builder.broadcast(rktmq_consumer::MemoryOffsets::default()).build().await.unwrap()
        })
    }

    pub(crate) fn bodies(&self) -> Vec<String> {
        let messages = self.messages("orders").into_iter();
        messages.map(|message| String::from_utf8(message.body.into()).unwrap()).collect()
    }
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

pub(crate) fn dead_letter(name_server: &str, group: &str, topic: &str, count: usize) {
    Runtime::new().unwrap().block_on(async {
        let client = Client::connect(name_server).await.unwrap();
        let consumer = Consumer::builder(&client, group).subscribe(topic, Filter::all());
        let consumer = consumer.build().await.unwrap();
        for _ in 0..count {
            consumer.recv().await.unwrap().dead_letter();
        }
        consumer.close().await.unwrap();
    });
}

pub(crate) struct Rktmq(Command);

/// The command, with nothing from this process's environment.
pub(crate) fn rktmq(words: &str) -> Rktmq {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rktmq"));
    command.args(words.split_whitespace()).env_clear();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Rktmq(command)
}

impl Rktmq {
    pub(crate) fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// One more argument, which may hold spaces.
    pub(crate) fn arg(mut self, argument: &str) -> Self {
        self.0.arg(argument);
        self
    }

    pub(crate) fn stdout_to(mut self, path: &str) -> Self {
        self.0.stdout(File::create(path).unwrap());
        self
    }

    /// Runs it with a terminal as its input, on which this has been typed.
    pub(crate) fn answer(mut self, typed: &str) -> Ended {
        let (mut ours, theirs) = terminal();
        ours.write_all(typed.as_bytes()).unwrap();
        self.0.stdin(theirs);
        self.spawn().wait()
    }

    /// What it shows on a terminal.
    pub(crate) fn shows(mut self) -> String {
        let (ours, theirs) = terminal();
        self.0.stdout(theirs);
        self.spawn().wait().exits(0);
        BufReader::new(ours).lines().next().unwrap().unwrap()
    }

    pub(crate) fn account(self, access_key: &str, secret_key: &str) -> Self {
        self.env("RKTMQ_ACCESS_KEY", access_key).env("RKTMQ_SECRET_KEY", secret_key)
    }

    pub(crate) fn run(self) -> Ended {
        self.feed("")
    }

    pub(crate) fn feed(self, input: impl Into<Vec<u8>>) -> Ended {
        let mut running = self.spawn();
        let (mut stdin, input) = (running.child.stdin.take().unwrap(), input.into());
        thread::spawn(move || stdin.write_all(&input));
        running.wait()
    }

    pub(crate) fn spawn(mut self) -> Running {
        let mut child = self.0.spawn().unwrap();
        Running { stderr: lines_of(child.stderr.take().unwrap()), stdout: None, child }
    }
}

/// The two ends of a pseudo-terminal.
fn terminal() -> (File, File) {
    let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    unlockpt(&ours).unwrap();
    let path = ptsname(&ours, Vec::new()).unwrap().into_string().unwrap();
    (ours.into(), File::options().read(true).write(true).open(path).unwrap())
}

/// Standard output stays unread until a test asks for it.
pub(crate) struct Running {
    pub(crate) child: Child,
    stdout: Option<Receiver<String>>,
    stderr: Receiver<String>,
}

impl Running {
    pub(crate) fn write(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub(crate) fn row(&mut self) -> Value {
        let lines = self.stdout.get_or_insert_with(|| lines_of(self.child.stdout.take().unwrap()));
        serde_json::from_str(&lines.recv_timeout(PATIENCE).unwrap()).unwrap()
    }

    pub(crate) fn note(&mut self) -> String {
        self.stderr.recv_timeout(PATIENCE).unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Leaves standard input open.
    pub(crate) fn wait(mut self) -> Ended {
        let stdout = self.stdout.take().or_else(|| self.child.stdout.take().map(lines_of));
        until(|| self.child.try_wait().unwrap().is_some());
        Ended {
            status: self.child.try_wait().unwrap().and_then(|status| status.code()).unwrap_or(-1),
            stdout: stdout.into_iter().flatten().collect(),
            stderr: self.stderr.iter().collect(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ended {
    #[track_caller]
    pub(crate) fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{:.2000}\n{:.2000}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in: {}", self.stderr);
        self
    }

    pub(crate) fn rows(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// One field of every row, as text.
    pub(crate) fn column(&self, name: &str) -> Vec<String> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        self.rows().iter().map(|row| text(&row[name])).collect()
    }

    /// The rows of `read` without `meta`, sorted.
    pub(crate) fn contents(&self) -> Vec<String> {
        let mut rows = self.rows();
        rows.iter_mut().for_each(|row| drop(row.as_object_mut().unwrap().remove("meta")));
        let mut rows: Vec<String> = rows.iter().map(Value::to_string).collect();
        rows.sort();
        rows
    }

    /// The kinds of `doctor`'s warnings and faults, without repeats.
    pub(crate) fn problems(&self) -> Vec<String> {
        let mut kinds = self.column("kind");
        kinds.retain(|kind| kind != "healthy" && kind != "proxy");
        kinds.dedup();
        kinds
    }
}

/// Starts `rktmq dev`, and gives its address.
pub(crate) fn dev() -> (Running, String) {
    let mut dev = rktmq("dev --port 0 --output json").spawn();
    let address = dev.note().trim().strip_prefix("NAMESRV_ADDR=").unwrap().to_owned();
    (dev, address)
}

#[track_caller]
pub(crate) fn until(mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < PATIENCE, "it did not happen");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Each with its ending.
fn lines_of(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        let (mut pipe, mut line) = (BufReader::new(pipe), String::new());
        while pipe.read_line(&mut line).unwrap() > 0 {
            let _ = sender.send(std::mem::take(&mut line));
        }
    });
    lines
}
