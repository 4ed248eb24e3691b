//! Settings from a file.

use rktmq_producer::ProducerConfig;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_file_changes_only_the_settings_that_it_names() {
    let file = r#"{ "timeout": "2s", "compression": "none" }"#;
    let config: ProducerConfig = serde_json::from_str(file).unwrap();
    let rig = Rig::with(masters(1), |producer| producer.batching(false).config(&config)).await;
    rig.send_all((0..5).map(|_| order("x".repeat(100_000)))).await;
    assert!(rig.sends().iter().map(|request| request.body.len()).eq([100_000; 5]));

    rig.cluster.broker(0).freeze();
    let (_, waited) = timed(rig.fail(order("late"))).await;
    assert_eq!(waited.as_secs(), 2);

    let error = serde_json::from_str::<ProducerConfig>(r#"{ "compression": "gzip" }"#).unwrap_err();
    assert!(error.to_string().contains("`none`, `zlib`"), "{error}");
}
