//! How to reach a cluster: the options that all commands share.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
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
    /// [env: RKTMQ_NAMESPACE]
    #[arg(long)]
    namespace: Option<String>,
    /// Name this namespace in every request, as cloud services want
    /// [env: RKTMQ_NAMESPACE_V2]
    #[arg(long, value_name = "NAMESPACE")]
    namespace_v2: Option<String>,
    /// The ACL account. Its secret comes only from RKTMQ_SECRET_KEY, and any token from
    /// RKTMQ_SECURITY_TOKEN
    /// [env: RKTMQ_ACCESS_KEY]
    #[arg(long, value_name = "KEY")]
    access_key: Option<String>,
    /// Use TLS; every other --tls option implies this
    /// [env: RKTMQ_TLS]
    #[arg(long)]
    tls: bool,
    /// Trust the authorities in this PEM file, in place of the system's
    /// [env: RKTMQ_TLS_CA]
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Trust servers that show exactly a certificate in this PEM file, whatever its issuer and names
    /// [env: RKTMQ_TLS_SERVER_CERT]
    #[arg(long, value_name = "FILE")]
    tls_server_cert: Option<PathBuf>,
    /// Expect this name in every server's certificate
    /// [env: RKTMQ_TLS_SERVER_NAME]
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Show this PEM certificate chain to servers
    /// [env: RKTMQ_TLS_CERT]
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The PEM file with the unencrypted key of --tls-cert
    /// [env: RKTMQ_TLS_KEY]
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Accept any server certificate, so that anyone on the path can read and change the traffic
    #[arg(long)]
    tls_insecure: bool,
}

impl Connection {
    pub(crate) async fn connect(&self) -> Result<Client> {
        Ok(self.builder()?.connect().await?)
    }

    /// The library reads the variables, so that they mean the same to a service. Options win.
    pub(crate) fn builder(&self) -> Result<ClientBuilder> {
        let mut config = ClientConfig::from_env()?;
        config.name_servers = self.namesrv.clone();
        config.namespace = self.namespace.clone().or(config.namespace);
        config.namespace_v2 = self.namespace_v2.clone().or(config.namespace_v2);
        config.access_key = self.access_key.clone().or(config.access_key);
        config.tls |= self.tls;
        config.tls_ca = self.tls_ca.clone().or(config.tls_ca);
        config.tls_server_cert = self.tls_server_cert.clone().or(config.tls_server_cert);
        config.tls_server_name = self.tls_server_name.clone().or(config.tls_server_name);
        config.tls_cert = self.tls_cert.clone().or(config.tls_cert);
        config.tls_key = self.tls_key.clone().or(config.tls_key);
        config.tls_insecure = self.tls_insecure;
        Ok(ClientBuilder::from_config(&config))
    }
}
