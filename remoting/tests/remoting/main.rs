//! Connections and the pool, against a server that each test plays by hand over pipes.

mod addresses;
mod calls;
mod endings;
#[cfg(feature = "tls")]
mod tls;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use rktmq_remoting::protocol::{Frame, RequestCode, ResponseCode};
use rktmq_remoting::{Address, Codec, Error, ErrorKind, Handler, Pool, Stream, Transport};
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tokio_util::codec::Framed;

const PIPE_BYTES: usize = 4096;

/// The server's end of a connection.
type Peer = Framed<DuplexStream, Codec>;
/// A dial that waits for its stream. Dropping it refuses the connection.
type Dial = oneshot::Sender<Box<dyn Stream>>;

struct Dialer(mpsc::UnboundedSender<Dial>);

#[rktmq_remoting::async_trait]
impl Transport for Dialer {
    async fn connect(&self, _: &Address) -> io::Result<Box<dyn Stream>> {
        let (dial, stream) = oneshot::channel();
        let _ = self.0.send(dial);
        stream.await.map_err(|_| io::ErrorKind::ConnectionRefused.into())
    }
}

struct Rig {
    pool: Pool,
    dials: mpsc::UnboundedReceiver<Dial>,
}

impl Rig {
    fn new(handler: impl Handler) -> Self {
        let (dialer, dials) = mpsc::unbounded_channel();
        Self { pool: Pool::new(Arc::new(Dialer(dialer)), Arc::new(handler), secs(3)), dials }
    }

    fn call(&self, frame: Frame, seconds: u64) -> impl Future<Output = Answer> + use<> {
        self.pool.call(&server(), frame, Instant::now() + secs(seconds))
    }

    async fn dial(&mut self) -> Dial {
        tokio::time::timeout(secs(1), self.dials.recv()).await.expect("a dial").unwrap()
    }

    async fn accept(&mut self) -> Peer {
        let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
        assert!(self.dial().await.send(Box::new(theirs)).is_ok());
        Framed::new(ours, Codec)
    }

    /// Checks that a call dials anew and is answered.
    async fn connect(&mut self) -> Peer {
        let call = self.call(request("hello"), 1);
        let mut peer = self.accept().await;
        echo_next(&mut peer).await;
        assert_eq!(call.await.unwrap().body, "hello");
        peer
    }
}

type Answer = Result<Frame, Error>;

fn server() -> Address {
    Address::new("mq.test", 10911)
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn request(body: impl Into<bytes::Bytes>) -> Frame {
    Frame { body: body.into(), ..Frame::new(RequestCode::SEND_MESSAGE) }
}

/// More than a pipe holds, and more than is copied for a write.
fn large_request() -> Frame {
    request(vec![7; 100_000])
}

fn echo(request: &Frame) -> Frame {
    Frame { body: request.body.clone(), ..request.response(ResponseCode::SUCCESS, &()) }
}

async fn read(peer: &mut Peer) -> Frame {
    peer.next().await.expect("an open connection").unwrap()
}

async fn echo_next(peer: &mut Peer) -> Frame {
    let request = read(peer).await;
    peer.send(echo(&request)).await.unwrap();
    request
}

/// The kind of a failure, and whether the server may have got the request.
fn failure(answer: Answer) -> (ErrorKind, bool) {
    let Err(error) = answer else { panic!("the call was answered") };
    assert!(error.to_string().contains("mq.test:10911"), "{error}");
    (error.kind(), error.maybe_sent())
}

/// Lets every task run until it waits.
async fn settle() {
    sleep(Duration::from_millis(1)).await;
}

fn tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}
