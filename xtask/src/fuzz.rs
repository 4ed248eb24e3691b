//! Runs the targets in `xtask/fuzz` with cargo-fuzz.

use std::fmt;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::ValueEnum;
use serde::Deserialize;

use crate::cargo;
use crate::command::{spawn, workspace};
use crate::jvm::cache;

/// A fuzz target. Displays as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Target {
    /// Frames, in both header encodings
    Frame,
    /// The fields of every header
    Header,
    /// Stored messages, batches and compressed bodies
    Stored,
    /// Routes and the other JSON bodies
    Json,
    /// Addresses, offset ids and recall handles
    Address,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Target {
    /// The inputs to start from: captured frames or their bodies, and for what the captures lack,
    /// the lines of a file in `xtask/fuzz/seeds`.
    pub fn seeds(self) -> Result<Vec<Vec<u8>>> {
        let mut seeds: Vec<Vec<u8>> = Vec::new();
        for capture in captures()? {
            let wire = BASE64_STANDARD.decode(&capture.wire)?;
            let header_length = u32::from_be_bytes([0, wire[5], wire[6], wire[7]]) as usize;
            let body = &wire[8 + header_length..];
            match (self, capture.compression_flags()) {
                (Self::Frame | Self::Header, _) => seeds.push(wire),
                (Self::Json, _) if body.starts_with(b"{") => seeds.push(body.into()),
                (Self::Stored, Some(flags)) => seeds.push([&flags.to_be_bytes(), body].concat()),
                (Self::Stored, None) if capture.has_records() => seeds.push(body.into()),
                _ => {}
            }
        }
        if matches!(self, Self::Json | Self::Address) {
            let text =
                fs::read_to_string(workspace().join(format!("xtask/fuzz/seeds/{self}.txt")))?;
            seeds.extend(text.lines().map(Vec::from));
        }
        seeds.sort();
        seeds.dedup();
        Ok(seeds)
    }
}

/// A row of the protocol crate's captured frames.
#[derive(Deserialize)]
struct Capture {
    name: String,
    wire: String,
}

impl Capture {
    fn has_records(&self) -> bool {
        let names = ["pull_response", "check_transaction_state_request", "send_batch_request"];
        names.iter().any(|name| self.name.starts_with(name))
    }

    /// The system flags that mark its body as compressed, if it is.
    fn compression_flags(&self) -> Option<i32> {
        let formats = [("lz4_request", 0x101), ("zstd_request", 0x201), ("zlib_request", 0x301)];
        formats.into_iter().find(|(name, _)| self.name.contains(name)).map(|(_, flags)| flags)
    }
}

fn captures() -> Result<Vec<Capture>> {
    let text = fs::read_to_string(workspace().join("protocol/tests/protocol/frames.jsonl"))?;
    text.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

/// Runs each target for this long, going on after a finding. The corpus and any failing inputs
/// stay under `target/xtask/fuzz`, so a later run goes on from there.
pub fn run(targets: &[Target], seconds: u32) -> Result<()> {
    let has_tool = cargo().args(["fuzz", "--version"]).output()?.status.success();
    ensure!(has_tool, "cargo-fuzz is missing: run `cargo install cargo-fuzz`");
    let mut failed: Vec<String> = Vec::new();
    for &target in targets {
        let folder = cache()?.join("fuzz").join(target.to_string());
        let corpus = folder.join("corpus");
        fs::create_dir_all(&corpus)?;
        for (index, seed) in target.seeds()?.iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed)?;
        }
        eprintln!("Fuzzing {target} for {seconds} s");
        let mut command = fuzzer(target, &folder, seconds);
        if !spawn(&mut command)?.wait().context("cannot wait for cargo-fuzz")?.success() {
            failed.push(target.to_string());
        }
    }
    ensure!(failed.is_empty(), "fuzzing failed for: {}", failed.join(", "));
    Ok(())
}

fn fuzzer(target: Target, folder: &Path, seconds: u32) -> Command {
    let mut command = cargo();
    // The decoders have no `unsafe`, so they need no sanitizer, and with it no nightly toolchain.
    command.args([
        "fuzz",
        "run",
        "--fuzz-dir=xtask/fuzz",
        "--sanitizer=none",
        "--debug-assertions",
    ]);
    command.arg("--features=targets,libfuzzer-sys/link_libfuzzer");
    // Coverage instrumentation does not link under LTO.
    command.env("CARGO_PROFILE_RELEASE_LTO", "off");
    command.arg(target.to_string()).arg(folder.join("corpus")).arg("--");
    command.arg(format!("-max_total_time={seconds}"));
    command.arg(format!("-artifact_prefix={}/", folder.display()));
    command.args(["-max_len=8192", "-timeout=10", "-print_final_stats=1"]);
    command
}
