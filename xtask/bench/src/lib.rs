//! The `load` program, and the conversation that `cargo xtask bench` has with every client.
//!
//! Each client is a process of its own. It reads one [`Job`] a line from standard input, does
//! it, and prints one [`Outcome`] a line. The programs in `peers/` do the same. Consumers get the
//! lines of [`read_job`].

mod codec;
mod job;
pub mod load;
mod messages;
mod ours;
pub mod read_job;
mod replay;
mod sink;
pub mod sql_job;

pub use job::{Extra, Job, Mode, Outcome, QUEUES, Tally, topic_names};
pub use messages::{Messages, write_json};
pub use replay::Frames;

/// With the feature `metrics`, installs a Prometheus recorder, as a service would have one.
pub fn install_recorder() -> anyhow::Result<()> {
    #[cfg(feature = "metrics")]
    {
        let handle = metrics_exporter_prometheus::PrometheusBuilder::new()
            .set_buckets(&[0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0])?
            .install_recorder()?;
        // Samples pile up until they are put into their buckets, and that work is part of the cost.
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(std::time::Duration::from_millis(100));
                handle.run_upkeep();
            }
        });
    }
    Ok(())
}
