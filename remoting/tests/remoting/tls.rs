//! TLS against a rustls server. The keys in `pem/` serve these tests alone, and the certificates
//! are valid from 2000 to 9999. `ca` signed `client` and `server`, which names only `mq.test`.

use rktmq_remoting::{Tls, TlsBuilder};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, SupportedProtocolVersion, version};

use crate::*;

const CA: &str = include_str!("pem/ca.pem");
const OTHER_CA: &str = include_str!("pem/other_ca.pem");
const SERVER: (&str, &str) = (include_str!("pem/server.pem"), include_str!("pem/server.key"));
const CLIENT: (&str, &str) = (include_str!("pem/client.pem"), include_str!("pem/client.key"));

/// A transport that ends at an echoing TLS server.
struct Server(TlsAcceptor);

impl Server {
    fn new(version: &'static SupportedProtocolVersion, mutual: bool) -> Self {
        let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let (provider, mut roots) =
            (Arc::new(aws_lc_rs::default_provider()), RootCertStore::empty());
        roots.add(certificate(CA)).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let clients = if mutual { clients } else { clients.allow_unauthenticated() };
        let key = PrivateKeyDer::from_pem_slice(SERVER.1.as_bytes()).unwrap();
        let config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[version])
            .unwrap()
            .with_client_cert_verifier(clients.build().unwrap())
            .with_single_cert(vec![certificate(SERVER.0)], key);
        Self(Arc::new(config.unwrap()).into())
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
        let tls = tls().over(Server::new(version, mutual)).build().unwrap();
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
