//! TLS, on rustls.

use std::sync::Arc;
use std::{fmt, io, net::IpAddr};

use async_trait::async_trait;
use rktmq_protocol::InvalidInput;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::{Address, Stream, Tcp, Transport};

/// A [`Transport`] that verifies each server's certificate and name.
///
/// Brokers mostly advertise IP addresses. If their certificates hold only a name, set
/// [`server_name`](TlsBuilder::server_name).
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
    server_name: Option<String>,
    identity: Option<(Vec<u8>, Vec<u8>)>,
    unverified: bool,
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

    /// Runs over this transport in place of TCP.
    pub fn over(self, transport: impl Transport) -> Self {
        Self { inner: Some(Arc::new(transport)), ..self }
    }

    /// Reads the certificates and the key.
    pub fn build(self) -> Result<Tls, InvalidInput> {
        let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(|error| InvalidInput::new("TLS settings", error))?;
        let config = if self.unverified {
            config.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer))
        } else {
            config.with_root_certificates(self.roots()?)
        };
        let config = match &self.identity {
            None => config.with_no_client_auth(),
            Some((chain, key)) => {
                // The parser's own error could quote the key.
                let key = PrivateKeyDer::from_pem_slice(without_boms(key).as_bytes())
                    .map_err(|_| InvalidInput::new("client key", "no unencrypted PEM key found"))?;
                config
                    .with_client_auth_cert(certificates("client certificate", chain)?, key)
                    .map_err(|error| InvalidInput::new("client key", error))?
            }
        };
        let server_name = self.server_name.map(ServerName::try_from).transpose();
        Ok(Tls {
            connector: Arc::new(config).into(),
            server_name: server_name.map_err(|error| InvalidInput::new("server name", error))?,
            inner: self.inner.unwrap_or_else(|| Arc::new(Tcp)),
        })
    }

    fn roots(&self) -> Result<RootCertStore, InvalidInput> {
        let mut roots = RootCertStore::empty();
        for pem in &self.authorities {
            for certificate in certificates("CA", pem)? {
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

fn certificates(field: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, InvalidInput> {
    let pem = without_boms(pem);
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let found = found.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| InvalidInput::new(field, "no PEM certificate found"))
}

/// Files that were joined have one each, and the parser would skip what follows it.
fn without_boms(pem: &[u8]) -> String {
    String::from_utf8_lossy(pem).replace('\u{feff}', "")
}

#[async_trait]
impl Transport for Tls {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => ServerName::try_from(address.host().to_owned()).map_err(io::Error::other)?,
        };
        let stream = self.connector.connect(name, self.inner.connect(address).await?).await;
        let explain = |error: io::Error| {
            let remedy = "check the CA, the server name, and that the server has TLS on";
            io::Error::new(error.kind(), format!("the TLS handshake failed: {error}; {remedy}"))
        };
        Ok(Box::new(stream.map_err(explain)?))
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

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}
