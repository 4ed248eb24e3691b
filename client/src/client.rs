//! The handle, and the one path that every request takes.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use rktmq_protocol::{Frame, Payload, Request, ResponseCode};
use rktmq_remoting::{Address, Pool};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::builder::Settings;
use crate::inbound::{Inbound, Waiters};
use crate::name_servers::{NameServers, Source, parse_list};
use crate::route_cache::RouteCache;
use crate::tables::Tables;
use crate::{ClientBuilder, Credentials, Error, ErrorKind, lock, upkeep};

/// A cluster's name servers, routes, connections and heartbeats, shared by all its clones and
/// by the producers built on them.
///
/// It runs until [`close`](Self::close), or until the last clone and producer are gone.
#[derive(Clone)]
pub struct Client {
    pub(crate) shared: Arc<Shared>,
    upkeep: Arc<Mutex<Option<AbortOnDropHandle<()>>>>,
}

pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) pool: Pool,
    pub(crate) name_servers: NameServers,
    pub(crate) routes: RouteCache,
    pub(crate) tables: Mutex<Tables>,
    pub(crate) waiters: Waiters,
    /// Makes the upkeep task look for work before its next tick.
    pub(crate) wake: Notify,
    credentials: Mutex<Option<Arc<Credentials>>>,
    closed: AtomicBool,
}

impl Client {
    /// Connects with default settings to name servers such as `"a:9876;b:9876"`, or to the 5.x
    /// proxy's remoting port.
    pub async fn connect(name_servers: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(name_servers).connect().await
    }

    /// Connects with default settings to the name servers in `NAMESRV_ADDR`.
    pub async fn from_env() -> Result<Self, Error> {
        ClientBuilder::from_env().connect().await
    }

    /// Starts the settings for a client of these name servers.
    pub fn builder(name_servers: impl AsRef<str>) -> ClientBuilder {
        ClientBuilder::new(parse_list(name_servers.as_ref()).map(Source::List))
    }

    pub(crate) fn start(
        source: Source,
        credentials: Option<Credentials>,
        settings: Settings,
    ) -> Self {
        let shared = Arc::new_cyclic(|shared| Shared {
            pool: Pool::new(
                settings.transport.clone(),
                Arc::new(Inbound(shared.clone())),
                settings.connect_timeout,
            ),
            settings,
            name_servers: NameServers::new(source),
            routes: RouteCache::default(),
            tables: Mutex::default(),
            waiters: Waiters::default(),
            wake: Notify::new(),
            credentials: Mutex::new(credentials.map(Arc::new)),
            closed: AtomicBool::new(false),
        });
        let upkeep = AbortOnDropHandle::new(tokio::spawn(upkeep::run(shared.clone())));
        Self { shared, upkeep: Arc::new(Mutex::new(Some(upkeep))) }
    }

    /// The id that brokers know this client by.
    pub fn id(&self) -> &str {
        &self.shared.settings.id
    }

    /// What [`namespace`](ClientBuilder::namespace) and
    /// [`namespace_v2`](ClientBuilder::namespace_v2) set; empty for none.
    pub fn namespaces(&self) -> (&str, &str) {
        let namespace = &self.shared.settings.namespace;
        (&namespace.v1, &namespace.v2)
    }

    /// Signs all later requests with these credentials, on the same connections.
    pub fn set_credentials(&self, credentials: Credentials) -> Result<(), Error> {
        credentials.check()?;
        *lock(&self.shared.credentials) = Some(credentials.into());
        Ok(())
    }

    /// Sends any request to a broker. A response other than success is an error.
    pub async fn call<R: Request>(
        &self,
        broker: &Address,
        request: &R,
    ) -> Result<R::Response, Error> {
        parse(broker, &self.shared.call(broker, Frame::request(request)).await?)
    }

    /// Sends a frame once, with this client's encoding, namespace and signature, and returns
    /// the response whatever its code. A [one-way](Frame::oneway) frame gets an empty success
    /// once it is written.
    ///
    /// The frame is queued by this call, and goes out even if the future is dropped.
    pub fn call_frame(
        &self,
        broker: &Address,
        frame: Frame,
        deadline: Instant,
    ) -> impl Future<Output = Result<Frame, Error>> + Send + use<> {
        let response = self.shared.send(broker, frame, deadline);
        async move { response.await.map_err(Error::with_route_hint) }
    }

    /// As [`call_frame`](Self::call_frame), within the request timeout, and sent again if the
    /// broker says GO_AWAY.
    pub async fn exchange(&self, broker: &Address, frame: Frame) -> Result<Frame, Error> {
        self.shared.call(broker, frame).await
    }

    /// Unregisters all groups and closes all connections, for every clone. Close producers
    /// first: what they still hold would fail.
    pub async fn close(&self) {
        let upkeep = lock(&self.upkeep).take();
        if let Some(upkeep) = upkeep {
            upkeep.abort();
            let _ = upkeep.await;
        }
        let groups = lock(&self.shared.tables).clear();
        join_all(groups.iter().map(|group| self.shared.unregister(group))).await;
        self.shared.closed.store(true, Ordering::Relaxed);
        self.shared.waiters.clear();
        self.shared.pool.close().await;
    }
}

impl Shared {
    /// Signs last, over what is really sent.
    pub(crate) fn finish(&self, mut frame: Frame) -> Frame {
        frame.encoding = self.settings.encoding;
        self.settings.namespace.apply(&mut frame);
        let credentials = lock(&self.credentials).clone();
        if let Some(credentials) = credentials {
            credentials.sign(&mut frame);
        }
        frame
    }

    pub(crate) fn send(
        &self,
        server: &Address,
        frame: Frame,
        deadline: Instant,
    ) -> impl Future<Output = Result<Frame, Error>> + Send + use<> {
        let response =
            self.check_open().map(|()| self.pool.call(server, self.finish(frame), deadline));
        async move { Ok(response?.await?) }
    }

    /// Sends to a broker. One that says GO_AWAY did nothing, so a new connection may try again.
    pub(crate) async fn call(&self, broker: &Address, frame: Frame) -> Result<Frame, Error> {
        let deadline = self.deadline();
        let mut resends = 0..3;
        loop {
            let response = self.send(broker, frame.clone(), deadline).await;
            let response = response.map_err(Error::with_route_hint)?;
            if response.response_code() != ResponseCode::GO_AWAY || resends.next().is_none() {
                return Ok(response);
            }
        }
    }

    pub(crate) fn deadline(&self) -> Instant {
        Instant::now() + self.settings.request_timeout
    }

    pub(crate) fn check_open(&self) -> Result<(), Error> {
        match self.closed.load(Ordering::Relaxed) {
            true => Err(Error::new(ErrorKind::Closed, "the client is closed")),
            false => Ok(()),
        }
    }
}

/// The payload of a successful response.
pub(crate) fn parse<P: Payload>(server: &Address, response: &Frame) -> Result<P, Error> {
    if response.response_code() != ResponseCode::SUCCESS {
        return Err(Error::from_response(server, response));
    }
    response.parse().map_err(|error| Error::broken(server, error))
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("id", &self.id()).finish_non_exhaustive()
    }
}
