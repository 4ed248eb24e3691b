//! How to reach a cluster: the options that all commands share.

use std::env::{self, VarError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use clap::builder::BoolishValueParser;
use rktmq_producer::{Client, ClientBuilder, Credentials, Tls};

pub(crate) const SECRETS: &str =
    "Secrets come only from the environment: RKTMQ_SECRET_KEY and RKTMQ_SECURITY_TOKEN.";

#[derive(Args)]
#[command(next_help_heading = "Connection", after_help = SECRETS)]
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
    /// The ACL account, whose secret is in RKTMQ_SECRET_KEY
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

    pub(crate) fn builder(&self) -> Result<ClientBuilder> {
        // Cloud consoles show a name server itself as `http://host:port`.
        let url = self.namesrv.trim().strip_prefix("http://").filter(|url| !url.contains(';'));
        let mut builder = match url.is_some_and(|url| url.trim_end_matches('/').contains('/')) {
            true => ClientBuilder::from_discovery_url(&self.namesrv),
            false => Client::builder(&self.namesrv),
        };
        builder = builder
            .namespace(self.namespace.clone().unwrap_or_default())
            .namespace_v2(self.namespace_v2.clone().unwrap_or_default());
        if let Some(credentials) = self.credentials()? {
            builder = builder.credentials(credentials);
        }
        if let Some(tls) = self.tls()? {
            builder = builder.transport(tls);
        }
        Ok(builder)
    }

    fn credentials(&self) -> Result<Option<Credentials>> {
        let access_key = self.access_key.as_ref().filter(|key| !key.is_empty());
        match (access_key, secret("RKTMQ_SECRET_KEY")?) {
            (None, None) => Ok(None),
            (Some(_), None) => bail!("an access key needs its secret: set RKTMQ_SECRET_KEY"),
            (None, Some(_)) => bail!("RKTMQ_SECRET_KEY needs --access-key or RKTMQ_ACCESS_KEY"),
            (Some(access_key), Some(secret_key)) => {
                let token = secret("RKTMQ_SECURITY_TOKEN")?.unwrap_or_default();
                Ok(Some(Credentials::new(access_key, secret_key).security_token(token)))
            }
        }
    }

    fn tls(&self) -> Result<Option<Tls>> {
        let mut tls = self.tls.then(Tls::builder);
        if let Some(ca) = &self.tls_ca {
            tls = Some(tls.unwrap_or_default().ca_pem(read("--tls-ca", ca)?));
        }
        if let Some(path) = &self.tls_server_cert {
            let pem = read("--tls-server-cert", path)?;
            tls = Some(tls.unwrap_or_default().server_certificate_pem(pem));
        }
        if let Some(name) = &self.tls_server_name {
            tls = Some(tls.unwrap_or_default().server_name(name));
        }
        if let Some((chain, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) {
            let (chain, key) = (read("--tls-cert", chain)?, read("--tls-key", key)?);
            tls = Some(tls.unwrap_or_default().identity_pem(chain, key));
        }
        if self.tls_insecure {
            tls = Some(tls.unwrap_or_default().danger_skip_verification());
        }
        Ok(tls.map(|tls| tls.build()).transpose()?)
    }
}

/// The error leaves out the path, in case it is a key that was given in place of its file.
fn read(option: &str, path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read the file of {option}"))
}

fn secret(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        // This error's own text shows the value.
        Err(VarError::NotUnicode(_)) => bail!("{name} is not UTF-8"),
        value => Ok(value.ok().filter(|value| !value.is_empty())),
    }
}
