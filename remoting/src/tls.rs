//! TLS, on rustls.

mod failure;
mod pem;
mod verifier;

use std::sync::Arc;
use std::{fmt, io, net::IpAddr};

use async_trait::async_trait;
use rktmq_protocol::InvalidInput;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::sign::SingleCertAndKey;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use self::failure::Explained;
use self::verifier::{AnyServer, PinnedServers};
use crate::{Address, Stream, Tcp, Transport};

/// A [`Transport`] that verifies each server's certificate and name.
///
/// Brokers mostly advertise IP addresses. If their certificates hold only a name, set
/// [`server_name`](TlsBuilder::server_name). If they hold no name at all, trust them
/// [one by one](TlsBuilder::server_certificate_pem). A failure holds a [`TlsError`](crate::TlsError).
///
/// ```no_run
/// let tls = rktmq_remoting::Tls::builder().ca_pem(std::fs::read("ca.pem")?).server_name("mq.internal").build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Tls {
    connector: TlsConnector,
    server_name: Option<ServerName<'static>>,
    inner: Arc<dyn Transport>,
}

/// Settings for [`Tls`].
#[derive(Default)]
#[must_use]
pub struct TlsBuilder {
    authorities: Vec<Vec<u8>>,
    pinned: Vec<Vec<u8>>,
    server_name: Option<String>,
    identity: Option<(Vec<u8>, Vec<u8>)>,
    unverified: bool,
    config: Option<Arc<ClientConfig>>,
    inner: Option<Arc<dyn Transport>>,
}

impl Tls {
    /// Starts from the system's certificate authorities, over TCP.
    pub fn builder() -> TlsBuilder {
        TlsBuilder::default()
    }
}

impl TlsBuilder {
    /// Trusts the authorities in this PEM text, and no longer the system's. May be repeated.
    pub fn ca_pem(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.authorities.push(pem.into());
        self
    }

    /// Trusts a server that shows exactly one of the certificates in this PEM text, and proves
    /// that it has the key. The certificate's issuer, names and dates then do not matter, and the
    /// system's authorities are no longer trusted. May be repeated.
    ///
    /// The steps in Apache's TLS guide make certificates that can be verified only in this way.
    pub fn server_certificate_pem(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.pinned.push(pem.into());
        self
    }

    /// Expects this name in every server's certificate, whatever its address.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }

    /// Shows this certificate chain to servers that ask for one. The key is unencrypted.
    pub fn identity_pem(self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        Self { identity: Some((chain.into(), key.into())), ..self }
    }

    /// Accepts any server, so anyone on the path can read and change the traffic. For the
    /// throwaway certificate of RocketMQ's test mode.
    pub fn danger_skip_verification(self) -> Self {
        Self { unverified: true, ..self }
    }

    /// Uses your own [`rustls`](crate::rustls) configuration, with its verifier, its client
    /// certificate and its crypto provider. Only [`server_name`](Self::server_name) and
    /// [`over`](Self::over) can be combined with it.
    ///
    /// ```
    /// use rktmq_remoting::Tls;
    /// use rktmq_remoting::rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs, version::TLS13};
    ///
    /// # let roots = RootCertStore::empty();
    /// let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
    ///     .with_protocol_versions(&[&TLS13])?
    ///     .with_root_certificates(roots)
    ///     .with_no_client_auth();
    /// let tls = Tls::builder().rustls_config(config).build()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn rustls_config(self, config: impl Into<Arc<ClientConfig>>) -> Self {
        Self { config: Some(config.into()), ..self }
    }

    /// Runs over this transport in place of TCP.
    pub fn over(self, transport: impl Transport) -> Self {
        Self { inner: Some(Arc::new(transport)), ..self }
    }

    /// Reads the certificates and the key.
    pub fn build(self) -> Result<Tls, InvalidInput> {
        let sets_trust = self.unverified || !self.authorities.is_empty() || !self.pinned.is_empty();
        let config = match &self.config {
            Some(_) if sets_trust || self.identity.is_some() => {
                return Err(bad_settings(
                    "a rustls configuration must hold all certificates itself",
                ));
            }
            Some(config) => config.clone(),
            None => Arc::new(self.client_config()?),
        };
        let server_name = self.server_name.map(ServerName::try_from).transpose();
        Ok(Tls {
            connector: config.into(),
            server_name: server_name.map_err(|error| InvalidInput::new("server name", error))?,
            inner: self.inner.unwrap_or_else(|| Arc::new(Tcp)),
        })
    }

    fn client_config(&self) -> Result<ClientConfig, InvalidInput> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let config = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(bad_settings)?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier(&provider)?);
        let Some((chain, key)) = &self.identity else { return Ok(config.with_no_client_auth()) };
        let identity = SingleCertAndKey::from(pem::identity(chain, key, &provider)?);
        Ok(config.with_client_cert_resolver(Arc::new(identity)))
    }

    fn verifier(
        &self,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Arc<dyn ServerCertVerifier>, InvalidInput> {
        let algorithms = provider.signature_verification_algorithms;
        let by_authority = || {
            let roots = Arc::new(self.roots()?);
            let verifier = WebPkiServerVerifier::builder_with_provider(roots, provider.clone());
            verifier.build().map_err(bad_settings)
        };
        if self.unverified && !self.pinned.is_empty() {
            return Err(bad_settings("give a server certificate or skip verification, not both"));
        } else if self.unverified {
            return Ok(Arc::new(AnyServer(algorithms)));
        } else if self.pinned.is_empty() {
            return Ok(by_authority()?);
        }
        let mut certificates: Vec<CertificateDer<'static>> = Vec::new();
        for text in &self.pinned {
            certificates.extend(pem::certificates("server certificate", text)?);
        }
        let others = if self.authorities.is_empty() { None } else { Some(by_authority()?) };
        Ok(Arc::new(PinnedServers { certificates, others, algorithms }))
    }

    fn roots(&self) -> Result<RootCertStore, InvalidInput> {
        let mut roots = RootCertStore::empty();
        for text in &self.authorities {
            for certificate in pem::certificates("CA", text)? {
                roots.add(certificate).map_err(|error| InvalidInput::new("CA", error))?;
            }
        }
        if self.authorities.is_empty() {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        if roots.is_empty() {
            return Err(InvalidInput::new("CA", "the system has none; give the cluster's"));
        }
        Ok(roots)
    }
}

fn bad_settings(problem: impl fmt::Display) -> InvalidInput {
    InvalidInput::new("TLS settings", problem)
}

#[async_trait]
impl Transport for Tls {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => {
                // A certificate names an IPv6 address without its zone.
                let host = address.host().split('%').next().unwrap_or_default();
                ServerName::try_from(host.to_owned()).map_err(io::Error::other)?
            }
        };
        let stream = self.connector.connect(name, self.inner.connect(address).await?).await;
        Ok(Box::new(Explained(stream.map_err(failure::of_handshake)?)))
    }

    async fn resolve(&self, host: &str) -> io::Result<Vec<IpAddr>> {
        self.inner.resolve(host).await
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("server_name", &self.server_name).finish_non_exhaustive()
    }
}
