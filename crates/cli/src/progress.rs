//! The progress bar, and stopping cleanly on a signal.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};

use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::signal;
use tensorferry::{Opener, Writer};

#[cfg(unix)]
const STOPPING: [i32; 4] = [signal::SIGINT, signal::SIGTERM, signal::SIGHUP, signal::SIGQUIT];
#[cfg(not(unix))]
const STOPPING: [i32; 2] = [signal::SIGINT, signal::SIGTERM];

pub(crate) struct Progress {
    bar: ProgressBar,
    interrupted: Arc<AtomicBool>,
}

impl Progress {
    /// The bar is drawn only on a terminal.
    pub(crate) fn new(quiet: bool) -> Self {
        let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        let template =
            "{wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}";
        bar.set_style(
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
        );
        Self { bar, interrupted: Arc::default() }
    }

    pub(crate) fn interrupted(&self) -> Arc<AtomicBool> {
        self.interrupted.clone()
    }

    /// Shows the Hub's notices above the bar, and lets a signal end its waits.
    pub(crate) fn listen(&self, opener: Opener) -> Opener {
        let bar = self.bar.clone();
        let show = move |notice: &_| bar.suspend(|| crate::show::notices([notice]));
        opener.cancel_on(self.interrupted()).on_notice(show)
    }

    pub(crate) fn watch(&self, writer: Writer) -> Writer {
        let (bar, interrupted, start) = (self.bar.clone(), self.interrupted(), Once::new());
        writer.cancel_on(self.interrupted()).on_progress(move |done, total| {
            // Until writing starts there is nothing to clean up, and a signal should end the process at once.
            start.call_once(|| {
                catch_signals(&interrupted);
                bar.set_length(total);
            });
            bar.set_position(done);
        })
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn catch_signals(interrupted: &Arc<AtomicBool>) {
    // A signal that cannot be caught keeps its usual effect.
    for signal in STOPPING {
        let _ = signal_hook::flag::register(signal, interrupted.clone());
    }
    // Caught, a file size limit is an error from the write, like a full disk.
    #[cfg(unix)]
    let _ = signal_hook::flag::register(signal::SIGXFSZ, Arc::default());
}
