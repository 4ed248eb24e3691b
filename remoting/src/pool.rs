//! Shared connections, for requests that any task may make. Each has a task that polls it.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use rktmq_protocol::{Frame, RequestCode, ResponseCode};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::{Address, Connection, Error, ErrorKind, Event, Transport};

/// The pool's owner, as its connections see it. `()` ignores everything.
///
/// The methods run on a connection's task: they must hand work on, and never wait.
pub trait Handler: Send + Sync + 'static {
    /// Takes a request from a server.
    fn request(&self, _request: ServerRequest) {}

    /// Hears that a stream to this server has ended.
    fn closed(&self, _server: &Address) {}
}

impl Handler for () {}

/// A request from a server. It may be answered later, from any task, or not at all.
#[derive(Debug)]
#[non_exhaustive]
pub struct ServerRequest {
    /// The server.
    pub from: Address,
    /// The request.
    pub frame: Frame,
    connection: mpsc::WeakUnboundedSender<Command>,
}

impl ServerRequest {
    /// Sends a [response](Frame::response), unless the request is one-way.
    pub fn respond(&self, response: Frame) {
        if let Some(connection) = self.connection.upgrade().filter(|_| !self.frame.is_oneway()) {
            let _ = connection.send(Command::Respond(response));
        }
    }
}

/// One [`Connection`] to each of any number of servers. Dropping the pool closes them.
pub struct Pool {
    transport: Arc<dyn Transport>,
    handler: Arc<dyn Handler>,
    connect_timeout: Duration,
    runtime: Handle,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    connections: BTreeMap<Address, mpsc::UnboundedSender<Command>>,
    tasks: JoinSet<()>,
    closed: bool,
}

type Reply = oneshot::Sender<Result<Frame, Error>>;

enum Command {
    Call(Call),
    Respond(Frame),
}

struct Call {
    frame: Frame,
    deadline: Instant,
    reply: Reply,
}

impl Pool {
    /// A pool whose connections run on the current tokio runtime, which must exist.
    pub fn new(
        transport: Arc<dyn Transport>,
        handler: Arc<dyn Handler>,
        connect_timeout: Duration,
    ) -> Self {
        let (runtime, state) = (Handle::current(), Arc::default());
        Self { transport, handler, connect_timeout, runtime, state }
    }

    /// Sends a request under a new opaque, and returns its response, whatever the code.
    /// For a [one-way](Frame::oneway) request that is an empty success, once it is written.
    ///
    /// The deadline covers dialling, writing and reading. The request is queued by this call,
    /// in call order, and goes out whole even if the future is dropped. The queue has no bound
    /// but the deadlines, so callers limit what they have in flight.
    pub fn call(
        &self,
        address: &Address,
        frame: Frame,
        deadline: Instant,
    ) -> impl Future<Output = Result<Frame, Error>> + Send + use<> {
        let (reply, response) = oneshot::channel();
        self.queue(address, Call { frame, deadline, reply });
        let address = address.clone();
        async move {
            // Only a task that was ended from outside leaves a call unanswered.
            response.await.unwrap_or_else(|_| Err(closed(&address).after_writing()))
        }
    }

    /// Whether there is a stream to `address`, or a dial under way.
    pub fn is_open(&self, address: &Address) -> bool {
        lock(&self.state).connections.get(address).is_some_and(|task| !task.is_closed())
    }

    /// Closes the connection to `address` once its requests have ended.
    pub fn disconnect(&self, address: &Address) {
        lock(&self.state).connections.remove(address);
    }

    /// Closes all connections now and waits for their tasks. Later calls fail.
    pub async fn close(&self) {
        let closed = State { closed: true, ..State::default() };
        let mut open = std::mem::replace(&mut *lock(&self.state), closed);
        open.tasks.shutdown().await;
    }

    fn queue(&self, address: &Address, call: Call) {
        let mut state = lock(&self.state);
        if state.closed {
            let _ = call.reply.send(Err(closed(address)));
            return;
        }
        if state.connections.get(address).is_none_or(|task| task.is_closed()) {
            self.spawn(address, &mut state);
        }
        let _ = state.connections[address].send(Command::Call(call));
    }

    fn spawn(&self, address: &Address, state: &mut State) {
        state.connections.retain(|_, task| !task.is_closed());
        while state.tasks.try_join_next().is_some() {}
        let _entered = self.runtime.enter();
        let (sender, commands) = mpsc::unbounded_channel();
        let transport = self.transport.clone();
        let mut task = Task {
            connection: Connection::new(transport, address.clone(), self.connect_timeout),
            handler: self.handler.clone(),
            pool: Arc::downgrade(&self.state),
            own_sender: sender.downgrade(),
            commands,
            disconnected: false,
            waiting: VecDeque::new(),
            timer: Box::pin(sleep_until(Instant::now())),
        };
        state.connections.insert(address.clone(), sender);
        state.tasks.spawn(poll_fn(move |cx| task.poll(cx)));
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}

/// Feeds one connection with calls. It ends when the connection has closed and no call waits.
struct Task {
    connection: Connection<Reply>,
    handler: Arc<dyn Handler>,
    pool: Weak<Mutex<State>>,
    own_sender: mpsc::WeakUnboundedSender<Command>,
    commands: mpsc::UnboundedReceiver<Command>,
    /// The pool has let go of this task, so no more calls will come.
    disconnected: bool,
    /// The calls that the connection is not ready for. These have certainly not been sent.
    waiting: VecDeque<Call>,
    /// Never later than the earliest deadline in `waiting`.
    timer: Pin<Box<Sleep>>,
}

impl Task {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_commands(cx);
        loop {
            self.expire_waiting(cx);
            self.send_waiting();
            let Poll::Ready(event) = self.connection.poll_event(cx) else { break };
            match event {
                Event::Ready => {}
                Event::ConnectFailed(error) => {
                    for call in self.waiting.drain(..) {
                        let _ = call.reply.send(Err(error.clone()));
                    }
                }
                Event::Response(reply, frame) => drop(reply.send(Ok(take(frame)))),
                Event::Written(reply) => {
                    let success = Frame::new(RequestCode(0)).response(ResponseCode::SUCCESS, &());
                    drop(reply.send(Ok(success)));
                }
                Event::Failed(reply, error) => drop(reply.send(Err(error))),
                Event::Request(frame) => {
                    let (frame, connection) = (take(frame), self.own_sender.clone());
                    let from = self.connection.address().clone();
                    self.handler.request(ServerRequest { from, frame, connection });
                }
                Event::Closed => self.handler.closed(self.connection.address()),
            }
        }
        if self.connection.is_closed() && self.try_end() { Poll::Ready(()) } else { Poll::Pending }
    }

    fn poll_commands(&mut self, cx: &mut Context<'_>) {
        let mut commands: Vec<Command> = Vec::new();
        while !self.disconnected
            && let Poll::Ready(count) = self.commands.poll_recv_many(cx, &mut commands, usize::MAX)
        {
            self.disconnected = count == 0;
        }
        for command in commands {
            match command {
                Command::Respond(response) => self.connection.respond(&response),
                Command::Call(call) => {
                    if self.waiting.is_empty() || call.deadline < self.timer.deadline() {
                        self.timer.as_mut().reset(call.deadline);
                    }
                    self.waiting.push_back(call);
                }
            }
        }
    }

    fn send_waiting(&mut self) {
        while let Some(call) = self.waiting.pop_front_if(|_| self.connection.ready()) {
            let sent = self.connection.send(call.reply, call.deadline, &call.frame);
            if let Err((reply, error)) = sent {
                let _ = reply.send(Err(error));
            }
        }
        if self.disconnected && self.waiting.is_empty() {
            self.connection.drain();
        }
    }

    fn expire_waiting(&mut self, cx: &mut Context<'_>) {
        while !self.waiting.is_empty() && self.timer.as_mut().poll(cx).is_ready() {
            let now = Instant::now();
            let connected = self.connection.is_connected();
            let kind = if connected { ErrorKind::Timeout } else { ErrorKind::Connect };
            for call in std::mem::take(&mut self.waiting) {
                if call.deadline > now {
                    self.waiting.push_back(call);
                } else {
                    let _ = call.reply.send(Err(Error::timed_out(kind, self.connection.address())));
                }
            }
            if let Some(next) = self.waiting.iter().map(|call| call.deadline).min() {
                self.timer.as_mut().reset(next);
            }
        }
    }

    /// Calls are queued under the pool's lock, so none can slip in between the check and the close.
    fn try_end(&mut self) -> bool {
        let Some(pool) = self.pool.upgrade() else { return true };
        let _queueing_stopped = lock(&pool);
        let is_idle = self.commands.is_empty();
        if is_idle {
            self.commands.close();
        }
        is_idle
    }
}

fn take(frame: &mut Frame) -> Frame {
    std::mem::replace(frame, Frame::new(RequestCode(0)))
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn closed(address: &Address) -> Error {
    Error::unsent(ErrorKind::Closed, address, io::Error::other("the client was closed"))
}
