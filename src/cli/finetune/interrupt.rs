//! Ctrl-C, and the signal with which schedulers end a job.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use tightrope::{Error, ErrorKind, Result};

use crate::SIGNALLED;
use crate::output::Output;

const POLL: Duration = Duration::from_millis(100);
/// Signals this close to the first are the same request, sent to the process and to its group.
const ECHO: Duration = Duration::from_secs(1);

/// The signal that has asked the run to stop, if one has.
#[derive(Default)]
pub struct Interrupt(Arc<AtomicUsize>);

impl Interrupt {
    /// From now on the first signal only asks. A second Ctrl-C ends the process at once.
    pub fn catch(&self, output: Output) -> Result<()> {
        let latest = Arc::new(AtomicUsize::new(0));
        for (signal, flag) in [(SIGINT, &self.0), (SIGTERM, &self.0), (SIGINT, &latest)] {
            signal_hook::flag::register_usize(signal, flag.clone(), signal as usize).map_err(
                |error| Error::new(ErrorKind::Io, format!("cannot catch Ctrl-C: {error}")),
            )?;
        }
        let asked = self.0.clone();
        std::thread::spawn(move || {
            wait_for(&asked);
            output.note("stopping after this step and a save; Ctrl-C again stops without either");
            sleep(ECHO);
            latest.store(0, SeqCst);
            wait_for(&latest);
            std::process::exit(i32::from(SIGNALLED) + SIGINT);
        });
        Ok(())
    }

    pub fn signal(&self) -> Option<u8> {
        Some(self.0.load(SeqCst) as u8).filter(|&signal| signal != 0)
    }
}

fn wait_for(flag: &AtomicUsize) {
    while flag.load(SeqCst) == 0 {
        sleep(POLL);
    }
}
