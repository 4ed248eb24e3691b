//! Everything that goes wrong: with dials, single requests, whole servers and routes.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use rktmq_producer::{Address, ResponseCode as Code, Stream, Transport, async_trait};
use rktmq_testkit::{Broker, Cluster, Fault, RequestCode, Server, SlowLink};
use tokio::time::sleep;
use tokio_util::io::InspectReader;

use super::book::Book;
use super::{TOPICS, Trouble, pick};
use crate::rig::{TOPIC, ms};

type Draw = fn(&mut Rng) -> Fault;

const REQUEST_FAULTS: [(&str, Draw); 19] = [
    ("busy", |_| Fault::busy()),
    ("go away", |_| Fault::go_away()),
    ("illegal", |_| Fault::error(Code::MESSAGE_ILLEGAL, "")),
    ("not available", |_| Fault::error(Code::SERVICE_NOT_AVAILABLE, "")),
    ("no such topic", |_| Fault::error(Code::TOPIC_NOT_EXIST, "")),
    ("denied", |_| Fault::error(Code::NO_PERMISSION, "")),
    ("system error", |_| Fault::error(Code::SYSTEM_ERROR, "")),
    ("store, system error", |_| Fault::error(Code::SYSTEM_ERROR, "").after_storing()),
    ("store, unknown code", |_| Fault::error(Code(7777), "").after_storing()),
    ("weak durability", |rng| Fault::error(Code(rng.i32(10..=12)), "").after_storing()),
    ("store, broken answer", |_| Fault::body("?").after_storing()),
    ("hang", |_| Fault::hang()),
    ("store, hang", |_| Fault::hang().after_storing()),
    ("stop reading", |_| Fault::stop_reading()),
    ("disconnect", |rng| Fault::disconnect().after(ms(rng.u64(..50)))),
    ("store, disconnect", |_| Fault::disconnect().after_storing()),
    ("slow answer", |rng| Fault::delay(ms(rng.u64(..6000)))),
    ("reorder", |rng| Fault::reorder(ms(rng.u64(..100)))),
    ("late store", |rng| Fault::reorder(ms(rng.u64(..12_000)))),
];

/// Gets a broker, and a name server or the proxy in its place.
type Strike = fn(&Broker, &Server, &mut Rng);

const OUTAGES: [(&str, Strike); 12] = [
    ("broker stop", |broker, _, _| broker.stop()),
    ("broker stop, still in routes", |broker, _, _| {
        broker.stop();
        broker.register();
    }),
    ("broker restart", |broker, _, _| broker.restart().unwrap()),
    ("broker freeze", |broker, _, _| broker.freeze()),
    ("broker thaw", |broker, _, _| broker.thaw()),
    ("connections closed", |broker, _, _| broker.disconnect()),
    ("broker out of routes", |broker, _, _| broker.unregister()),
    ("leader lost in a batch", |broker, _, rng| broker.lose_leadership_in_batch(rng.usize(..4))),
    ("wrong address", |broker, _, _| broker.advertise("127.0.0.1:1")),
    ("name server stop", |_, name_server, _| name_server.stop()),
    ("name server restart", |_, name_server, _| name_server.restart().unwrap()),
    ("name server freeze", |_, name_server, _| name_server.freeze()),
];

/// What an operator does on purpose. Keys follow these.
const TOPIC_CHANGES: [(&str, Strike); 2] = [
    ("queue count changed", |broker, _, rng| broker.create_topic(TOPIC, rng.u32(1..8))),
    ("queues read-only", |broker, _, _| broker.set_read_only(TOPIC, true)),
];

pub(super) fn kinds() -> Vec<&'static str> {
    let strikes = OUTAGES.iter().chain(&TOPIC_CHANGES).map(|strike| strike.0);
    REQUEST_FAULTS.iter().map(|f| f.0).chain(strikes).chain(["slow dial", "slow link"]).collect()
}

/// The cluster's transport, often over a slow link, with slow dials and a count of its streams.
#[derive(Clone)]
pub(super) struct Network {
    inner: Arc<dyn Transport>,
    book: Book,
    rng: Arc<Mutex<Rng>>,
    has_slow_dials: Arc<AtomicBool>,
    /// Each stream holds a weak reference.
    streams: Arc<()>,
}

impl Network {
    pub(super) fn new(cluster: &Cluster, book: &Book, mut rng: Rng) -> Self {
        let mut inner: Arc<dyn Transport> = Arc::new(cluster.transport());
        if book.settings().trouble == Trouble::Slowness || rng.u8(..4) == 0 {
            let bandwidth = pick(&mut rng, &[100_000, 100_000, 1_000_000, 50_000_000]);
            let round_trip = ms(pick(&mut rng, &[2, 40, 200]));
            let link = SlowLink::new(cluster.transport(), bandwidth, round_trip);
            inner = Arc::new(link.buffer(pick(&mut rng, &[64 << 10, 4 << 20])));
            book.saw("slow link");
        }
        let (has_slow_dials, streams) = Default::default();
        Self { inner, book: book.clone(), rng: Arc::new(Mutex::new(rng)), has_slow_dials, streams }
    }

    pub(super) fn start_faults(&self) {
        self.has_slow_dials.store(true, Relaxed);
    }

    pub(super) fn open_streams(&self) -> usize {
        Arc::weak_count(&self.streams)
    }
}

#[async_trait]
impl Transport for Network {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let draw = |rng: &mut Rng| (rng.u8(..12) == 0).then(|| ms(rng.u64(..5000)));
        let wait = draw(&mut self.rng.lock().unwrap());
        if let Some(wait) = wait.filter(|_| self.has_slow_dials.load(Relaxed)) {
            self.book.saw("slow dial");
            sleep(wait).await;
        }
        let (stream, count) = (self.inner.connect(address).await?, Arc::downgrade(&self.streams));
        Ok(Box::new(InspectReader::new(stream, move |_| _ = &count)))
    }
}

pub(super) async fn run(cluster: &Cluster, book: &Book, mut rng: Rng) {
    let trouble = book.settings().trouble;
    if trouble == Trouble::Slowness {
        for server in servers(cluster) {
            // A broker that takes 3 s counts as silent, and its messages go to another.
            let (latency, mut rng) = (pick(&mut rng, &[0, 40, 600, 2000]), rng.fork());
            server.script_sends(move |_| Some(Fault::reorder(ms(rng.u64(latency / 2..=latency)))));
        }
        return std::future::pending().await;
    }
    let mut strikes = OUTAGES.to_vec();
    if trouble == Trouble::Anything {
        strikes.extend(TOPIC_CHANGES);
    }
    for server in servers(cluster) {
        let (book, mut rng) = (book.clone(), rng.fork());
        let (percent, latency) = (pick(&mut rng, &[0, 5, 20, 60]), pick(&mut rng, &[0, 2, 30]));
        server.script(move |request| {
            match request.request_code() {
                RequestCode::SEND_MESSAGE | RequestCode::SEND_MESSAGE_V2 => {}
                RequestCode::GET_MAX_OFFSET => {
                    book.note_answer();
                    return None;
                }
                _ => return None,
            }
            if rng.u8(..100) >= percent {
                return Some(Fault::reorder(ms(rng.u64(..=latency))));
            }
            let (kind, draw) = pick(&mut rng, &REQUEST_FAULTS);
            book.saw(kind);
            book.note_answer();
            if matches!(kind, "illegal" | "weak durability") {
                book.note_repeat();
            }
            Some(draw(&mut rng))
        });
    }
    let calm = pick(&mut rng, &[500, 3000, 10_000]);
    loop {
        if rng.u8(..3) == 0 {
            mend(cluster);
        } else {
            let (kind, strike) = pick(&mut rng, &strikes);
            let name_server = (*pick(&mut rng, &cluster.name_servers())).clone();
            let name_server = cluster.proxy().unwrap_or(name_server);
            strike(&pick(&mut rng, &cluster.brokers()), &name_server, &mut rng);
            book.saw(kind);
        }
        sleep(ms(rng.u64(..calm))).await;
    }
}

pub(super) fn heal(cluster: &Cluster, network: &Network) {
    network.has_slow_dials.store(false, Relaxed);
    for server in servers(cluster) {
        server.clear_faults();
        let book = network.book.clone();
        server.script(move |request| {
            if request.request_code() == RequestCode::GET_MAX_OFFSET {
                book.note_answer();
            }
            None
        });
    }
    mend(cluster);
    TOPICS.iter().for_each(|topic| cluster.create_topic(topic, 4));
}

pub(super) fn thaw(cluster: &Cluster) {
    servers(cluster).iter().for_each(Server::thaw);
}

fn mend(cluster: &Cluster) {
    thaw(cluster);
    for server in servers(cluster).iter().filter(|server| !server.is_running()) {
        server.restart().unwrap();
    }
    for broker in cluster.brokers() {
        broker.advertise(&broker.address().to_string());
        broker.set_read_only(TOPIC, false);
    }
}

fn servers(cluster: &Cluster) -> Vec<Server> {
    let name_servers = cluster.name_servers().into_iter().map(|server| (*server).clone());
    let brokers = cluster.brokers().into_iter().map(|server| (*server).clone());
    name_servers.chain(brokers).chain(cluster.proxy()).collect()
}
