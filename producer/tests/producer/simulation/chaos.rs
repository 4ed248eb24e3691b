//! Everything that goes wrong: with dials, single requests, whole servers and routes.

use std::io;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use rktmq_producer::{Address, ResponseCode as Code, Stream, Transport, async_trait};
use rktmq_testkit::{Broker, Cluster, Fault, Server};
use tokio::time::sleep;
use tokio_util::io::InspectReader;

use super::book::Book;
use super::{TOPICS, pick};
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

const SERVER_FAULTS: [(&str, Strike); 13] = [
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
    ("queue count changed", |broker, _, rng| broker.create_topic(TOPIC, rng.u32(1..8))),
    ("queues read-only", |broker, _, _| broker.set_read_only(TOPIC, true)),
    ("wrong address", |broker, _, _| broker.advertise("127.0.0.1:1")),
    ("name server stop", |_, name_server, _| name_server.stop()),
    ("name server restart", |_, name_server, _| name_server.restart().unwrap()),
    ("name server freeze", |_, name_server, _| name_server.freeze()),
];

pub(super) fn kinds() -> Vec<&'static str> {
    let names = REQUEST_FAULTS.iter().map(|f| f.0).chain(SERVER_FAULTS.iter().map(|f| f.0));
    names.chain(["slow dial"]).collect()
}

/// The cluster's transport with slow dials, and a count of the client's streams.
#[derive(Clone)]
pub(super) struct Network {
    inner: Arc<dyn Transport>,
    book: Book,
    /// `None` once healed.
    rng: Arc<Mutex<Option<Rng>>>,
    /// Each stream holds a weak reference.
    streams: Arc<()>,
}

impl Network {
    pub(super) fn new(cluster: &Cluster, book: &Book, rng: Rng) -> Self {
        let (inner, rng) = (Arc::new(cluster.transport()), Arc::new(Mutex::new(Some(rng))));
        Self { inner, book: book.clone(), rng, streams: Arc::default() }
    }

    pub(super) fn open_streams(&self) -> usize {
        Arc::weak_count(&self.streams)
    }
}

#[async_trait]
impl Transport for Network {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let draw = |rng: &mut Rng| (rng.u8(..12) == 0).then(|| ms(rng.u64(..5000)));
        let wait = self.rng.lock().unwrap().as_mut().and_then(draw);
        if let Some(wait) = wait {
            self.book.saw("slow dial");
            sleep(wait).await;
        }
        let (stream, count) = (self.inner.connect(address).await?, Arc::downgrade(&self.streams));
        Ok(Box::new(InspectReader::new(stream, move |_| _ = &count)))
    }
}

pub(super) async fn run(cluster: &Cluster, book: &Book, mut rng: Rng) {
    for server in servers(cluster) {
        let (book, mut rng) = (book.clone(), rng.fork());
        let (percent, latency) = (pick(&mut rng, &[0, 5, 20, 60]), pick(&mut rng, &[0, 2, 30]));
        server.script_sends(move |_| {
            if rng.u8(..100) >= percent {
                return Some(Fault::reorder(ms(rng.u64(..=latency))));
            }
            let (kind, draw) = pick(&mut rng, &REQUEST_FAULTS);
            book.saw(kind);
            Some(draw(&mut rng))
        });
    }
    let calm = pick(&mut rng, &[500, 3000, 10_000]);
    loop {
        if rng.u8(..3) == 0 {
            mend(cluster);
        } else {
            let (kind, strike) = pick(&mut rng, &SERVER_FAULTS);
            let name_server = (*pick(&mut rng, &cluster.name_servers())).clone();
            let name_server = cluster.proxy().unwrap_or(name_server);
            strike(&pick(&mut rng, &cluster.brokers()), &name_server, &mut rng);
            book.saw(kind);
        }
        sleep(ms(rng.u64(..calm))).await;
    }
}

pub(super) fn heal(cluster: &Cluster, network: &Network) {
    network.rng.lock().unwrap().take();
    servers(cluster).iter().for_each(Server::clear_faults);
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
