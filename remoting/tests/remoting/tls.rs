//! TLS against a rustls server. The keys in `pem/` serve these tests alone, and the certificates
//! last for millennia. `ca` signed `client` and `server`, which names only `mq.test`.
//! `v1` is an X.509 version 1 certificate with an RSA key, like those of Apache's TLS guide.

use rktmq_remoting::{Tls, TlsBuilder, TlsError, TlsErrorKind};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::rustls::{SupportedProtocolVersion, version};

use crate::*;

const CA: &str = include_str!("pem/ca.pem");
const OTHER_CA: &str = include_str!("pem/other_ca.pem");
const SERVER: (&str, &str) = (include_str!("pem/server.pem"), include_str!("pem/server.key"));
const CLIENT: (&str, &str) = (include_str!("pem/client.pem"), include_str!("pem/client.key"));
const V1: (&str, &str) = (include_str!("pem/v1.pem"), include_str!("pem/v1.key"));

/// A transport that ends at an echoing TLS server.
struct Server(TlsAcceptor);

impl Server {
    fn new(version: &'static SupportedProtocolVersion, mutual: bool, shown: (&str, &str)) -> Self {
        let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let (provider, mut roots) =
            (Arc::new(aws_lc_rs::default_provider()), RootCertStore::empty());
        roots.add(certificate(CA)).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let clients = if mutual { clients } else { clients.allow_unauthenticated() };
        let key = PrivateKeyDer::from_pem_slice(shown.1.as_bytes()).unwrap();
        let key = provider.key_provider.load_private_key(key).unwrap();
        let shown = SingleCertAndKey::from(CertifiedKey::new(vec![certificate(shown.0)], key));
        let config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[version])
            .unwrap()
            .with_client_cert_verifier(clients.build().unwrap())
            .with_cert_resolver(Arc::new(shown));
        Self(Arc::new(config).into())
    }
}

#[rktmq_remoting::async_trait]
impl Transport for Server {
    async fn connect(&self, _: &Address) -> io::Result<Box<dyn Stream>> {
        let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
        let handshake = self.0.accept(ours);
        tokio::spawn(async move {
            let mut peer = Framed::new(handshake.await?, Codec);
            while let Some(request) = peer.next().await {
                peer.send(echo(&request?)).await?;
            }
            io::Result::Ok(())
        });
        Ok(Box::new(theirs))
    }
}

/// Tries TLS 1.2 and 1.3. With `fails_with`, the error must hold that text.
async fn check(tls: impl Fn() -> TlsBuilder, to: &Address, mutual: bool, fails_with: Option<&str>) {
    for version in [&version::TLS12, &version::TLS13] {
        let tls = tls().over(Server::new(version, mutual, SERVER)).build().unwrap();
        let pool = Pool::new(Arc::new(tls), Arc::new(()), secs(3));
        let frame = if fails_with.is_some() { request("small") } else { large_request() };
        match (pool.call(to, frame, Instant::now() + secs(9)).await, fails_with) {
            (Ok(answer), None) => assert!(answer.body == large_request().body),
            (Err(error), Some(cause)) => assert!(error.to_string().contains(cause), "{error}"),
            (answer, _) => panic!("{version:?} to {to}: {:?}", answer.map(drop)),
        }
    }
}

fn trusting() -> TlsBuilder {
    Tls::builder().ca_pem(CA)
}

#[tokio::test(start_paused = true)]
async fn the_authority_is_verified_unless_that_is_turned_off() {
    let other = || Tls::builder().ca_pem(OTHER_CA);
    check(trusting, &server(), false, None).await;
    check(other, &server(), false, Some("UnknownIssuer; check the CA")).await;
    check(|| other().ca_pem(CA), &server(), false, None).await;
    let anywhere = Address::new("10.0.0.1", 1);
    check(|| Tls::builder().danger_skip_verification(), &anywhere, false, None).await;
    match Tls::builder().build() {
        Ok(_) => check(Tls::builder, &server(), false, Some("UnknownIssuer")).await,
        Err(no_system_roots) => assert_eq!(no_system_roots.field(), "CA"),
    }
}

#[tokio::test(start_paused = true)]
async fn the_name_is_verified_and_can_be_overridden() {
    let by_ip = Address::new("10.0.0.1", 10911);
    check(trusting, &by_ip, false, Some("not valid for name")).await;
    check(|| trusting().server_name("mq.test"), &by_ip, false, None).await;
    check(|| trusting().server_name("other.test"), &server(), false, Some("not valid for")).await;
    check(trusting, &server().resolved_to(by_ip.ip().unwrap()), false, None).await;
}

#[tokio::test(start_paused = true)]
async fn a_server_can_demand_a_client_certificate() {
    check(trusting, &server(), true, Some("CertificateRequired")).await;
    check(|| trusting().identity_pem(CLIENT.0, CLIENT.1), &server(), true, None).await;
}

#[tokio::test(start_paused = true)]
async fn pem_files_work_as_people_save_and_join_them() {
    let edits: [fn(&str) -> String; 4] = [
        |pem| pem.replace('\n', "\r\n"),
        |pem| format!("\u{feff}{}", pem.replace('\n', "\r\n")),
        |pem| pem.trim_end().into(),
        |pem| format!("Bag Attributes\n    friendlyName: mq\n{pem}\n\n"),
    ];
    for edit in edits {
        let tls = || Tls::builder().ca_pem(edit(CA)).identity_pem(edit(CLIENT.0), edit(CLIENT.1));
        check(tls, &server(), true, None).await;
    }
    let (bundle, both) = (format!("\u{feff}{OTHER_CA}\u{feff}{CA}"), [CLIENT.1, CLIENT.0].concat());
    let tls = || Tls::builder().ca_pem(&*bundle).identity_pem(&*both, &*both);
    check(tls, &server(), true, None).await;
}

#[test]
fn bad_settings_name_the_field_and_never_quote_a_key() {
    for (tls, field) in [
        (Tls::builder().ca_pem(""), "CA"),
        (Tls::builder().ca_pem(CLIENT.1), "CA"),
        (Tls::builder().ca_pem(&CA[..200]), "CA"),
        (trusting().server_name("not a name"), "server name"),
        (Tls::builder().server_certificate_pem(CLIENT.1), "server certificate"),
        (Tls::builder().server_certificate_pem(V1.0).danger_skip_verification(), "TLS settings"),
        (trusting().rustls_config(own_config()), "TLS settings"),
        (trusting().identity_pem(V1.0, CLIENT.1), "client key"),
        (trusting().identity_pem(CLIENT.1, CLIENT.1), "client certificate"),
        (trusting().identity_pem(CLIENT.0, &CLIENT.1[..100]), "client key"),
        (trusting().identity_pem(CLIENT.0, SERVER.1), "client key"),
    ] {
        let error = tls.build().unwrap_err();
        assert_eq!(error.field(), field);
        assert!(!error.to_string().contains(&CLIENT.1[40..60]), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_without_tls_gets_no_request_and_the_error_says_what_to_check() {
    let (dialer, dials) = mpsc::unbounded_channel();
    let tls = Arc::new(trusting().over(Dialer(dialer)).build().unwrap());
    let mut rig = Rig { pool: Pool::new(tls, Arc::new(()), secs(3)), dials };
    let call = rig.call(request("private"), 9);
    assert!(rig.accept().await.next().await.unwrap().is_err(), "a handshake is no frame");
    let answer = call.await;
    assert!(answer.as_ref().is_err_and(|error| error.to_string().contains("has TLS on")));
    assert_eq!(failure(answer), (ErrorKind::Connect, false));
}

/// Why TLS 1.2 and 1.3 both fail with a server that shows this certificate, if they do.
async fn verdict(
    tls: impl Fn() -> TlsBuilder,
    shown: (&str, &str),
    mutual: bool,
) -> Option<TlsErrorKind> {
    let mut kinds = Vec::new();
    for version in [&version::TLS12, &version::TLS13] {
        let tls = tls().over(Server::new(version, mutual, shown)).build().unwrap();
        let pool = Pool::new(Arc::new(tls), Arc::new(()), secs(3));
        let answer = pool.call(&server(), request("small"), Instant::now() + secs(9)).await;
        kinds.push(answer.err().map(|error| TlsError::find(&error).expect("it is typed").kind()));
    }
    assert_eq!(kinds[0], kinds[1]);
    kinds[0]
}

#[tokio::test(start_paused = true)]
async fn each_failure_has_its_kind() {
    use TlsErrorKind::*;
    let other_name = || trusting().server_name("other.test");
    let other_ca = || Tls::builder().ca_pem(OTHER_CA);
    assert_eq!(verdict(other_name, SERVER, false).await, Some(WrongName));
    assert_eq!(verdict(other_ca, SERVER, false).await, Some(UntrustedCertificate));
    assert_eq!(verdict(trusting, SERVER, true).await, Some(ClientCertificateRefused));
    assert_eq!(verdict(trusting, V1, false).await, Some(UnverifiableCertificate));
    assert_eq!(verdict(trusting, (CA, SERVER.1), false).await, Some(UnverifiableCertificate));
}

#[tokio::test(start_paused = true)]
async fn a_pinned_certificate_admits_only_the_holder_of_its_key() {
    use TlsErrorKind::*;
    let pinned = |pem: &'static str| move || Tls::builder().server_certificate_pem(pem);
    assert_eq!(verdict(pinned(V1.0), V1, false).await, None);
    assert_eq!(verdict(pinned(SERVER.0), SERVER, false).await, None);
    assert_eq!(verdict(pinned(V1.0), SERVER, false).await, Some(OtherCertificate));
    assert_eq!(verdict(pinned(CA), SERVER, false).await, Some(OtherCertificate));
    let without_the_key = (SERVER.0, CLIENT.1);
    assert_eq!(verdict(pinned(SERVER.0), without_the_key, false).await, Some(UntrustedCertificate));
    for shown in [V1, SERVER] {
        assert_eq!(verdict(|| pinned(V1.0)().ca_pem(CA), shown, false).await, None);
    }
}

#[test]
fn a_client_certificate_may_be_of_version_1_and_an_encrypted_key_is_named() {
    trusting().identity_pem(V1.0, V1.1).build().unwrap();
    let encrypted = V1.1.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY");
    let error = trusting().identity_pem(V1.0, encrypted).build().unwrap_err();
    assert!(error.to_string().contains("openssl pkey"), "{error}");
}

fn own_config() -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(CA.as_bytes()).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth()
}

#[tokio::test(start_paused = true)]
async fn a_users_own_configuration_decides() {
    let own = || Tls::builder().rustls_config(own_config());
    assert_eq!(verdict(own, SERVER, false).await, None);
    let other_name = || own().server_name("other.test");
    assert_eq!(verdict(other_name, SERVER, false).await, Some(TlsErrorKind::WrongName));
}
