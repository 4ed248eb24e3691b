//! How to reach a cluster: the options that all commands share.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::BoolishValueParser;
use rktmq_producer::{Client, ClientBuilder, ClientConfig};

pub(crate) const SECRETS: &str =
    "Secrets come only from the environment: RKTMQ_SECRET_KEY and RKTMQ_SECURITY_TOKEN.";

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// Name servers, as 'a:9876;b:9876', or the 5.x proxy; or an http:// URL with a path, whose
    /// first line lists them
    #[arg(short, long, env = "NAMESRV_ADDR", hide_env_values = true, value_name = "ADDRESSES")]
    namesrv: String,
    /// Put NAMESPACE% before topics and groups
    #[arg(long, env = "RKTMQ_NAMESPACE", hide_env_values = true)]
    namespace: Option<String>,
    /// Name this namespace in every request, as cloud services want
    #[arg(long, env = "RKTMQ_NAMESPACE_V2", hide_env_values = true, value_name = "NAMESPACE")]
    namespace_v2: Option<String>,
    /// The ACL account. Its secret comes only from RKTMQ_SECRET_KEY, and any token from
    /// RKTMQ_SECURITY_TOKEN
    #[arg(long, env = "RKTMQ_ACCESS_KEY", hide_env_values = true, value_name = "KEY")]
    access_key: Option<String>,
    /// Use TLS; every other --tls option implies this
    #[arg(long, env = "RKTMQ_TLS", hide_env_values = true, value_parser = BoolishValueParser::new())]
    tls: bool,
    /// Trust the authorities in this PEM file, in place of the system's
    #[arg(long, env = "RKTMQ_TLS_CA", hide_env_values = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Trust servers that show exactly a certificate in this PEM file, whatever its issuer and names
    #[arg(long, env = "RKTMQ_TLS_SERVER_CERT", hide_env_values = true, value_name = "FILE")]
    tls_server_cert: Option<PathBuf>,
    /// Expect this name in every server's certificate
    #[arg(long, env = "RKTMQ_TLS_SERVER_NAME", hide_env_values = true, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Show this PEM certificate chain to servers
    #[arg(long, env = "RKTMQ_TLS_CERT", hide_env_values = true, value_name = "FILE")]
    #[arg(requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM file with the unencrypted key of --tls-cert
    #[arg(long, env = "RKTMQ_TLS_KEY", hide_env_values = true, value_name = "FILE")]
    #[arg(requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Accept any server certificate, so that anyone on the path can read and change the traffic
    #[arg(long)]
    tls_insecure: bool,
}

impl Connection {
    pub(crate) async fn connect(&self) -> Result<Client> {
        Ok(self.builder()?.connect().await?)
    }

    /// The options already hold their variables. Only the secrets have no option.
    pub(crate) fn builder(&self) -> Result<ClientBuilder> {
        let mut config = ClientConfig::from_env()?;
        config.name_servers = self.namesrv.clone();
        config.namespace = self.namespace.clone();
        config.namespace_v2 = self.namespace_v2.clone();
        config.access_key = self.access_key.clone();
        config.tls = self.tls;
        config.tls_ca = self.tls_ca.clone();
        config.tls_server_cert = self.tls_server_cert.clone();
        config.tls_server_name = self.tls_server_name.clone();
        config.tls_cert = self.tls_cert.clone();
        config.tls_key = self.tls_key.clone();
        config.tls_insecure = self.tls_insecure;
        Ok(ClientBuilder::from_config(&config))
    }
}
