//! Asking one server, and telling why it did not answer.

use std::sync::Arc;

use rktmq_protocol::{Frame, Request, Version};
use rktmq_remoting::{Address, Pool};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout_at};

use super::{Finding, FindingKind as Kind};
use crate::link::Link;
use crate::requester::parse;
use crate::{Error, ErrorKind};

/// A TLS record with a ClientHello that is too short, which a TLS server answers with an alert.
/// 5.x servers wait for 12 bytes before they look at any.
const SHORT_HELLO: [u8; 13] = [0x16, 3, 1, 0, 8, 1, 0, 0, 4, 3, 3, 0, 0];
const ALERT: u8 = 0x15;

/// What the text of a failed connection gives away. A transport is opaque, so text is all there
/// is. The first match counts.
const SIGNS: [(&str, Kind); 7] = [
    ("not valid for name", Kind::WrongServerName),
    ("invalid peer certificate", Kind::UntrustedCertificate),
    ("alert: Certificate", Kind::ClientCertificateRefused),
    ("alert: BadCertificate", Kind::ClientCertificateRefused),
    ("alert: UnknownCA", Kind::ClientCertificateRefused),
    ("TLS handshake failed", Kind::TlsUnavailable),
    ("refused", Kind::Refused),
];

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
        Ok((response.version, parse(server, &response)))
    }

    pub(super) fn has_credentials(&self) -> bool {
        self.link.requester.credentials().is_some()
    }

    pub(super) async fn explain(&self, subject: &str, server: &Address, error: &Error) -> Finding {
        let text = error.to_string();
        let sign = SIGNS.iter().find(|(sign, _)| text.contains(sign)).map(|(_, kind)| *kind);
        let kind = match error.kind() {
            ErrorKind::BrokerUnreachable => sign.unwrap_or(Kind::Unreachable),
            ErrorKind::ConnectionLost => match sign {
                Some(kind) => kind,
                None if self.speaks_tls(server).await => {
                    return Kind::TlsRequired.about(subject, "speaks TLS, and refuses plain text");
                }
                None => Kind::WrongService,
            },
            ErrorKind::Timeout => {
                return Kind::Hung.about(subject, "takes the connection, but does not answer");
            }
            ErrorKind::Denied if self.has_credentials() => Kind::CredentialsRefused,
            ErrorKind::Denied => Kind::CredentialsMissing,
            ErrorKind::Unsupported => Kind::WrongService,
            _ => Kind::ServerError,
        };
        // The finding has a better remedy than the one after the server's quoted remark.
        let split = text.rsplit_once("; ").filter(|(_, remedy)| !remedy.contains('"'));
        kind.about(subject, split.map_or(&*text, |(cause, _)| cause))
    }

    async fn speaks_tls(&self, server: &Address) -> bool {
        let first_byte = async {
            let mut stream = self.link.settings.transport.connect(server).await?;
            stream.write_all(&SHORT_HELLO).await?;
            stream.flush().await?;
            stream.read_u8().await
        };
        matches!(timeout_at(self.deadline(), first_byte).await, Ok(Ok(ALERT)))
    }

    fn deadline(&self) -> Instant {
        self.link.deadline().max(Instant::now() + self.link.settings.connect_timeout)
    }
}
