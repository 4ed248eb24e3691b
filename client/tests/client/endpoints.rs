//! What a name server's address implies, and what a diagnosis makes of a transport's errors.

use std::io;

use rktmq_client::{FindingKind, Stream, Transport, async_trait};

use crate::*;

/// Takes every host under `cloud.test` to the cluster's name server.
struct Cloud<T>(T, Address);

#[async_trait]
impl<T: Transport> Transport for Cloud<T> {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let is_endpoint = address.host().ends_with(".cloud.test");
        self.0.connect(if is_endpoint { &self.1 } else { address }).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_cloud_endpoint_gives_the_namespace_unless_one_is_set() {
    let cluster = kit().topic("MQ_INST_12_Ab%sales", 1).topic("own%stock", 1);
    let cluster = cluster.start().await.unwrap();
    let topics = async |list: &str, namespace: &str| {
        let cloud = Cloud(cluster.transport(), cluster.name_servers()[0].address());
        let builder = Client::builder(list).namespace(namespace).transport(cloud);
        builder.connect().await?.topics().await
    };
    for list in [
        "http://MQ_INST_12_Ab.eu.cloud.test:80",
        "MQ_INST_12_Ab.a.cloud.test:80;MQ_INST_12_Ab.b.cloud.test:80",
    ] {
        assert_eq!(topics(list, "").await.unwrap(), ["sales"]);
        assert_eq!(topics(list, "own").await.unwrap(), ["stock"]);
    }
    for other in ["MQ_INST_12.cloud.test:80", "eu.MQ_INST_12_Ab.cloud.test:80"] {
        assert!(topics(other, "").await.unwrap().contains(&TOPIC.into()));
    }
    let two = topics("MQ_INST_1_a.cloud.test:80;MQ_INST_2_b.cloud.test:80", "").await;
    assert_error(&two.unwrap_err(), ErrorKind::Invalid, &["MQ_INST_1_a", "MQ_INST_2_b"]);
}

struct Failing(io::ErrorKind, &'static str);

#[async_trait]
impl Transport for Failing {
    async fn connect(&self, _: &Address) -> io::Result<Box<dyn Stream>> {
        Err(io::Error::new(self.0, self.1))
    }
}

#[tokio::test(start_paused = true)]
async fn a_diagnosis_goes_by_an_errors_kind_and_shows_all_its_words() {
    for (kind, words, expected) in [
        (io::ErrorKind::ConnectionRefused, "Verbindung abgelehnt", FindingKind::Refused),
        (io::ErrorKind::Other, "the tunnel refused; see its log", FindingKind::Unreachable),
        (io::ErrorKind::Other, "ticket not valid for name", FindingKind::Unreachable),
    ] {
        let builder = Client::builder("mq.test:9876").transport(Failing(kind, words));
        let findings = builder.connect_lazy().unwrap().diagnose(None).await.unwrap();
        assert_eq!(findings[0].kind, expected);
        assert!(findings[0].detail.ends_with(words), "{findings:?}");
    }
}
