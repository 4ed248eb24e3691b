//! What the examples share.

use std::io;

use rktmq::testkit::Cluster;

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
