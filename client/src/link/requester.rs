//! What every request goes through: the client's encoding, its signature and its connections.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rktmq_protocol::{BodySink, Encode, Fields, Frame, Head, Payload, ResponseCode};
use rktmq_remoting::{Address, Handler, Pool};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::credentials::{Credentials, SIGNATURE, Signature};
use crate::error::{Error, ErrorKind};
use crate::link::settings::Settings;
use crate::lock;

/// How often a request is sent to a server that keeps saying GO_AWAY.
const GO_AWAY_ATTEMPTS: u32 = 4;
/// How many requests at once may have a connection to themselves.
const MAX_ALONE: usize = 16;

pub(crate) struct Requester {
    pub(crate) settings: Arc<Settings>,
    /// The control connections: routes, heartbeats, admin, and brokers' own requests.
    pub(crate) pool: Pool,
    /// For [`request_alone`](Self::request_alone): its turns, and the pools that are not in use.
    turns: Semaphore,
    spare_pools: Mutex<Vec<Pool>>,
    credentials: RwLock<Option<Arc<Credentials>>>,
    closed: AtomicBool,
}

impl Requester {
    pub(crate) fn new(
        settings: Arc<Settings>,
        credentials: Option<Credentials>,
        handler: Arc<dyn Handler>,
    ) -> Self {
        let pool = Pool::new(settings.transport.clone(), handler, settings.connect_timeout);
        let credentials = RwLock::new(credentials.map(Arc::new));
        let (turns, spare_pools) = (Semaphore::new(MAX_ALONE), Mutex::default());
        Self { settings, pool, turns, spare_pools, credentials, closed: AtomicBool::new(false) }
    }

    pub(crate) fn credentials(&self) -> Option<Arc<Credentials>> {
        self.credentials.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn set_credentials(&self, credentials: Credentials) {
        let mut current = self.credentials.write().unwrap_or_else(PoisonError::into_inner);
        *current = Some(credentials.into());
    }

    pub(crate) fn signed<'a, F: Encode>(&'a self, frame: &'a F) -> Signed<'a, F> {
        let (settings, credentials) = (&*self.settings, self.credentials());
        let mut signed = Signed { frame, settings, credentials, signature: None };
        signed.signature = signed.credentials.as_ref().map(|account| account.signature(&signed));
        signed
    }

    /// As [`signed`](Self::signed), for a frame that goes to another task.
    pub(crate) fn sign(&self, frame: Frame) -> Frame {
        let mut fields = Fields::default();
        self.signed(&frame).visit_fields(&mut |name, value| fields.set(name, value));
        Frame { fields, encoding: self.settings.encoding, ..frame }
    }

    /// Returns the response whatever its code.
    pub(crate) async fn request(
        &self,
        server: &Address,
        frame: Frame,
        deadline: Instant,
    ) -> Result<Frame, Error> {
        self.request_on(&self.pool, server, frame, deadline).await
    }

    /// As [`request`](Self::request), on a connection that carries nothing else meanwhile. The usual
    /// deadline starts when one is free.
    pub(crate) async fn request_alone(
        self: Arc<Self>,
        server: Address,
        frame: Frame,
    ) -> Result<Frame, Error> {
        // In a task, so that a caller who stops polling does not keep its turn.
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let _turn = self.turns.acquire().await;
            let spare: Option<Pool> = lock(&self.spare_pools).pop();
            let pool = spare.unwrap_or_else(|| self.new_pool());
            // After a failure the answer may still come, so the connection is not used again.
            let response = self.request_on(&pool, &server, frame, self.deadline()).await?;
            let mut spare_pools = lock(&self.spare_pools);
            self.check_open()?;
            spare_pools.push(pool);
            Ok(response)
        }));
        task.await.unwrap_or_else(|_| Err(closed()))
    }

    fn new_pool(&self) -> Pool {
        Pool::new(self.settings.transport.clone(), Arc::new(()), self.settings.connect_timeout)
    }

    /// A server that says GO_AWAY has done nothing, so the request is sent again on a new connection.
    async fn request_on(
        &self,
        pool: &Pool,
        server: &Address,
        frame: Frame,
        deadline: Instant,
    ) -> Result<Frame, Error> {
        let frame = self.sign(frame);
        let mut attempts: u32 = 0;
        loop {
            self.check_open()?;
            let response = pool.call(server, frame.clone(), deadline).await?;
            attempts += 1;
            if response.response_code() != ResponseCode::GO_AWAY || attempts == GO_AWAY_ATTEMPTS {
                return Ok(response);
            }
        }
    }

    pub(crate) fn deadline(&self) -> Instant {
        Instant::now() + self.settings.request_timeout
    }

    pub(crate) fn check_open(&self) -> Result<(), Error> {
        if self.closed.load(Ordering::Relaxed) { Err(closed()) } else { Ok(()) }
    }

    pub(crate) async fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        let spare_pools: Vec<Pool> = std::mem::take(&mut lock(&self.spare_pools));
        for pool in spare_pools.iter().chain([&self.pool]) {
            pool.close().await;
        }
    }
}

/// Connections of one user's own, for answers that would hold up the control connections. They close
/// when this is dropped.
pub struct DataPool {
    requester: Arc<Requester>,
    pool: Pool,
}

impl DataPool {
    pub(super) fn new(requester: Arc<Requester>) -> Self {
        Self { pool: requester.new_pool(), requester }
    }

    /// Returns the response whatever its code.
    pub async fn request(
        &self,
        broker: &Address,
        frame: Frame,
        deadline: Instant,
    ) -> Result<Frame, Error> {
        self.requester
            .request_on(&self.pool, broker, frame, deadline)
            .await
            .map_err(Error::with_route_hint)
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the client is closed")
}

/// The payload of a successful response.
pub fn parse<P: Payload>(server: &Address, response: &Frame) -> Result<P, Error> {
    if response.response_code() != ResponseCode::SUCCESS {
        return Err(Error::from_response(server, response));
    }
    response.parse().map_err(|error| Error::broken(server, error))
}

/// A request with the client's encoding, its v2 namespace and its signature.
pub struct Signed<'a, F> {
    frame: &'a F,
    settings: &'a Settings,
    credentials: Option<Arc<Credentials>>,
    signature: Option<Signature>,
}

impl<F: Encode> Encode for Signed<'_, F> {
    fn head(&self) -> Head<'_> {
        Head { encoding: self.settings.encoding, ..self.frame.head() }
    }

    fn visit_fields(&self, visit: &mut impl FnMut(&str, &str)) {
        self.frame.visit_fields(visit);
        if !self.settings.namespace.v2.is_empty() {
            visit("nsd", "true");
            visit("ns", &self.settings.namespace.v2);
        }
        if let Some(credentials) = &self.credentials {
            credentials.visit_fields(visit);
        }
        if let Some(signature) = &self.signature {
            visit(SIGNATURE, signature.as_str());
        }
    }

    fn body_len(&self) -> usize {
        self.frame.body_len()
    }

    fn write_body(&self, out: &mut impl BodySink) {
        self.frame.write_body(out);
    }
}
