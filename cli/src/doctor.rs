//! `rktmq doctor`.

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use rktmq_producer::{Error, Finding, FindingKind, Severity};
use serde_json::json;

use crate::connection::Connection;
use crate::output::{Output, OutputOption, is_closed_pipe, note};

#[derive(Args)]
pub(crate) struct Doctor {
    /// Check this topic's route and brokers [default: all brokers]
    #[arg(short, long)]
    topic: Option<String>,
    /// Also find out why this consumer group is not consuming
    #[arg(short, long)]
    group: Option<String>,
    #[command(flatten)]
    output: OutputOption,
    #[command(flatten)]
    connection: Connection,
}

impl Doctor {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let client = self.connection.builder()?.connect_lazy()?;
        let mut findings = client.diagnose(self.topic.as_deref()).await?;
        let mut unchecked: Option<Error> = None;
        if let Some(group) = &self.group {
            match client.group(group).diagnose(self.topic.as_deref()).await {
                Ok(more) => findings.extend(more),
                // The findings so far most likely say why.
                Err(error) => {
                    unchecked = Some(error.context(format!("cannot check group {group}")))
                }
            }
        }
        let mut output = self.output.open();
        let printed = findings.iter().try_for_each(|finding| print(&mut output, finding));
        let count = |severity| findings.iter().filter(|found| found.severity == severity).count();
        let (faults, warnings) = (count(Severity::Fault), count(Severity::Warning));
        match printed.and_then(|()| output.flush()).map_err(Into::into) {
            Ok(()) => note(format_args!("faults: {faults}, warnings: {warnings}")),
            // The exit status is still the verdict.
            Err(error) if is_closed_pipe(&error) => {}
            Err(error) => return Err(error),
        }
        unchecked.map_or(Ok(u8::from(faults > 0).into()), |error| Err(error.into()))
    }
}

fn print(output: &mut Output, finding: &Finding) -> io::Result<()> {
    let Finding { kind, subject, detail, .. } = finding;
    let severity = finding.severity.name();
    let remedy = finding.remedy.map(|remedy| match options_for(*kind) {
        Some(options) => format!("{remedy} ({options})"),
        None => remedy.into(),
    });
    if output.is_json() {
        return output.json(&json!({
            "severity": severity, "kind": kind.name(),
            "subject": subject, "detail": detail, "remedy": remedy,
        }));
    }
    output.text(format_args!("{severity:8} {subject}: {detail}"))?;
    remedy.map_or(Ok(()), |remedy| output.text(format_args!("{:8} remedy: {remedy}", "")))
}

fn options_for(kind: FindingKind) -> Option<&'static str> {
    Some(match kind {
        FindingKind::TlsRequired => "--tls, --tls-ca",
        FindingKind::UntrustedCertificate => "--tls-ca",
        FindingKind::UnverifiableCertificate | FindingKind::OtherCertificate => "--tls-server-cert",
        FindingKind::WrongServerName => "--tls-server-name",
        FindingKind::ClientCertificateRefused => "--tls-cert, --tls-key",
        FindingKind::CredentialsMissing | FindingKind::CredentialsRefused => {
            "RKTMQ_ACCESS_KEY, RKTMQ_SECRET_KEY"
        }
        FindingKind::TopicMissing | FindingKind::TopicNotYetCreated => "rktmq topic create",
        FindingKind::OffsetBeyondEnd => "rktmq group reset",
        FindingKind::StuckOffset => "rktmq group skip --id",
        FindingKind::DeadLetters => "rktmq read, rktmq group redrive",
        FindingKind::GroupNotOnBroker => "rktmq group create",
        _ => return None,
    })
}
