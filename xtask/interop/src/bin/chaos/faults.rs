//! What is done to the servers, and when.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use xtask::{Cluster, Node, Server};

/// With only two, a key list that lost one broker would still give the other's keys their queues.
pub(crate) const BROKERS: usize = 3;
/// The broker that nothing is done to.
pub(crate) const HEALTHY_BROKER: Node = Node::Broker(2);

const CALM: Duration = Duration::from_secs(5);
/// Longer than a send's deadline.
const DOWN_TIME: Duration = Duration::from_secs(15);
/// The proxy asks its name servers again only when its copy of a route is this old
/// (`topicRouteServiceCacheRefreshSeconds`). No client can use a broker that it does not know.
const PROXY_ROUTE_AGE: Duration = Duration::from_secs(20);

/// A time in which a broker had no working master.
pub(crate) struct Outage {
    pub(crate) broker: String,
    pub(crate) start: Instant,
    /// When a master ran again, and the name server knew it.
    pub(crate) end: Instant,
}

pub(crate) struct Timeline {
    pub(crate) killed: Outage,
    pub(crate) frozen: Outage,
    /// How soon after its outage a broker must be in use again.
    pub(crate) return_limit: Duration,
}

type Action = fn(&mut Cluster, Node) -> Result<()>;

/// Kills a master, freezes one and restarts the name server, with time to recover in between.
/// Where masters are elected, the first two each force an election.
pub(crate) fn break_things(cluster: &mut Cluster) -> Result<Timeline> {
    let mut return_limit = Duration::from_secs(10);
    if cluster.server() == Server::Proxy {
        return_limit += PROXY_ROUTE_AGE;
    }
    sleep(CALM);

    let master = cluster.leader()?;
    eprintln!("Killing {master}");
    let killed = outage(cluster, master, Cluster::kill, Cluster::restart)?;
    sleep(return_limit.saturating_sub(killed.end.elapsed()) + CALM);

    let master = if is_elected(cluster) { cluster.leader()? } else { Node::Broker(1) };
    eprintln!("Freezing {master}");
    let frozen = outage(cluster, master, Cluster::freeze, Cluster::thaw)?;
    sleep(return_limit.saturating_sub(frozen.end.elapsed()) + CALM);

    eprintln!("Killing {}", Node::NameServer);
    cluster.kill(Node::NameServer)?;
    sleep(DOWN_TIME);
    // It comes back empty, and stays so until the brokers next register. The proxy would believe
    // it and refuse every client's sends, so there it stays down until the load has stopped.
    if cluster.server() != Server::Proxy {
        mend_name_server(cluster)?;
        sleep(CALM);
    }
    Ok(Timeline { killed, frozen, return_limit })
}

/// Starts the name server if it is down, and waits for the brokers to register.
pub(crate) fn mend_name_server(cluster: &mut Cluster) -> Result<()> {
    if cluster.pid(Node::NameServer).is_none() {
        cluster.restart(Node::NameServer)?;
    }
    cluster.wait_registered()
}

fn outage(cluster: &mut Cluster, master: Node, fail: Action, mend: Action) -> Result<Outage> {
    let start = Instant::now();
    fail(cluster, master)?;
    let mut elected_at = None;
    if is_elected(cluster) {
        let successor = cluster.leader()?;
        eprintln!("  {successor} was elected after {:.1?}", start.elapsed());
        elected_at = Some(Instant::now());
        // A deposed 5.5.1 master in controller mode acknowledges what it finds when it wakes, and
        // then drops it. No client can help that before it has had time to learn of the successor.
        sleep(CALM);
    }
    sleep(DOWN_TIME.saturating_sub(start.elapsed()));
    mend(cluster, master)?;
    let end = elected_at.unwrap_or_else(Instant::now);
    cluster.wait_replicated()?;
    Ok(Outage { broker: master.broker_name(), start, end })
}

fn is_elected(cluster: &Cluster) -> bool {
    cluster.deployment().replicas() > 1
}
