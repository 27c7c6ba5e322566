//! The progress bar.

use indicatif::{ProgressBar, ProgressStyle};
use tensorferry::{Opener, Workers, Writer};

use crate::process::Signals;

const BYTES: &str = "{wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}";
const TENSORS: &str = "{wide_bar} {pos}/{len} tensors {eta}";

pub(crate) struct Progress {
    bar: ProgressBar,
    signals: Signals,
}

impl Progress {
    /// The bar is drawn only on a terminal.
    pub(crate) fn new(quiet: bool, signals: &Signals) -> Self {
        let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        Self { bar, signals: signals.clone() }
    }

    /// Shows the Hub's notices above the bar, and lets a signal end its waits.
    pub(crate) fn listen(&self, opener: Opener) -> Opener {
        let bar = self.bar.clone();
        let show = move |notice: &_| bar.suspend(|| crate::show::notices([notice]));
        opener.cancel_on(self.signals.interrupted()).on_notice(show)
    }

    /// Shows how many tensors have been read.
    pub(crate) fn count(&self, workers: Workers) -> Workers {
        let bar = self.bar.clone();
        workers.on_progress(move |done, total| advance(&bar, TENSORS, done as u64, total as u64))
    }

    /// Shows that too, and then how much has been written.
    pub(crate) fn watch(&self, writer: Writer) -> Writer {
        let (bar, signals) = (self.bar.clone(), self.signals.clone());
        let workers = self.count(writer.workers().clone()).cancel_on(signals.interrupted());
        writer.with_workers(workers).on_progress(move |done, total| {
            signals.wait_for_clean_up();
            advance(&bar, BYTES, done, total);
        })
    }
}

/// Each pass has a bar of its own, which is cleared at its end for what is printed next.
fn advance(bar: &ProgressBar, template: &str, done: u64, total: u64) {
    if bar.length() != Some(total) || (bar.is_finished() && done <= 1) {
        bar.reset();
        bar.set_length(total);
        bar.set_style(
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
        );
    }
    bar.set_position(done);
    if done == total {
        bar.finish_and_clear();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
