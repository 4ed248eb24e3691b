//! Why TLS failed. The type exists without the feature `tls`, so that matching on it needs none.

use std::error::Error;
use std::{fmt, io};

/// The cause of a [`TlsError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TlsErrorKind {
    /// No trusted authority signed the server's certificate, or a signature is wrong.
    UntrustedCertificate,
    /// The server's certificate has expired, or is not valid yet.
    ExpiredCertificate,
    /// No authority can vouch for the server's certificate: it is of X.509 version 1, has no
    /// alternative names, or is itself an authority's.
    UnverifiableCertificate,
    /// The server's certificate is none of those that were trusted one by one.
    OtherCertificate,
    /// The server's certificate is for another name.
    WrongName,
    /// The server wants a client certificate, or another one.
    ClientCertificateRefused,
    /// The handshake failed before any certificate was judged.
    Handshake,
}

impl TlsErrorKind {
    fn remedy(self) -> &'static str {
        match self {
            Self::UntrustedCertificate => "check the CA, or trust exactly the server's certificate",
            Self::ExpiredCertificate => "renew the certificate, or correct this machine's clock",
            Self::UnverifiableCertificate => {
                "trust exactly the server's certificate, or issue one with a subjectAltName"
            }
            Self::OtherCertificate => "give the certificate in the server's tls.server.certPath",
            Self::WrongName => "set the TLS server name to a name in the certificate",
            Self::ClientCertificateRefused => "give a client certificate that the server trusts",
            Self::Handshake => "check that the server has TLS on",
        }
    }
}

/// A failure of the `Tls` transport. It travels inside an [`io::Error`]; see [`find`](Self::find).
#[derive(Debug)]
pub struct TlsError {
    pub(crate) kind: TlsErrorKind,
    pub(crate) problem: String,
    pub(crate) source: io::Error,
}

impl TlsError {
    /// The TLS failure among `error` and its sources, if there is one.
    pub fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        if let Some(found) = error.downcast_ref() {
            return Some(found);
        }
        // An `io::Error` does not list the error inside it as a source.
        match error.downcast_ref::<io::Error>() {
            Some(wrapper) => Self::find(wrapper.get_ref()?),
            None => Self::find(error.source()?),
        }
    }

    /// The cause.
    pub fn kind(&self) -> TlsErrorKind {
        self.kind
    }

    /// What went wrong, without the remedy that the error's full text adds.
    pub fn problem(&self) -> &str {
        &self.problem
    }
}

impl fmt::Display for TlsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.problem, self.kind.remedy())
    }
}

impl Error for TlsError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.source)
    }
}
