//! A client's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rktmq_protocol::{Encoding, IdGenerator, InvalidInput};
use rktmq_remoting::{Address, Transport};

use crate::config::ClientConfig;
use crate::link::Link;
use crate::link::name_servers::Source;
use crate::link::namespace::cloud_instance;
use crate::link::settings::Settings;
use crate::{Client, Credentials, Error};

/// Settings for a [`Client`], from [`Client::builder`].
#[must_use]
pub struct ClientBuilder {
    source: Result<Source, InvalidInput>,
    credentials: Option<Credentials>,
    settings: Settings,
}

impl ClientBuilder {
    pub(crate) fn new(source: Result<Source, InvalidInput>) -> Self {
        Self { source, credentials: None, settings: Settings::default() }.label("rktmq")
    }

    /// Starts from `NAMESRV_ADDR` and the other environment variables of [`ClientConfig`].
    pub fn from_env() -> Self {
        match ClientConfig::from_env() {
            Ok(config) => Self::from_config(&config),
            Err(error) => Self::new(Err(error)),
        }
    }

    /// Starts from these settings. This reads the PEM files that they name. Any mistake is reported
    /// later, when you connect.
    pub fn from_config(config: &ClientConfig) -> Self {
        let build = || {
            let mut builder = Self::new(Ok(config.source()?))
                .namespace(config.namespace.clone().unwrap_or_default())
                .namespace_v2(config.namespace_v2.clone().unwrap_or_default());
            builder.credentials = config.credentials()?;
            Ok(if config.wants_tls() { builder.transport(config.tls()?) } else { builder })
        };
        build().unwrap_or_else(|error: InvalidInput| Self::new(Err(error)))
    }

    /// Starts from an `http://` URL whose first line lists the name servers. The client reads the
    /// URL again every two minutes. It does so directly, and not through the
    /// [`transport`](Self::transport) or a proxy.
    #[cfg(feature = "discovery")]
    pub fn from_discovery_url(url: &str) -> Self {
        Self::new(crate::link::discovery::Discovery::new(url).map(Source::Discovery))
    }

    /// Reaches all servers through this transport, in place of TCP.
    pub fn transport(mut self, transport: impl Transport) -> Self {
        self.settings.transport = Arc::new(transport);
        self
    }

    /// Signs every request. [`Client::set_credentials`] replaces them later.
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(credentials), ..self }
    }

    /// Puts `namespace%` before topics and groups on the wire. If you set no namespace, a name
    /// server called `MQ_INST_<a>_<b>.<domain>` gives the namespace `MQ_INST_<a>_<b>`, as in Java.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.settings.namespace.v1 = namespace.into();
        self
    }

    /// Sends this namespace in every request, and leaves the names of topics and groups as they
    /// are. This is for cloud services; Apache's brokers ignore it.
    pub fn namespace_v2(mut self, namespace: impl Into<String>) -> Self {
        self.settings.namespace.v2 = namespace.into();
        self
    }

    /// Maps each address that a broker advertises to the address to connect to. Use it when you
    /// cannot reach the advertised address, as with a broker in a container.
    pub fn rewrite_addresses(
        mut self,
        rewrite: impl Fn(&Address) -> Address + Send + Sync + 'static,
    ) -> Self {
        self.settings.rewrite = Arc::new(rewrite);
        self
    }

    /// Sets the first part of the client id, under which brokers list this client. A process id and
    /// a random part follow it.
    pub fn label(self, label: &str) -> Self {
        let random = IdGenerator::new().next(0);
        self.client_id(format!("{label}@{}#{}", std::process::id(), &random.as_str()[..16]))
    }

    /// Sets the whole client id. Two clients with one id get each other's replies.
    pub fn client_id(mut self, id: impl Into<String>) -> Self {
        self.settings.id = id.into();
        self
    }

    /// How request headers are written. Default: binary.
    pub fn encoding(mut self, encoding: Encoding) -> Self {
        self.settings.encoding = encoding;
        self
    }

    /// The time limit for making a connection, including any TLS handshake. Default: 3 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// The time limit for each request other than a send. Default: 3 s.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.settings.request_timeout = timeout;
        self
    }

    /// How often the client asks name servers again for each topic's brokers and queues, while all
    /// is well. Default: 30 s.
    pub fn route_interval(mut self, interval: Duration) -> Self {
        self.settings.route_interval = interval;
        self
    }

    /// How often brokers get a heartbeat; at most 100 s, since they close a connection after 120 s
    /// without one. Default: 30 s.
    pub fn heartbeat_interval(mut self, interval: Duration) -> Self {
        self.settings.heartbeat_interval = interval;
        self
    }

    /// Builds the client, and checks that a name server answers.
    pub async fn connect(self) -> Result<Client, Error> {
        let client = self.connect_lazy()?;
        client.link().name_servers.probe().await?;
        Ok(client)
    }

    /// Builds the client without asking any server, for a service that must start while the
    /// cluster is down. Must be called within a tokio runtime.
    pub fn connect_lazy(self) -> Result<Client, Error> {
        let Self { source, credentials, mut settings } = self;
        if let Ok(Source::List(name_servers)) = &source
            && settings.namespace.v1.is_empty()
        {
            settings.namespace.v1 = cloud_instance(name_servers)?.into();
        }
        credentials.iter().try_for_each(Credentials::validate)?;
        settings.validate()?;
        Ok(Client::new(Link::new(source?, credentials, settings)))
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").field("id", &self.settings.id).finish_non_exhaustive()
    }
}
