//! Apache's own Java client and `mqadmin`, as independent witnesses.

mod program;

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use self::program::Program;
use crate::cluster::Scratch;
use crate::jvm::{Jvm, QUICK_START};
use crate::{Certificates, Server};

/// The official client of a server's own version. Each call runs a JVM, for about a second.
#[derive(Clone, Debug)]
pub struct Java {
    server: Server,
    name_server: String,
    keys: Option<(String, String)>,
    certificates: Option<Certificates>,
}

impl Java {
    /// A client without keys, TLS or namespace.
    pub fn new(server: Server, name_server: impl Into<String>) -> Self {
        Self { server, name_server: name_server.into(), keys: None, certificates: None }
    }

    /// Uses another name server, such as the proxy.
    pub fn name_server(self, address: impl Into<String>) -> Self {
        Self { name_server: address.into(), ..self }
    }

    /// Signs requests.
    pub fn acl(self, access_key: &str, secret_key: &str) -> Self {
        Self { keys: Some((access_key.into(), secret_key.into())), ..self }
    }

    /// Connects with TLS, trusting `ca` and offering the client certificate.
    pub fn tls(self, certificates: &Certificates) -> Self {
        Self { certificates: Some(certificates.clone()), ..self }
    }

    /// Runs `mqadmin` and returns what it printed. The name server is already set.
    pub fn admin(&self, args: &[&str]) -> Result<String> {
        let (mut command, home) = self.command()?;
        if let Some((access_key, secret_key)) = &self.keys {
            // JSON is valid YAML.
            let keys = serde_json::json!({ "accessKey": access_key, "secretKey": secret_key });
            fs::write(home.path().join("conf/tools.yml"), keys.to_string())?;
        }
        command.arg("org.apache.rocketmq.tools.command.MQAdminStartup").args(args);
        let mut program = Program::start(command, home)?;
        let output = program.finish()?;
        // It exits with 0 whatever happened.
        let errors = program.errors();
        let misused = ["usage: mqadmin", "The sub command"].iter().any(|s| output.contains(s));
        ensure!(
            !misused && !errors.contains("\tat org.apache.rocketmq.tools."),
            "mqadmin {} failed:\n{output}{errors}",
            args.join(" "),
        );
        Ok(output)
    }

    fn command(&self) -> Result<(Command, Scratch)> {
        ensure!(!self.name_server.trim().is_empty(), "the name server address is empty");
        let home = Scratch::new()?;
        let jvm = Jvm::prepare(self.server)?;
        let mut command = jvm.command(home.path(), &self.name_server, "OFF")?;
        command.args(QUICK_START).args(["-Xms128m", "-Xmx1g"]);
        command.args(self.certificates.iter().flat_map(Certificates::client_flags));
        Ok((command, home))
    }
}
