//! What the workers' metrics, their health checks and `doctor` say, and when.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use rktmq_consumer::{Client, Severity};
use tokio::runtime::Runtime;

use crate::consumers::delivery::epoch_micros;

/// Each with its time in epoch microseconds. Its text starts with its source.
#[derive(Clone, Default)]
pub(super) struct Alarms(Arc<Mutex<Vec<(i64, String)>>>);

impl Alarms {
    pub(super) fn push(&self, text: String) {
        self.0.lock().expect("pushing does not panic").push((epoch_micros(), text));
    }

    pub(super) fn within(&self, times: &Range<i64>) -> Vec<(i64, String)> {
        let all = self.0.lock().expect("pushing does not panic");
        all.iter().filter(|(time, _)| times.contains(time)).cloned().collect()
    }

    /// Runs `doctor` over and over, until the returned runtime is dropped.
    pub(super) fn add_doctor(
        &self,
        name_server: String,
        topic: &str,
        group: String,
    ) -> Result<Runtime> {
        let runtime = Runtime::new()?;
        let (alarms, topic) = (self.clone(), topic.to_owned());
        runtime.spawn(async move {
            loop {
                if let Err(error) = alarms.ask_doctor(&name_server, &topic, &group).await {
                    alarms.push(format!("doctor: {error}"));
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        Ok(runtime)
    }

    /// With a new client, which remembers no more than the command would.
    async fn ask_doctor(&self, name_server: &str, topic: &str, group: &str) -> Result<()> {
        let client = Client::connect(name_server).await?;
        let mut findings = client.diagnose(Some(topic)).await?;
        findings.extend(client.group(group).diagnose(Some(topic)).await?);
        client.close().await;
        for finding in findings.iter().filter(|finding| finding.severity != Severity::Ok) {
            // The machine's disk is no part of the run.
            if !finding.kind.name().starts_with("disk_") {
                self.push(format!("doctor: {}: {}", finding.kind.name(), finding.detail));
            }
        }
        Ok(())
    }
}
