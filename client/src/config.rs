//! A client's settings as plain data, from a file or from the environment.

use std::fmt;
use std::path::PathBuf;

use rktmq_protocol::InvalidInput;
use serde::Deserialize;

use crate::credentials::Credentials;
use crate::link::env;
use crate::link::name_servers::{Source, parse_list};

/// How to reach a cluster, for [`ClientBuilder::from_config`](crate::ClientBuilder::from_config).
///
/// It can be deserialized from any format, and only `name_servers` is required. Each field but
/// `tls_insecure` also has an environment variable, which the `rktmq` command reads too. An empty
/// value counts as not set.
///
/// ```
/// use rktmq_client::{ClientBuilder, ClientConfig};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let file = r#"{ "name_servers": "127.0.0.1:9876", "namespace": "staging" }"#;
/// let config: ClientConfig = serde_json::from_str(file)?;
/// let client = ClientBuilder::from_config(&config).connect_lazy()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClientConfig {
    /// A list such as `a:9876;b:9876`, or the 5.x proxy's remoting port. With the feature
    /// `discovery`, it may be an `http://` URL with a path. (`NAMESRV_ADDR`)
    pub name_servers: String,
    /// A prefix for topics and groups. (`RKTMQ_NAMESPACE`)
    pub namespace: Option<String>,
    /// A namespace that is sent in every request, for cloud services. (`RKTMQ_NAMESPACE_V2`)
    pub namespace_v2: Option<String>,
    /// The ACL account. (`RKTMQ_ACCESS_KEY`)
    pub access_key: Option<String>,
    /// The account's secret. (`RKTMQ_SECRET_KEY`)
    pub secret_key: Option<String>,
    /// The token of temporary credentials. (`RKTMQ_SECURITY_TOKEN`)
    pub security_token: Option<String>,
    /// Turns on TLS, as each of the fields below does. It needs the feature `tls`. (`RKTMQ_TLS`)
    pub tls: bool,
    /// A PEM file of authorities to trust in place of the system's. (`RKTMQ_TLS_CA`)
    pub tls_ca: Option<PathBuf>,
    /// A PEM file of server certificates to trust exactly. (`RKTMQ_TLS_SERVER_CERT`)
    pub tls_server_cert: Option<PathBuf>,
    /// The name to expect in every server's certificate. (`RKTMQ_TLS_SERVER_NAME`)
    pub tls_server_name: Option<String>,
    /// A PEM file with the certificate chain to show to servers. (`RKTMQ_TLS_CERT`)
    pub tls_cert: Option<PathBuf>,
    /// A PEM file with that certificate's unencrypted key. (`RKTMQ_TLS_KEY`)
    pub tls_key: Option<PathBuf>,
    /// Accepts any certificate, so anyone on the path can read and change the traffic. It has no
    /// environment variable.
    pub tls_insecure: bool,
}

impl ClientConfig {
    /// Reads the environment variables. Those that are not set leave their fields empty.
    pub fn from_env() -> Result<Self, InvalidInput> {
        let path = |name: &str| std::env::var_os(name).map(PathBuf::from);
        Ok(Self {
            name_servers: env::value("NAMESRV_ADDR")?.unwrap_or_default(),
            namespace: env::value("RKTMQ_NAMESPACE")?,
            namespace_v2: env::value("RKTMQ_NAMESPACE_V2")?,
            access_key: env::value("RKTMQ_ACCESS_KEY")?,
            secret_key: env::value("RKTMQ_SECRET_KEY")?,
            security_token: env::value("RKTMQ_SECURITY_TOKEN")?,
            tls: env::switch("RKTMQ_TLS")?.unwrap_or_default(),
            tls_ca: path("RKTMQ_TLS_CA"),
            tls_server_cert: path("RKTMQ_TLS_SERVER_CERT"),
            tls_server_name: env::value("RKTMQ_TLS_SERVER_NAME")?,
            tls_cert: path("RKTMQ_TLS_CERT"),
            tls_key: path("RKTMQ_TLS_KEY"),
            tls_insecure: false,
        })
    }

    pub(crate) fn source(&self) -> Result<Source, InvalidInput> {
        let list = self.name_servers.trim();
        if list.is_empty() {
            return Err(InvalidInput::new("name_servers (NAMESRV_ADDR)", "it is not set"));
        }
        // Cloud consoles show a name server itself as `http://host:port`.
        let url = list.strip_prefix("http://").filter(|url| !url.contains(';'));
        if !url.is_some_and(|url| url.trim_end_matches('/').contains('/')) {
            return parse_list(list).map(Source::List);
        }
        #[cfg(feature = "discovery")]
        return crate::link::discovery::Discovery::new(list).map(Source::Discovery);
        #[cfg(not(feature = "discovery"))]
        Err(InvalidInput::new("name servers", "a URL needs the Cargo feature `discovery`"))
    }

    pub(crate) fn credentials(&self) -> Result<Option<Credentials>, InvalidInput> {
        match (given(&self.access_key), given(&self.secret_key)) {
            (None, None) => Ok(None),
            (Some(access_key), Some(secret_key)) => {
                let token = self.security_token.clone().unwrap_or_default();
                Ok(Some(Credentials::new(access_key, secret_key).security_token(token)))
            }
            (Some(_), None) => Err(InvalidInput::new(
                "credentials",
                "there is no secret_key; set RKTMQ_SECRET_KEY",
            )),
            (None, Some(_)) => Err(InvalidInput::new(
                "credentials",
                "there is no access_key; set RKTMQ_ACCESS_KEY",
            )),
        }
    }

    pub(crate) fn wants_tls(&self) -> bool {
        let files = [&self.tls_ca, &self.tls_server_cert, &self.tls_cert, &self.tls_key];
        self.tls
            || self.tls_insecure
            || given(&self.tls_server_name).is_some()
            || files.into_iter().any(|file| given(file).is_some())
    }

    #[cfg(feature = "tls")]
    pub(crate) fn tls(&self) -> Result<rktmq_remoting::Tls, InvalidInput> {
        // The error leaves out the path, in case it is a key that was given in place of its file.
        let read = |field: &str, path: &PathBuf| {
            std::fs::read(path)
                .map_err(|error| InvalidInput::new(field, format!("cannot read its file: {error}")))
        };
        let mut tls = rktmq_remoting::Tls::builder();
        if let Some(path) = given(&self.tls_ca) {
            tls = tls.ca_pem(read("tls_ca", path)?);
        }
        if let Some(path) = given(&self.tls_server_cert) {
            tls = tls.server_certificate_pem(read("tls_server_cert", path)?);
        }
        if let Some(name) = given(&self.tls_server_name) {
            tls = tls.server_name(name);
        }
        match (given(&self.tls_cert), given(&self.tls_key)) {
            (Some(chain), Some(key)) => {
                tls = tls.identity_pem(read("tls_cert", chain)?, read("tls_key", key)?);
            }
            (None, None) => {}
            _ => return Err(InvalidInput::new("tls_cert", "it goes together with tls_key")),
        }
        if self.tls_insecure {
            tls = tls.danger_skip_verification();
        }
        tls.build()
    }

    #[cfg(not(feature = "tls"))]
    pub(crate) fn tls(&self) -> Result<rktmq_remoting::Tcp, InvalidInput> {
        Err(InvalidInput::new("tls", "it needs the Cargo feature `tls`"))
    }
}

/// Shows no secret.
impl fmt::Debug for ClientConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientConfig")
            .field("name_servers", &self.name_servers)
            .field("namespace", &self.namespace)
            .field("access_key", &self.access_key)
            .field("tls", &self.wants_tls())
            .finish_non_exhaustive()
    }
}

fn given<T: AsRef<std::ffi::OsStr>>(value: &Option<T>) -> Option<&T> {
    value.as_ref().filter(|value| !value.as_ref().is_empty())
}
