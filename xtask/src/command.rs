//! Running other programs, with errors that say what went wrong.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Error, Result, anyhow, ensure};

/// The workspace's root folder.
pub(crate) fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

/// A `cargo` command that runs in the workspace's root.
pub fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(workspace());
    // `cargo run` describes xtask in these. Build scripts that watch them would be rerun
    // whenever builds alternate between a shell and xtask.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

pub(crate) fn spawn(command: &mut Command) -> Result<Child> {
    command.spawn().map_err(|error| cannot_run(command, error))
}

/// Runs a program that must succeed.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let output = spawn(command)?.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{} failed ({}):\n{}",
        command.get_program().display(),
        output.status,
        tail(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat())),
    );
    Ok(())
}

/// The last lines of a log.
pub(crate) fn tail(log: &str) -> String {
    let lines: Vec<&str> = log.lines().collect();
    lines[lines.len().saturating_sub(40)..].join("\n")
}

fn cannot_run(command: &Command, error: io::Error) -> Error {
    let program = command.get_program().to_string_lossy();
    let remedy = match &*program {
        "java" | "javac" | "jar" => "JDK 17 or newer (Debian: apt install default-jdk-headless)",
        "mvn" => "Maven and JDK 17 or newer (Debian: apt install maven default-jdk-headless)",
        "micromamba" => "it; it fetches Java 8 from conda-forge for RocketMQ 4.5.2",
        "ps" => "it (Debian: apt install procps)",
        _ => "it",
    };
    match error.kind() {
        ErrorKind::NotFound => anyhow!("`{program}` is not on the PATH: install {remedy}"),
        _ => Error::new(error).context(format!("cannot run `{program}`")),
    }
}
