//! Asking one server, and telling why it did not answer.

use std::error::Error as _;
use std::io;
use std::sync::Arc;

use rktmq_protocol::{Frame, Request, ResponseCode, Version};
use rktmq_remoting::{Address, Pool, TlsError, TlsErrorKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout_at};

use super::{Finding, FindingKind as Kind};
use crate::link::Link;
use crate::link::requester::parse;
use crate::{Error, ErrorKind};

/// A TLS record with a ClientHello that is too short, which a TLS server answers with an alert.
/// 5.x servers wait for 12 bytes before they look at any.
const SHORT_HELLO: [u8; 13] = [0x16, 3, 1, 0, 8, 1, 0, 0, 4, 3, 3, 0, 0];
const ALERT: u8 = 0x15;
/// An HTTP/2 server answers this with a frame of three bytes of length and the type `SETTINGS`.
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const SETTINGS: u8 = 4;

/// A server's own words for an error, as the source of what [`Probe::ask`] returns.
#[derive(Debug, thiserror::Error)]
#[error("answers {code} {remark:?}")]
pub(super) struct Refusal {
    code: ResponseCode,
    pub(super) remark: String,
}

impl Refusal {
    pub(super) fn behind(error: &Error) -> Option<&Self> {
        error.source()?.downcast_ref()
    }
}

/// The client's settings on connections of its own, so that every dial is tried afresh and no
/// broker changes its view of the client's groups.
pub(super) struct Probe<'a> {
    pub(super) link: &'a Link,
    pool: Pool,
}

impl<'a> Probe<'a> {
    pub(super) fn new(link: &'a Link) -> Self {
        let settings = &link.settings;
        let pool = Pool::new(settings.transport.clone(), Arc::new(()), settings.connect_timeout);
        Self { link, pool }
    }

    /// The server's release and its answer. The outer error is for no answer at all.
    pub(super) async fn ask<R: Request>(
        &self,
        server: &Address,
        request: &R,
    ) -> Result<(Version, Result<R::Response, Error>), Error> {
        let frame = self.link.requester.sign(Frame::request(request));
        let response = self.pool.call(server, frame, self.deadline()).await?;
        let mut answer = parse(server, &response);
        let code = response.response_code();
        if code != ResponseCode::SUCCESS {
            let remark: String = response.remark.chars().take(1000).collect();
            answer = answer.map_err(|error| error.with_source(Refusal { code, remark }));
        }
        Ok((response.version, answer))
    }

    pub(super) fn has_credentials(&self) -> bool {
        self.link.requester.credentials().is_some()
    }

    pub(super) async fn explain(&self, subject: &str, server: &Address, error: &Error) -> Finding {
        if let Some(tls) = TlsError::find(error) {
            return tls_finding(tls.kind()).about(subject, tls.problem());
        }
        let kind = match error.kind() {
            ErrorKind::BrokerUnreachable if is_refused_dial(error) => Kind::Refused,
            ErrorKind::BrokerUnreachable => Kind::Unreachable,
            // The gRPC port takes TLS too, so this comes first.
            ErrorKind::ConnectionLost if self.speaks_http2(server).await => {
                return Kind::GrpcPort
                    .about(subject, "speaks HTTP/2, as the proxy's gRPC port does");
            }
            ErrorKind::ConnectionLost if self.speaks_tls(server).await => {
                return Kind::TlsRequired.about(subject, "speaks TLS, and refuses plain text");
            }
            ErrorKind::ConnectionLost => Kind::WrongService,
            ErrorKind::Timeout => {
                return Kind::Hung.about(subject, "takes the connection, but does not answer");
            }
            ErrorKind::Denied if self.has_credentials() => Kind::CredentialsRefused,
            ErrorKind::Denied => Kind::CredentialsMissing,
            ErrorKind::Unsupported => Kind::WrongService,
            _ => Kind::ServerError,
        };
        // The finding has a better remedy than the error.
        kind.about(subject, error.cause().unwrap_or(error))
    }

    async fn speaks_tls(&self, server: &Address) -> bool {
        matches!(self.first_bytes(server, &SHORT_HELLO).await, Some([ALERT]))
    }

    async fn speaks_http2(&self, server: &Address) -> bool {
        matches!(self.first_bytes(server, HTTP2_PREFACE).await, Some([0, 0, _, SETTINGS]))
    }

    /// How a server's answer to `greeting` begins, on a new connection.
    async fn first_bytes<const N: usize>(
        &self,
        server: &Address,
        greeting: &[u8],
    ) -> Option<[u8; N]> {
        let exchange = async {
            let (mut stream, mut answer) =
                (self.link.settings.transport.connect(server).await?, [0; N]);
            stream.write_all(greeting).await?;
            stream.flush().await?;
            stream.read_exact(&mut answer).await.map(|_| answer)
        };
        timeout_at(self.deadline(), exchange).await.ok()?.ok()
    }

    fn deadline(&self) -> Instant {
        self.link.deadline().max(Instant::now() + self.link.settings.connect_timeout)
    }
}

fn is_refused_dial(error: &Error) -> bool {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    let mut of_transport = causes.filter_map(|cause| cause.downcast_ref::<io::Error>());
    of_transport.any(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
}

fn tls_finding(kind: TlsErrorKind) -> Kind {
    match kind {
        TlsErrorKind::UntrustedCertificate => Kind::UntrustedCertificate,
        TlsErrorKind::ExpiredCertificate => Kind::ExpiredCertificate,
        TlsErrorKind::UnverifiableCertificate => Kind::UnverifiableCertificate,
        TlsErrorKind::OtherCertificate => Kind::OtherCertificate,
        TlsErrorKind::WrongName => Kind::WrongServerName,
        TlsErrorKind::ClientCertificateRefused => Kind::ClientCertificateRefused,
        _ => Kind::TlsUnavailable,
    }
}
