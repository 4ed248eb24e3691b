//! Reasons from outside to stop.

use std::io;

#[cfg(windows)]
use tokio::signal::windows;

/// Ctrl-C and SIGTERM, or what stands for them on Windows. From its creation on they no longer end
/// the process.
pub(crate) struct Interrupts {
    #[cfg(unix)]
    signals: [tokio::signal::unix::Signal; 2],
    #[cfg(windows)]
    events: (windows::CtrlC, windows::CtrlBreak, windows::CtrlClose, windows::CtrlShutdown),
}

#[cfg(unix)]
impl Interrupts {
    pub(crate) fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { signals: [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?] })
    }

    /// Waits for one, and gives the exit status that shells use for it.
    pub(crate) async fn next(&mut self) -> u8 {
        let [interrupt, terminate] = &mut self.signals;
        tokio::select! {
            _ = interrupt.recv() => 130,
            _ = terminate.recv() => 143,
        }
    }
}

#[cfg(windows)]
impl Interrupts {
    pub(crate) fn new() -> io::Result<Self> {
        use windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown};
        Ok(Self { events: (ctrl_c()?, ctrl_break()?, ctrl_close()?, ctrl_shutdown()?) })
    }

    pub(crate) async fn next(&mut self) -> u8 {
        let (ctrl_c, ctrl_break, window_closed, shutdown) = &mut self.events;
        tokio::select! {
            _ = ctrl_c.recv() => 130,
            _ = ctrl_break.recv() => 143,
            _ = window_closed.recv() => 143,
            _ = shutdown.recv() => 143,
        }
    }
}

/// For a command that runs until it is stopped: an interrupt, or the end of the program that reads
/// its output, is its normal end.
pub(crate) fn exit_when_stopped() -> io::Result<()> {
    let mut interrupts = Interrupts::new()?;
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupts.next() => {}
            () = output_closed() => {}
        }
        std::process::exit(0)
    });
    Ok(())
}

/// Ends when the program that reads our output has. Without this, `| head` would wait for a message
/// whose write could fail.
pub(crate) async fn output_closed() {
    #[cfg(unix)]
    if tokio::task::spawn_blocking(wait_for_output_to_close).await.unwrap_or(false) {
        return;
    }
    std::future::pending().await
}

#[cfg(unix)]
fn wait_for_output_to_close() -> bool {
    use rustix::event::{PollFd, PollFlags, poll};
    let stdout = io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    let _ = rustix::io::retry_on_intr(|| poll(&mut watched, None));
    watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}
