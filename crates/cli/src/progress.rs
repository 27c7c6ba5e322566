//! The progress bar.

use std::sync::Once;

use indicatif::{ProgressBar, ProgressStyle};
use tensorferry::{Opener, Writer};

use crate::process::Signals;

pub(crate) struct Progress {
    bar: ProgressBar,
    signals: Signals,
}

impl Progress {
    /// The bar is drawn only on a terminal.
    pub(crate) fn new(quiet: bool, signals: &Signals) -> Self {
        let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        let template =
            "{wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}";
        bar.set_style(
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
        );
        Self { bar, signals: signals.clone() }
    }

    /// Shows the Hub's notices above the bar, and lets a signal end its waits.
    pub(crate) fn listen(&self, opener: Opener) -> Opener {
        let bar = self.bar.clone();
        let show = move |notice: &_| bar.suspend(|| crate::show::notices([notice]));
        opener.cancel_on(self.signals.interrupted()).on_notice(show)
    }

    pub(crate) fn watch(&self, writer: Writer) -> Writer {
        let (bar, signals, start) = (self.bar.clone(), self.signals.clone(), Once::new());
        writer.cancel_on(signals.interrupted()).on_progress(move |done, total| {
            start.call_once(|| {
                signals.wait_for_clean_up();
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
