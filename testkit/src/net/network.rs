//! Listeners, pipes and connections, and the faults that act on them.

use std::future::{pending, poll_fn};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::task::Poll;
use std::time::Duration;

use futures_util::{FutureExt, SinkExt, StreamExt};
use rktmq_protocol::{Frame, ResponseCode};
use rktmq_remoting::{Address, Codec, Stream, Tcp, Transport, async_trait};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::codec::{FramedRead, FramedWrite};

use super::tamper::{damage_record, keep_records};
use crate::handlers::is_send;
use crate::state::{Ending, Fault, Link, Peer, Refusal, Role, Shared};

/// The proxy discards an answer while this much is waiting to be written to its connection.
const PROXY_BACKLOG_BYTES: usize = 64 << 10;
/// About what the rest of an answer's header adds to that.
const HEADER_BYTES: usize = 400;
/// What a pipe holds in each direction before its writer has to wait, like a socket's buffers.
const PIPE_BYTES: usize = 64 << 10;
/// A broker closes a group member's connection this long after its last heartbeat, however busy.
const HEARTBEAT_EXPIRY: Duration = Duration::from_secs(120);

#[async_trait]
impl Transport for Shared {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        if !self.lock().settings.in_memory {
            return Tcp.connect(address).await;
        }
        let socket = address.ip().map(|ip| SocketAddr::new(ip, address.port()));
        let node = self.lock().nodes.iter().position(|n| n.running && Some(n.socket) == socket);
        let node = node.ok_or(io::ErrorKind::ConnectionRefused)?;
        let (client, server) = tokio::io::duplex(PIPE_BYTES);
        self.accept(node, server, (Ipv4Addr::LOCALHOST, 50_000).into());
        Ok(Box::new(client))
    }
}

impl Shared {
    pub(crate) fn listen(&self, node: usize) -> io::Result<()> {
        let mut world = self.lock();
        if !world.settings.in_memory {
            let _context = world.runtime.enter();
            let listener = std::net::TcpListener::bind(world.nodes[node].socket)?;
            listener.set_nonblocking(true)?;
            world.nodes[node].socket = listener.local_addr()?;
            world.nodes[node].listener = Some(TcpListener::from_std(listener)?);
        }
        world.nodes[node].running = true;
        world.spawn(node, self.clone().accept_sockets(node));
        Ok(())
    }

    /// The listener stays in the node, so that stopping frees the port at once.
    async fn accept_sockets(self, node: usize) {
        while let Some(accepted) = poll_fn(|context| match &self.lock().nodes[node].listener {
            Some(listener) => listener.poll_accept(context).map(Some),
            None => Poll::Ready(None),
        })
        .await
        {
            match accepted.and_then(|socket| socket.0.set_nodelay(true).map(|()| socket)) {
                Ok((socket, address)) => self.accept(node, socket, address),
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
    }

    fn accept(&self, node: usize, stream: impl Stream + 'static, address: SocketAddr) {
        let (outbox, frames) = mpsc::unbounded_channel();
        let link = Link {
            outbox,
            client_id: String::new(),
            last_heartbeat: Instant::now(),
            producers: Default::default(),
            pending: Default::default(),
        };
        let (shared, mut world) = (self.clone(), self.lock());
        if !world.nodes[node].running {
            return;
        }
        let peer = Peer { node, link: world.next_number(), address };
        world.nodes[node].links.insert(peer.link, link);
        world.nodes[node].accepted += 1;
        world.spawn(node, async move {
            let (reader, writer) = tokio::io::split(stream);
            tokio::select! {
                biased;
                () = shared.write(node, writer, frames) => {}
                _ = shared.read(peer, reader) => {}
            }
            shared.lock().nodes[node].close(peer.link);
        });
    }

    async fn thawed(&self, node: usize) {
        self.until(|world| (!world.nodes[node].frozen).then_some(())).await;
    }

    /// Ends when the link is dropped. After an error, what the client has sent is still served.
    async fn write(
        &self,
        node: usize,
        writer: impl AsyncWrite + Unpin,
        mut frames: mpsc::UnboundedReceiver<Frame>,
    ) {
        let mut writer = FramedWrite::new(writer, Codec);
        let is_proxy: bool = self.lock().nodes[node].role == Role::Proxy;
        let mut unflushed: usize = 0;
        while let Some(frame) = frames.recv().await {
            self.thawed(node).await;
            if !(is_proxy && frame.is_response() && unflushed > PROXY_BACKLOG_BYTES) {
                let ids: &str = frame.fields.get("msgId").unwrap_or_default();
                unflushed += HEADER_BYTES + ids.len() + frame.body.len();
                let _ = writer.feed(frame).await;
            }
            if frames.is_empty() {
                let _ = writer.flush().await;
                unflushed = 0;
            }
        }
    }

    async fn read(&self, peer: Peer, reader: impl AsyncRead + Unpin) -> Option<()> {
        let mut frames = FramedRead::new(reader, Codec);
        loop {
            let frame = timeout_at(self.expiry(peer), frames.next()).await;
            self.thawed(peer.node).await;
            let frame = frame.ok()??.ok()?;
            if self.lock().link(peer).is_none() {
                // The writer ends the connection, once earlier answers are out.
                return pending().await;
            }
            if frame.is_response() {
                if let Some(waiter) = self.lock().link(peer)?.pending.remove(&frame.opaque) {
                    let _ = waiter.send(frame);
                }
                continue;
            }
            let fault = self.fault_for(peer.node, &frame).unwrap_or_else(Fault::none);
            let stop_reading = fault.ending == Ending::StopReading;
            // Requests are served in the order they came, up to their first wait.
            let mut work = Box::pin(self.clone().serve(peer, frame, fault));
            if work.as_mut().now_or_never().is_none() {
                self.lock().spawn(peer.node, work);
            }
            if stop_reading {
                return pending().await;
            }
        }
    }

    fn expiry(&self, peer: Peer) -> Instant {
        let mut world = self.lock();
        let idle = Instant::now() + world.settings.idle_timeout.min(Duration::from_secs(1 << 30));
        let is_consumer = !world.nodes[peer.node].membership.groups_of(peer.link).is_empty();
        let member = world.link(peer).filter(|link| is_consumer || !link.producers.is_empty());
        member.map_or(idle, |link| idle.min(link.last_heartbeat + HEARTBEAT_EXPIRY))
    }

    fn fault_for(&self, node: usize, request: &Frame) -> Option<Fault> {
        let mut world = self.lock();
        if world.settings.retention.is_none() {
            world.nodes[node].requests.push(request.clone());
        }
        let (node, code) = (&mut world.nodes[node], request.request_code());
        let queued = node.faults.iter().position(|(c, _)| c.map_or(is_send(code), |c| c == code));
        if let Some(index) = queued {
            return node.faults.remove(index).map(|(_, fault)| fault);
        }
        let script = node.script.clone()?;
        // The script may use the cluster.
        drop(world);
        script.lock().ok()?(request)
    }

    async fn serve(self, peer: Peer, request: Frame, fault: Fault) {
        self.pause(peer.node, fault.wait_before).await;
        let answer = if fault.handled { self.answer(peer, &request).await } else { None };
        self.pause(peer.node, fault.wait_after).await;
        let response = match (fault.ending, answer) {
            (Ending::Answer, answer) => answer,
            (Ending::Error(code, remark), Some(answer)) => {
                Some(Frame { code: code.0, remark, ..answer })
            }
            (Ending::Error(code, remark), None) => Some(Refusal(code, remark).answering(&request)),
            (Ending::Body(body), _) => {
                Some(Frame { body, ..request.response(ResponseCode::SUCCESS, &()) })
            }
            (Ending::Frame(frame), _) => Some(Frame { opaque: request.opaque, ..*frame }),
            (Ending::Short(count), answer) => answer.map(|answer| keep_records(answer, count)),
            (Ending::Damage(index), answer) => answer.map(|answer| damage_record(answer, index)),
            (Ending::Hang | Ending::StopReading, _) => None,
            (Ending::Disconnect, _) => {
                self.lock().nodes[peer.node].close(peer.link);
                None
            }
        };
        if let Some(response) = response.filter(|_| !request.is_oneway()) {
            self.lock().nodes[peer.node].write(peer.link, response);
        }
    }

    async fn pause(&self, node: usize, wait: Duration) {
        if !wait.is_zero() {
            sleep(wait).await;
            self.thawed(node).await;
        }
    }
}
