//! What the examples share.

use std::io;

use rktmq_testkit::Cluster;

/// The name servers in `NAMESRV_ADDR`; without it, those of a testkit cluster, which runs for
/// as long as it is kept.
pub async fn name_servers() -> io::Result<(String, Option<Cluster>)> {
    if let Ok(addresses) = std::env::var("NAMESRV_ADDR") {
        return Ok((addresses, None));
    }
    eprintln!("NAMESRV_ADDR is not set, so this runs on the testkit.");
    let cluster = Cluster::start().await?;
    Ok((cluster.name_server().to_string(), Some(cluster)))
}

/// The manual's Rust code runs as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/configuration.md")]
    struct Configuration;
    #[doc = include_str!("../../docs/guarantees.md")]
    struct Guarantees;
    #[doc = include_str!("../../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../../docs/transactions.md")]
    struct Transactions;
}
