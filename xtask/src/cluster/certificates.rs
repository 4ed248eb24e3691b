//! Throwaway certificates, made with the `openssl` command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::Tls;
use crate::command::run;

const EXTENSIONS: &str = "\
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
[server]
basicConstraints = CA:FALSE
extendedKeyUsage = serverAuth
subjectAltName = DNS:localhost
[client]
basicConstraints = CA:FALSE
extendedKeyUsage = clientAuth
";

/// The PEM files of a cluster that enforces TLS. Keys are in unencrypted PKCS #8.
#[derive(Clone, Debug)]
pub struct Certificates {
    /// The CA that signed the server and client certificates.
    pub ca: PathBuf,
    /// A CA that signed neither.
    pub other_ca: PathBuf,
    /// Every server's certificate, valid for the name `localhost` only, not for 127.0.0.1.
    pub server_cert: PathBuf,
    /// The key of `server_cert`.
    pub server_key: PathBuf,
    /// A client certificate that the servers accept.
    pub client_cert: PathBuf,
    /// The key of `client_cert`.
    pub client_key: PathBuf,
}

impl Certificates {
    pub(super) fn create(folder: &Path, tls: Tls) -> Result<Self> {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("openssl.cnf"), EXTENSIONS)?;
        let openssl = |line: String| {
            run(Command::new("openssl").current_dir(folder).args(line.split_whitespace()))
        };
        let key = match tls {
            Tls::ApacheGuide => "rsa:2048",
            _ => "ec -pkeyopt ec_paramgen_curve:P-256 -pkeyopt ec_param_enc:named_curve",
        };
        let request = |name: &str| {
            format!(
                "req -config openssl.cnf -newkey {key} -nodes -keyout {name}.key \
                 -subj /CN=test-{name}"
            )
        };
        for name in ["ca", "other-ca"] {
            openssl(format!("{} -x509 -days 30 -extensions ca -out {name}.pem", request(name)))?;
        }
        for name in ["server", "client"] {
            openssl(format!("{} -out {name}.csr", request(name)))?;
            let extensions = match tls {
                Tls::ApacheGuide => String::new(),
                _ => format!("-extfile openssl.cnf -extensions {name}"),
            };
            openssl(format!(
                "x509 -req -in {name}.csr -CA ca.pem -CAkey ca.key -CAcreateserial -sha256 \
                 -days 30 {extensions} -out {name}.pem"
            ))?;
        }
        Ok(Self {
            ca: folder.join("ca.pem"),
            other_ca: folder.join("other-ca.pem"),
            server_cert: folder.join("server.pem"),
            server_key: folder.join("server.key"),
            client_cert: folder.join("client.pem"),
            client_key: folder.join("client.key"),
        })
    }

    /// JVM flags for outgoing connections, which servers make too.
    pub fn client_flags(&self) -> Vec<String> {
        vec![
            "-Dtls.enable=true".into(),
            "-Dtls.test.mode.enable=false".into(),
            "-Dtls.client.authServer=true".into(),
            format!("-Dtls.client.trustCertPath={}", self.ca.display()),
            format!("-Dtls.client.certPath={}", self.client_cert.display()),
            format!("-Dtls.client.keyPath={}", self.client_key.display()),
        ]
    }

    /// JVM flags for incoming connections.
    pub(super) fn server_flags(&self, mutual: bool) -> Vec<String> {
        vec![
            "-Dtls.server.mode=enforcing".into(),
            format!("-Dtls.server.certPath={}", self.server_cert.display()),
            format!("-Dtls.server.keyPath={}", self.server_key.display()),
            format!("-Dtls.server.trustCertPath={}", self.ca.display()),
            format!("-Dtls.server.authClient={mutual}"),
            format!("-Dtls.server.need.client.auth={}", if mutual { "require" } else { "none" }),
        ]
    }
}
