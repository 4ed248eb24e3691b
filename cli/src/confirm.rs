//! The question before a command changes or deletes something.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use clap::Args;

use crate::output::note;

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = None)]
pub(crate) struct Confirmation {
    /// Do not ask; without a terminal it never does
    #[arg(short, long)]
    yes: bool,
    /// Show what would be done, and do nothing
    #[arg(long, conflicts_with = "yes")]
    pub(crate) dry_run: bool,
}

impl Confirmation {
    /// Says what will be done, and tells whether to go on. Fails if the user declines.
    pub(crate) fn ask(self, plan: &str) -> Result<bool> {
        note(format_args!("This {} {plan}.", if self.dry_run { "would" } else { "will" }));
        if !self.dry_run && !self.yes && io::stdin().is_terminal() {
            note("Go on? [y/N]");
            let mut answer = String::new();
            io::stdin().read_line(&mut answer)?;
            ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was changed");
        }
        Ok(!self.dry_run)
    }
}
