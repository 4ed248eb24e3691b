//! The suite that runs on real servers, and how its tests find them.

use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use serde_json::Value;

use crate::java::Java;
use crate::{Cluster, Deployment, Options, Server, cargo};

const SERVER: &str = "RKTMQ_SERVER";
const NAME_SERVER: &str = "RKTMQ_NAMESRV";
const ADMIN_NAME_SERVER: &str = "RKTMQ_ADMIN_NAMESRV";

/// Where the suite runs unless told otherwise: everywhere but on 4.5.2, which needs Java 8.
pub const DEFAULT_DEPLOYMENTS: [Deployment; 6] = [
    Deployment::V4,
    Deployment::V5,
    Deployment::Proxy,
    Deployment::Dledger,
    Deployment::Controller,
    Deployment::V492,
];

/// The cluster that `cargo xtask interop` started for this test run.
#[derive(Clone, Debug)]
pub struct Target {
    /// The kind of cluster.
    pub deployment: Deployment,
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
            deployment: Deployment::from_str(&variable(SERVER)?, false)
                .map_err(|error| anyhow!("{SERVER} must be a value of --server: {error}"))?,
            name_server: variable(NAME_SERVER)?,
            admin_name_server: variable(ADMIN_NAME_SERVER)?,
        })
    }

    /// The official Java client, and `mqadmin`, on the real name server. All tests in this
    /// process share its JVMs.
    pub fn java(&self) -> Java {
        static SHARED: [OnceLock<Java>; Server::ALL.len()] = [const { OnceLock::new() }; _];
        let server = self.deployment.server();
        let java = SHARED[server as usize].get_or_init(|| Java::new(server, ""));
        java.clone().name_server(&self.admin_name_server)
    }
}

/// Runs the suite on a fresh cluster of each kind, going on after a failure.
/// `test_args` go to the test binary.
pub fn run(deployments: &[Deployment], test_args: &[String]) -> Result<()> {
    let suite = build_suite()?;
    let mut failed: Vec<String> = Vec::new();
    let mut ran_any = false;
    for &deployment in deployments {
        let mut tests = select_tests(&suite, deployment, test_args);
        if !has_tests(&mut select_tests(&suite, deployment, test_args))? {
            eprintln!("No test is selected for server {deployment}");
            continue;
        }
        ran_any = true;
        eprintln!("Interop on server {deployment} (RocketMQ {})", deployment.version());
        if let Err(error) = run_on(deployment, &mut tests) {
            eprintln!("{error:#}");
            failed.push(deployment.to_string());
        }
    }
    ensure!(ran_any, "no test matches {test_args:?}");
    ensure!(failed.is_empty(), "interop failed on: {}", failed.join(", "));
    Ok(())
}

/// The test binary, set to run the tests that are declared for one deployment.
fn select_tests(suite: &str, deployment: Deployment, test_args: &[String]) -> Command {
    let mut tests = Command::new(suite);
    tests.arg("--ignored");
    for &other in Deployment::value_variants() {
        if other != deployment {
            tests.arg(format!("--skip=::{}", test_name(other)));
        }
    }
    tests.args(test_args);
    tests
}

/// The name that the suite's macros give to a test's case. None is the start of another.
fn test_name(deployment: Deployment) -> &'static str {
    match deployment {
        Deployment::V4 => "real_v4",
        Deployment::V5 => "real_v5",
        Deployment::Proxy => "real_proxy",
        Deployment::Dledger => "real_dledger",
        Deployment::Controller => "real_controller",
        Deployment::V492 => "real_492",
        Deployment::V452 => "real_452",
    }
}

fn has_tests(tests: &mut Command) -> Result<bool> {
    let listing = tests.arg("--list").stderr(Stdio::inherit()).output()?;
    ensure!(listing.status.success(), "the suite does not take these arguments");
    Ok(String::from_utf8_lossy(&listing.stdout).lines().any(|line| line.ends_with(": test")))
}

fn run_on(deployment: Deployment, tests: &mut Command) -> Result<()> {
    let cluster = Cluster::start(Options::new(deployment).for_tests())?;
    let status = tests
        // Tests mostly wait, but each thread may need a JVM of its own.
        .env("RUST_TEST_THREADS", "4")
        .env(SERVER, deployment.to_string())
        .env(NAME_SERVER, cluster.name_server())
        .env(ADMIN_NAME_SERVER, cluster.admin_name_server())
        .status()?;
    ensure!(status.success(), "the suite failed on server {deployment} ({status})");
    Ok(())
}

/// Returns the test binary's path.
fn build_suite() -> Result<String> {
    let mut cargo = cargo();
    // With the whole workspace's features, so that this reuses what `cargo test --workspace` built.
    cargo.args(["test", "--workspace", "--test", "suite", "--no-run"]);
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
