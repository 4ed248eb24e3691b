//! Signatures and credentials.

use base64::prelude::{BASE64_STANDARD, Engine};
use rktmq_client::{Credentials, Encoding};
use rktmq_testkit::Version;

use crate::namespaces::every_operation;
use crate::*;

fn locked() -> Builder {
    kit().account("alice", "alice-secret").account("bob", "bob-secret")
}

async fn log_in(cluster: &Cluster, key: &str, secret: &str) -> Client {
    builder(cluster).credentials(Credentials::new(key, secret)).connect().await.unwrap()
}

#[test]
fn signatures_are_those_of_the_java_client() {
    let rows: Vec<&str> = include_str!("signed_frames.txt").lines().skip(1).collect();
    assert_eq!(rows.len(), 6);
    for row in rows {
        let [secret, token, wire] = row.split(' ').collect::<Vec<_>>()[..] else { panic!("{row}") };
        let wire = BASE64_STANDARD.decode(wire).unwrap();
        let java = Frame::decode(&mut wire[..].into()).unwrap().unwrap();
        let mut ours = java.clone();
        for field in ["AccessKey", "SecurityToken", "Signature"] {
            ours.fields.set(field, "stale");
        }
        Credentials::new("labAccessKey", secret)
            .security_token(token.trim_matches('-'))
            .sign(&mut ours);
        assert_eq!(ours.fields.iter().count(), java.fields.iter().count());
        assert!(java.fields.iter().all(|(name, value)| ours.fields.get(name) == Some(value)));
    }
}

#[test]
fn fields_are_signed_in_ordinal_order() {
    let mut frame = Frame { body: "body".into(), ..Frame::new(RequestCode::HEART_BEAT) };
    for (name, value) in [("b", "5"), ("_x", "3"), ("empty", ""), ("Z", "2"), ("a", "签")] {
        frame.fields.set(name, value);
    }
    Credentials::new("1", "secret").sign(&mut frame);
    // printf '123签5body' | openssl sha1 -hmac secret -binary | base64
    assert_eq!(frame.fields.get("Signature"), Some("pgki0TzmDGGj3G32LUeuK4nFaZU="));
}

#[tokio::test(start_paused = true)]
async fn every_request_is_signed_last() {
    for (version, encoding) in
        [(Version::V4_9_8, Encoding::Json), (Version::V5_3_3, Encoding::Binary)]
    {
        let cluster = locked().version(version).start().await.unwrap();
        let credentials = Credentials::new("alice", "alice-secret").security_token("token");
        let settings = builder(&cluster).credentials(credentials.clone()).encoding(encoding);
        let client = settings.namespace("shop").namespace_v2("cloud").connect().await.unwrap();
        for request in every_operation(&cluster, &client).await {
            let mut again = request.clone();
            credentials.sign(&mut again);
            assert_eq!((&again, request.encoding), (&request, encoding));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrong_key_is_denied_at_once_and_can_be_replaced_on_the_same_connection() {
    for kit in [locked().version(Version::V4_9_8), locked(), locked().proxy()] {
        let cluster = kit.brokers(1).start().await.unwrap();
        let server = cluster.proxy().unwrap_or_else(|| Server::clone(&cluster.broker(0)));
        let client = log_in(&cluster, "alice", "alice-secret").await;
        let producer = new_producer(&client, "g").await;
        producer.send(message()).await.unwrap();
        for (key, secret) in [("alice", "bob-secret"), ("mallory", "alice-secret")] {
            let (start, sends) = (Instant::now(), server.sends().len());
            client.set_credentials(Credentials::new(key, secret)).unwrap();
            let failed = producer.send(message()).await.unwrap_err();
            assert_error(failed.cause(), ErrorKind::Denied, &["check the access key"]);
            assert_eq!((start.elapsed(), server.sends().len()), (secs(0), sends + 1));
        }
        client.set_credentials(Credentials::new("bob", "bob-secret")).unwrap();
        client.set_credentials(Credentials::new("bob", "")).unwrap_err();
        producer.send(message()).await.unwrap();
        assert!(server.connections_accepted() <= 2, "one for control, and one for data");
    }
}

#[tokio::test(start_paused = true)]
async fn credentials_and_lifetime_belong_to_the_handle() {
    let cluster = locked().brokers(1).start().await.unwrap();
    let alice = log_in(&cluster, "alice", "alice-secret").await;
    let bob = log_in(&cluster, "bob", "bob-secret").await;
    let mut producers =
        join_all([&bob, &bob, &alice].map(|client| new_producer(client, "g"))).await;
    while let Some(last) = producers.pop() {
        last.send(message()).await.unwrap();
        assert_eq!(cluster.broker(0).producer_groups(), ["g"]);
        last.close().await.unwrap();
        alice.close().await;
    }
    let sends = cluster.broker(0).sends();
    assert!(sends.iter().flat_map(|send| send.fields.get("AccessKey")).eq(["alice", "bob", "bob"]));
    assert_eq!(cluster.broker(0).producer_groups(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn no_secret_shows_in_debug_output_or_errors() {
    let cluster = locked().start().await.unwrap();
    let credentials = Credentials::new("alice", "hush-key").security_token("hush-token");
    let settings = builder(&cluster).credentials(credentials.clone());
    let mut shown = format!("{credentials:?} {settings:?}");
    let client = settings.connect().await.unwrap();
    let error = client.create_topic("new").await.unwrap_err();
    shown += &format!("{client:?} {error} {error:?} {:?}", cluster.broker(0).requests());
    assert!(shown.contains("SecurityToken") && !shown.contains("hush"), "{shown}");
}

#[test]
fn a_remark_cannot_steer_a_terminal_or_fill_a_log() {
    let remark = "\x1b[2J\nforged".repeat(10_000);
    let response = Frame { remark, ..Frame::new(RequestCode(1)) };
    let text = Error::from_response(&Address::new("mq.test", 1), &response).to_string();
    assert!(text.len() < 2000 && !text.contains(char::is_control), "{text}");
}
