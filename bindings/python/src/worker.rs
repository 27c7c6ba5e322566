//! Running a job without the interpreter's lock, while the caller watches for signals.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use pyo3::panic::PanicException;
use pyo3::prelude::*;
use tensorferry::{Opener, Result};
use tensorferry_cli::Control;

/// How soon Ctrl-C is noticed.
const GLANCE: Duration = Duration::from_millis(50);

enum Event<T> {
    /// The code and the message of a notice that cannot wait for the report.
    Notice(String, String),
    Done(Result<T>),
}

/// Runs `job` on a thread of its own. If a signal's handler raises, the job is cancelled; one that
/// is not writing is left to stop by itself, since it may be waiting for the network.
pub(crate) fn run<T: Send + 'static>(
    py: Python<'_>,
    job: impl FnOnce(Opener, &Control) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut events) = mpsc::channel();
    let control = Control::default();
    let shared = control.clone();
    let worker = thread::Builder::new().spawn(move || {
        let result = job(opener(sender.clone()), &shared);
        // The caller may have gone.
        let _ = sender.send(Event::Done(result));
    })?;

    loop {
        let events = &mut events;
        let went_on = match py.detach(move || events.recv_timeout(GLANCE)) {
            Ok(Event::Done(result)) => return result.map_err(crate::raise),
            Ok(Event::Notice(code, message)) => warn(py, &code, &message),
            Err(RecvTimeoutError::Timeout) => py.check_signals(),
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PanicException::new_err("tensorferry has a bug, and stopped"));
            }
        };
        if let Err(exception) = went_on {
            if control.cancel() {
                let _ = py.detach(|| worker.join());
            }
            return Err(exception);
        }
    }
}

fn opener<T: Send + 'static>(events: Sender<Event<T>>) -> Opener {
    Opener::new().on_notice(move |notice| {
        let _ = events.send(Event::Notice(
            notice.code().to_owned(),
            tensorferry_cli::Spelling::Keywords.text(&notice.message),
        ));
    })
}

fn warn(py: Python<'_>, code: &str, message: &str) -> PyResult<()> {
    py.import("tensorferry._errors")?.call_method1("warn", (code, message))?;
    Ok(())
}
