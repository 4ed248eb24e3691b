//! The suite that runs on real servers, and how its tests find them.

use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use serde_json::Value;

use crate::java::Java;
use crate::{Cluster, Options, Server, cargo};

const SERVER: &str = "RKTMQ_SERVER";
const NAME_SERVER: &str = "RKTMQ_NAMESRV";
const ADMIN_NAME_SERVER: &str = "RKTMQ_ADMIN_NAMESRV";

/// The cluster that `cargo xtask interop` started for this test run.
#[derive(Clone, Debug)]
pub struct Target {
    /// The kind of cluster.
    pub server: Server,
    /// The name server address for clients: the proxy's, if there is one.
    pub name_server: String,
    /// The real name server's address.
    pub admin_name_server: String,
}

impl Target {
    /// Reads `RKTMQ_SERVER`, `RKTMQ_NAMESRV` and `RKTMQ_ADMIN_NAMESRV`.
    pub fn from_env() -> Result<Self> {
        let variable = |name: &str| {
            std::env::var(name).with_context(|| format!("no {name}: run `cargo xtask interop`"))
        };
        Ok(Self {
            server: Server::from_str(&variable(SERVER)?, false)
                .map_err(|error| anyhow!("{SERVER} must be 4.9, 5 or proxy: {error}"))?,
            name_server: variable(NAME_SERVER)?,
            admin_name_server: variable(ADMIN_NAME_SERVER)?,
        })
    }

    /// The official Java client, and `mqadmin`, on the real name server. All tests in this
    /// process share its JVMs.
    pub fn java(&self) -> Java {
        static SHARED: [OnceLock<Java>; Server::ALL.len()] = [const { OnceLock::new() }; _];
        let java = SHARED[self.server as usize].get_or_init(|| Java::new(self.server, ""));
        java.clone().name_server(&self.admin_name_server)
    }
}

/// Runs the suite on a fresh cluster of each kind, going on after a failure.
/// `test_args` go to the test binary.
pub fn run(servers: &[Server], test_args: &[String]) -> Result<()> {
    let suite = build_suite()?;
    let mut failed: Vec<String> = Vec::new();
    for &server in servers {
        eprintln!("Interop on server {server} (RocketMQ {})", server.version());
        if let Err(error) = run_on(server, &suite, test_args) {
            eprintln!("{error:#}");
            failed.push(server.to_string());
        }
    }
    ensure!(failed.is_empty(), "interop failed on: {}", failed.join(", "));
    Ok(())
}

fn run_on(server: Server, suite: &str, test_args: &[String]) -> Result<()> {
    let cluster = Cluster::start(Options::new(server).for_tests())?;
    let others = Server::ALL.into_iter().filter(|&other| other != server);
    let status = Command::new(suite)
        .arg("--ignored")
        .args(others.map(|other| format!("--skip=::real_{other:?}").to_lowercase()))
        .args(test_args)
        // Tests mostly wait, but each thread may need a JVM of its own.
        .env("RUST_TEST_THREADS", "4")
        .env(SERVER, server.to_string())
        .env(NAME_SERVER, cluster.name_server())
        .env(ADMIN_NAME_SERVER, cluster.admin_name_server())
        .status()?;
    ensure!(status.success(), "the suite failed on server {server} ({status})");
    Ok(())
}

/// Returns the test binary's path.
fn build_suite() -> Result<String> {
    let mut cargo = cargo();
    cargo.args(["test", "-p", "interop", "--test", "suite", "--no-run"]);
    let output =
        cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the interop suite does not build");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .flatten()
        .filter(|message| message["target"]["name"] == "suite")
        .find_map(|message| message["executable"].as_str().map(String::from))
        .context("cargo named no test binary")
}
