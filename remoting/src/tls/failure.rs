//! Turning rustls's errors into [`TlsError`]s.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::rustls::{self, AlertDescription as Alert, CertificateError};

use super::verifier::NotPinned;
use crate::{Stream, TlsError, TlsErrorKind as Kind};

pub(super) fn of_handshake(source: io::Error) -> io::Error {
    let (kind, plain_words) = rustls_error(&source).map_or((Kind::Handshake, None), classify);
    let problem = match plain_words {
        Some(words) => format!("the TLS handshake failed: the server's certificate {words}"),
        None => format!("the TLS handshake failed: {source}"),
    };
    io::Error::new(source.kind(), TlsError { kind, problem, source })
}

fn rustls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// The kind, and what to say of the server's certificate where rustls's own words are obscure.
fn classify(error: &rustls::Error) -> (Kind, Option<&'static str>) {
    match error {
        rustls::Error::InvalidCertificate(error) => classify_certificate(error),
        rustls::Error::AlertReceived(
            Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRequired
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::UnknownCA
            | Alert::UnsupportedCertificate,
        ) => (Kind::ClientCertificateRefused, None),
        _ => (Kind::Handshake, None),
    }
}

fn classify_certificate(error: &CertificateError) -> (Kind, Option<&'static str>) {
    use CertificateError::*;
    let unverifiable = |words: &'static str| (Kind::UnverifiableCertificate, Some(words));
    match error {
        NotValidForNameContext { presented, .. } if presented.is_empty() => {
            unverifiable("has no alternative names")
        }
        NotValidForName | NotValidForNameContext { .. } => (Kind::WrongName, None),
        Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => {
            (Kind::ExpiredCertificate, None)
        }
        Other(other) if other.0.is::<NotPinned>() => {
            (Kind::OtherCertificate, Some("is not among those that were given"))
        }
        Other(other) => match other.0.downcast_ref() {
            Some(webpki::Error::UnsupportedCertVersion) => {
                unverifiable("is of X.509 version 1, which cannot name a server")
            }
            Some(webpki::Error::CaUsedAsEndEntity) => unverifiable("is marked as an authority's"),
            _ => (Kind::UntrustedCertificate, None),
        },
        _ => (Kind::UntrustedCertificate, None),
    }
}

/// A TLS stream that explains a late refusal. In TLS 1.3 the client ends its handshake before
/// the server has judged its certificate, so the refusal arrives with the first read.
pub(super) struct Explained<S>(pub(super) S);

impl<S: Stream> AsyncRead for Explained<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer).map_err(|error| {
            match rustls_error(&error).map(classify) {
                Some((Kind::ClientCertificateRefused, _)) => of_handshake(error),
                _ => error,
            }
        })
    }
}

impl<S: Stream> AsyncWrite for Explained<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
