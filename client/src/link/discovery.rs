//! Name servers from an HTTP endpoint.

use std::time::Duration;

use rktmq_protocol::InvalidInput;
use rktmq_remoting::Address;
use ureq::http::Uri;

use crate::link::name_servers::parse_list;

const MAX_BODY_BYTES: u64 = 64 << 10;

pub(crate) struct Discovery(Uri);

impl Discovery {
    /// Errors leave out the URL's path and query, which may hold a token.
    pub(crate) fn new(url: &str) -> Result<Self, InvalidInput> {
        let uri = url.trim().parse::<Uri>().ok().filter(|uri| uri.scheme_str() == Some("http"));
        uri.map(Self).ok_or_else(|| InvalidInput::new("discovery URL", "it must be an http:// URL"))
    }

    pub(crate) async fn fetch(&self, timeout: Duration) -> Result<Vec<Address>, String> {
        let uri = self.0.clone();
        // Only the address that was given is contacted.
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        let agent = config.timeout_global(Some(timeout)).build().new_agent();
        let get = move || -> Result<Vec<Address>, Box<dyn std::error::Error + Send + Sync>> {
            let mut response = agent.get(uri).call()?;
            if response.status() != 200 {
                return Err(format!("HTTP status {}", response.status()).into());
            }
            let text = response.body_mut().with_config().limit(MAX_BODY_BYTES).read_to_string()?;
            Ok(parse_list(text.trim_start_matches('\u{feff}').trim().lines().next().unwrap_or(""))?)
        };
        let fetched =
            tokio::task::spawn_blocking(get).await.unwrap_or_else(|error| Err(error.into()));
        fetched.map_err(|error| {
            format!("discovery at {} failed: {error}", self.0.host().unwrap_or_default())
        })
    }
}
