//! A network path with a bandwidth and a round trip.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use rktmq_remoting::{Address, Stream, Transport, async_trait};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

/// Connections take turns in packets of this much of the link's time. The link also queues this
/// much ahead, so that it does not idle while a timer is rounded up to a millisecond.
const TURN: Duration = Duration::from_millis(5);
const MAX_PACKET_BYTES: usize = 64 << 10;

/// A [`Transport`] whose connections all share one slow path, as those of one machine do.
/// It works over sockets and, under paused time, over a cluster in memory. Clones share the path.
///
/// ```
/// # use std::time::Duration;
/// # use rktmq_testkit::{Cluster, SlowLink};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let cluster = Cluster::builder().in_memory().start().await?;
/// // Give this to the client in place of `cluster.transport()`.
/// let link = SlowLink::new(cluster.transport(), 1_000_000, Duration::from_millis(40));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SlowLink {
    inner: Arc<dyn Transport>,
    round_trip: Duration,
    buffer: usize,
    up: Direction,
    down: Direction,
}

#[derive(Clone)]
struct Direction(Arc<Mutex<Wire>>);

struct Wire {
    bytes_per_second: u64,
    /// When the last packet that it has accepted will have left.
    free_at: Instant,
    carried: u64,
}

impl SlowLink {
    /// Carries `bytes_per_second` in each direction, at least 1. Connecting takes one round trip.
    pub fn new(inner: impl Transport, bytes_per_second: u64, round_trip: Duration) -> Self {
        let (up, down) = (Direction::new(bytes_per_second), Direction::new(bytes_per_second));
        Self { inner: Arc::new(inner), round_trip, buffer: 64 << 10, up, down }
    }

    /// How much a connection accepts before its writer has to wait; 64 KiB by default. Linux
    /// lets a socket's buffer grow to 4 MiB, so a write can end long before its upload does.
    #[must_use]
    pub fn buffer(self, bytes: usize) -> Self {
        Self { buffer: bytes.max(1), ..self }
    }

    /// Changes the bandwidth, also for the connections that are open.
    pub fn set_bandwidth(&self, bytes_per_second: u64) {
        self.up.lock().bytes_per_second = bytes_per_second.max(1);
        self.down.lock().bytes_per_second = bytes_per_second.max(1);
    }

    /// How many bytes it has carried towards the servers.
    pub fn uploaded(&self) -> u64 {
        self.up.lock().carried
    }
}

#[async_trait]
impl Transport for SlowLink {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        sleep(self.round_trip).await;
        let (from_server, to_server) = tokio::io::split(self.inner.connect(address).await?);
        let (near, far) = tokio::io::duplex(self.buffer);
        let (from_client, to_client) = tokio::io::split(far);
        let (up, down, latency) = (self.up.clone(), self.down.clone(), self.round_trip / 2);
        tokio::spawn(async move {
            // As with TCP, what the client wrote before it closed still arrives. So the
            // connection ends only when the server has closed it.
            let upload = async {
                up.carry(from_client, to_server, latency).await;
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = upload => {}
                () = down.carry(from_server, to_client, latency) => {}
            }
        });
        Ok(Box::new(near))
    }
}

impl Direction {
    fn new(bytes_per_second: u64) -> Self {
        let bytes_per_second = bytes_per_second.max(1);
        Self(Arc::new(Mutex::new(Wire { bytes_per_second, free_at: Instant::now(), carried: 0 })))
    }

    fn lock(&self) -> MutexGuard<'_, Wire> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Passes one connection's bytes on until its source ends.
    async fn carry(
        &self,
        mut source: impl AsyncRead + Unpin,
        mut sink: impl AsyncWrite + Unpin,
        latency: Duration,
    ) {
        // TCP's window: enough to fill the path, and no more when the far end stops reading.
        let window = self.lock().bytes_in(2 * latency).min(1 << 28) + 2 * MAX_PACKET_BYTES;
        let window = &Semaphore::new(window);
        let (packets, mut arrivals) = mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
        let transmit = async move {
            let mut buffer = vec![0; MAX_PACKET_BYTES];
            loop {
                let size = self.lock().bytes_in(TURN).clamp(1, MAX_PACKET_BYTES);
                let Ok(count @ 1..) = source.read(&mut buffer[..size]).await else { return };
                let Ok(room) = window.acquire_many(count as u32).await else { return };
                room.forget();
                let departure = self.lock().reserve(count);
                let _ = packets.send((departure + latency, buffer[..count].to_vec()));
                if departure > Instant::now() + TURN {
                    sleep_until(departure - TURN).await;
                }
            }
        };
        let deliver = async {
            while let Some((arrival, packet)) = arrivals.recv().await {
                sleep_until(arrival).await;
                // A peer that has gone loses the bytes; the other direction notices its end.
                let _ = sink.write_all(&packet).await;
                let _ = sink.flush().await;
                window.add_permits(packet.len());
            }
            let _ = sink.shutdown().await;
        };
        tokio::join!(biased; transmit, deliver);
    }
}

impl Wire {
    fn bytes_in(&self, time: Duration) -> usize {
        (self.bytes_per_second as f64 * time.as_secs_f64()) as usize
    }

    /// Queues a packet, and returns when its last byte leaves.
    fn reserve(&mut self, bytes: usize) -> Instant {
        let time = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        self.free_at = self.free_at.max(Instant::now()) + time;
        self.carried += bytes as u64;
        self.free_at
    }
}

impl fmt::Debug for SlowLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlowLink")
            .field("bytes_per_second", &self.up.lock().bytes_per_second)
            .field("round_trip", &self.round_trip)
            .finish_non_exhaustive()
    }
}
