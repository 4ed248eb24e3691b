//! Reading certificates and keys, including certificates of X.509 version 1.

use rktmq_protocol::InvalidInput;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, SubjectPublicKeyInfoDer};
use tokio_rustls::rustls::sign::CertifiedKey;

/// The certificates in `pem`, of which there is at least one. `field` names them in errors.
pub(super) fn certificates(
    field: &str,
    pem: &[u8],
) -> Result<Vec<CertificateDer<'static>>, InvalidInput> {
    let pem = without_boms(pem);
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    match found {
        Ok(found) if found.is_empty() => Err(InvalidInput::new(field, "no PEM certificate found")),
        Ok(found) if found.iter().all(|certificate| public_key(certificate).is_some()) => Ok(found),
        _ => Err(InvalidInput::new(field, "a PEM certificate is damaged")),
    }
}

/// A client's certificate chain with its key.
pub(super) fn identity(
    chain: &[u8],
    key: &[u8],
    provider: &CryptoProvider,
) -> Result<CertifiedKey, InvalidInput> {
    let bad_key = |problem: &str| InvalidInput::new("client key", problem);
    let text = without_boms(key);
    // Both of OpenSSL's formats for encrypted keys have this word.
    let problem = if text.contains("ENCRYPTED") {
        "it is encrypted; decrypt it with `openssl pkey -in KEY -out PLAIN_KEY`"
    } else {
        "no unencrypted PEM key found"
    };
    // The parser's own error could quote the key.
    let key = PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|_| bad_key(problem))?;
    let key = provider.key_provider.load_private_key(key);
    let key = key.map_err(|error| InvalidInput::new("client key", error))?;
    let chain = certificates("client certificate", chain)?;
    // rustls has this check too, but its version refuses certificates of version 1.
    if key.public_key() != public_key(&chain[0]) {
        return Err(bad_key("it does not belong to the first client certificate"));
    }
    Ok(CertifiedKey::new(chain, key))
}

/// webpki reads certificates of version 1 only as trust anchors, so this takes that way.
pub(super) fn public_key(
    certificate: &CertificateDer<'_>,
) -> Option<SubjectPublicKeyInfoDer<'static>> {
    Some(webpki::spki_for_anchor(&webpki::anchor_from_trusted_cert(certificate).ok()?))
}

/// Files that were joined have one each, and the parser would skip what follows it.
fn without_boms(pem: &[u8]) -> String {
    String::from_utf8_lossy(pem).replace('\u{feff}', "")
}
