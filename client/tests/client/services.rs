//! What a service needs around its client: a health check, and settings as data.

use rktmq_client::{ClientConfig, Credentials};

use super::*;

#[tokio::test(start_paused = true)]
async fn health_is_good_and_quick_exactly_while_sending_can_work() {
    let cluster = kit().name_servers(2).start().await.unwrap();
    let client = builder(&cluster).connect_lazy().unwrap();
    let is_good_at_once = async || {
        let started = Instant::now();
        client.check_health(TOPIC).await.is_ok() && started.elapsed() < Duration::from_millis(300)
    };
    cluster.name_servers()[0].freeze();
    assert!(is_good_at_once().await);
    cluster.name_servers()[1].freeze();
    cluster.broker(0).freeze();
    sleep(secs(90)).await;
    assert!(is_good_at_once().await);

    cluster.broker(1).stop();
    let error = client.check_health(TOPIC).await.unwrap_err();
    assert!(error.to_string().contains("no broker of topic orders"), "{error}");
    assert!(cluster.brokers().iter().all(|broker| broker.sends().is_empty()));
}

#[tokio::test(start_paused = true)]
async fn health_is_bad_for_wrong_credentials_and_a_closed_topic() {
    let cluster = kit().account("shop", "secret").start().await.unwrap();
    let client = |secret| builder(&cluster).credentials(Credentials::new("shop", secret));
    let wrong = client("wrong").connect_lazy().unwrap();
    assert_eq!(wrong.check_health(TOPIC).await.unwrap_err().kind(), ErrorKind::Denied);
    client("secret").connect_lazy().unwrap().check_health(TOPIC).await.unwrap();

    cluster.brokers().iter().for_each(|broker| broker.set_read_only(TOPIC, true));
    let error = client("secret").connect_lazy().unwrap().check_health(TOPIC).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TopicReadOnly);
}

#[tokio::test(start_paused = true)]
async fn settings_come_from_a_file_and_show_no_secret() {
    let cluster = kit().account("shop", "s3cret").topic("eu%orders", 3).start().await.unwrap();
    let config = |more: &str| {
        let file = format!(r#"{{"name_servers": "{}", {more}}}"#, cluster.name_server());
        serde_json::from_str::<ClientConfig>(&file)
    };
    let connect = |config: &ClientConfig| {
        ClientBuilder::from_config(config).transport(cluster.transport()).connect_lazy()
    };
    let whole =
        config(r#""namespace": "eu", "access_key": "shop", "secret_key": "s3cret""#).unwrap();
    let client = connect(&whole).unwrap();
    client.check_health(TOPIC).await.unwrap();
    assert_eq!(client.read_queues(TOPIC).await.unwrap().len(), 6);
    assert!(!format!("{whole:?}").contains("s3cret"));

    assert!(config(r#""tsl": true"#).unwrap_err().to_string().contains("unknown field"));
    let error = connect(&config(r#""access_key": "shop""#).unwrap()).unwrap_err();
    assert_error(&error, ErrorKind::Invalid, &["secret_key"]);
    // With or without the feature, TLS that cannot be set up never becomes plain text.
    let error = connect(&config(r#""tls_ca": "/no/such/file""#).unwrap()).unwrap_err();
    assert_error(&error, ErrorKind::Invalid, &["tls"]);
}

#[tokio::test(start_paused = true)]
async fn a_receipt_and_its_ids_serialize_as_text() {
    let (_cluster, client) = start(kit()).await;
    let message = message().id("order-42").queue(Queue::new("broker-b", 1));
    let receipt = new_producer(&client, "shop").await.send(message).await.unwrap();
    let expected = serde_json::json!({
        "id": "order-42", "durability": "ok", "queue": {"broker": "broker-b", "id": 1},
        "queue_offset": 0, "offset_id": receipt.offset_id().unwrap().to_string(), "recall_handle": null,
    });
    assert_eq!(serde_json::to_value(&receipt).unwrap(), expected);
    assert_eq!(serde_json::from_value(expected["id"].clone()).ok(), Some(receipt.id().clone()));
    assert_eq!(serde_json::from_value(expected["offset_id"].clone()).ok(), receipt.offset_id());
}
