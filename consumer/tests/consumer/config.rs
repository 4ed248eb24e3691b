//! Settings from a file and from the environment.

use std::process::Command;

use rktmq_consumer::{ConsumerConfig, OrderName};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_file_changes_only_the_settings_that_it_names() {
    let file = r#"{ "order": "queue", "ack_timeout": "1m 30s" }"#;
    let config: ConsumerConfig = serde_json::from_str(file).unwrap();
    let rig = Rig::single().await;
    rig.put(0..2);
    let member = rig.member_with("a", |it| it.max_attempts(1).config(&config)).await;
    let held = member.take().await;
    assert_eq!(numbers(&held), [0]);
    let began = tokio::time::Instant::now();
    assert_eq!(member.next_number().await, 1);
    assert_eq!(began.elapsed().as_secs() / 5, 17);
    assert_eq!(rig.group.dead_letters().len(), 1);

    for (file, cause) in [
        (r#"{ "ack_timout": "1s" }"#, "unknown field `ack_timout`"),
        (r#"{ "ack_timeout": 30 }"#, "a duration"),
        (r#"{ "order": "fifo" }"#, "`none`, `queue`, `key`"),
    ] {
        let error = serde_json::from_str::<ConsumerConfig>(file).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
#[ignore = "the next test runs this in a process with other variables"]
fn print_config() {
    match ConsumerConfig::from_env() {
        Ok(it) => println!("{:?}", (it.order == Some(OrderName::Key), it.drain_timeout, it.start)),
        Err(error) => println!("{error}"),
    }
}

#[test]
fn variables_are_read_or_refused_by_name() {
    let read = |variables: &[(&str, &str)]| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["config::print_config", "--ignored", "--nocapture"]);
        for (name, value) in variables {
            child.env(format!("RKTMQ_CONSUMER_{name}"), value);
        }
        String::from_utf8(child.output().unwrap().stdout).unwrap()
    };
    let said = read(&[("ORDER", "key"), ("DRAIN_TIMEOUT", "2m"), ("START", "")]);
    assert!(said.contains("(true, Some(120s), None)"), "{said}");
    for (name, value) in
        [("DRAIN_TIMEOUT", "30"), ("MAX_BYTES", "-1"), ("WAIT_FOR_TOPICS", "maybe")]
    {
        let said = read(&[(name, value)]);
        assert!(said.contains(&format!("RKTMQ_CONSUMER_{name}")), "{said}");
    }
}
