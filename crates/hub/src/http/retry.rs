//! Waiting: between attempts, through an outage, and never past a cancellation.
//!
//! How long a fault is borne depends on what has worked. With no answer yet there is more likely no
//! network than a bad moment, and the user should hear of it at once. After a success, hours of
//! work may be at stake.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tensorferry_store::{Error, ErrorKind, Notice, Result};

use super::Fault;
use crate::lock;
use crate::settings::Settings;

/// How often a waiting thread looks at the cancel flag.
pub(crate) const POLL: Duration = Duration::from_millis(50);
const RETRIES_BEFORE_ANY_ANSWER: u32 = 2;
const RETRIES_BEFORE_ANY_SUCCESS: u32 = 6;
/// With the usual backoff, these last for [`LONGEST_OUTAGE`].
const RETRIES: u32 = 80;
/// Twice the window in which the Hub counts requests.
const LONGEST_OUTAGE: Duration = Duration::from_secs(600);
/// The wait between attempts doubles this many times.
const DOUBLINGS: u32 = 4;
/// A fault is worth a notice once it has outlasted this many retries, or this long.
const QUIET_RETRIES: u32 = 3;
const QUIET_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Retrier {
    settings: Arc<Settings>,
    retries: AtomicU32,
    /// Whether an outage has been announced, so that many threads give one notice.
    is_down: AtomicBool,
    /// A pause that the server asks of one thread holds for all.
    paused_until: Mutex<Instant>,
}

impl Retrier {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            retries: AtomicU32::new(RETRIES_BEFORE_ANY_ANSWER),
            is_down: AtomicBool::new(false),
            paused_until: Mutex::new(Instant::now()),
        }
    }

    /// Repeats `attempt`, ever more slowly, while its fault may pass.
    pub(crate) fn retry<T>(
        &self,
        mut attempt: impl FnMut() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (start, mut failures, mut saw_outage) = (Instant::now(), 0, false);
        loop {
            let fault = match attempt() {
                Ok(value) => {
                    self.succeeded(saw_outage);
                    return Ok(value);
                }
                Err(fault) if fault.may_pass() => fault,
                Err(fault) => return Err(fault),
            };
            if matches!(fault, Fault::Unavailable { .. } | Fault::BrokenOff(_)) {
                self.retries.fetch_max(RETRIES_BEFORE_ANY_SUCCESS, Relaxed);
            }
            let is_late = failures > RETRIES_BEFORE_ANY_ANSWER && start.elapsed() > LONGEST_OUTAGE;
            if is_late || failures >= self.retries.load(Relaxed) {
                return Err(fault);
            }
            if let Fault::Unavailable { error, pause: Some(pause) } = fault {
                self.pause(pause, error)?;
            } else if failures >= QUIET_RETRIES || start.elapsed() > QUIET_TIME {
                self.announce_outage(fault.into());
                saw_outage = true;
            }
            self.sleep(self.settings.backoff.saturating_mul(1 << failures.min(DOUBLINGS)))?;
            failures += 1;
        }
    }

    fn succeeded(&self, saw_outage: bool) {
        self.retries.store(RETRIES, Relaxed);
        if saw_outage && self.is_down.swap(false, Relaxed) {
            self.settings.notify(Notice::note("the Hub answers again").with_code("hub-restored"));
        }
    }

    fn announce_outage(&self, cause: Error) {
        if self.is_down.swap(true, Relaxed) {
            return;
        }
        let mut message = format!("{}; trying again", cause.message());
        if self.retries.load(Relaxed) == RETRIES {
            message += &format!(" for up to {} minutes", LONGEST_OUTAGE.as_secs() / 60);
        }
        self.settings.notify(Notice::warning(message).with_code("hub-outage"));
    }

    /// Holds back every thread's requests for as long as the server asks.
    fn pause(&self, pause: Duration, cause: Error) -> Result<()> {
        let seconds = pause.as_secs();
        if pause > LONGEST_OUTAGE {
            return Err(cause.with_help(format!("it asks for a pause of {seconds} seconds")));
        }
        // The server rounds to whole seconds, so a little more is needed to be sure.
        let margin = self.settings.backoff.saturating_mul(2).min(Duration::from_secs(1));
        let now = Instant::now();
        let mut until = lock(&self.paused_until);
        let is_new = *until <= now;
        *until = (now + pause + margin).max(*until);
        drop(until);
        if is_new {
            let message = format!("{}; waiting {seconds} s, as it asks", cause.message());
            self.settings.notify(Notice::warning(message).with_code("hub-rate-limit"));
        }
        Ok(())
    }

    /// Returns once no pause is in force.
    pub(super) fn await_turn(&self) -> Result<()> {
        let until = *lock(&self.paused_until);
        self.sleep(until.saturating_duration_since(Instant::now()))
    }

    fn sleep(&self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            self.check_cancel()?;
            match duration.saturating_sub(start.elapsed()) {
                Duration::ZERO => return Ok(()),
                left => std::thread::sleep(left.min(POLL)),
            }
        }
    }

    /// Runs `work` on a thread of its own, so that a silent socket cannot delay a cancellation.
    pub(crate) fn cancellable<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, outcome) = mpsc::channel();
        std::thread::Builder::new().spawn(move || sender.send(work()))?;
        loop {
            match outcome.recv_timeout(POLL) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) => self.check_cancel()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::new(ErrorKind::Io, "the request failed unexpectedly"));
                }
            }
        }
    }

    pub(crate) fn check_cancel(&self) -> Result<()> {
        if self.settings.cancel.load(Relaxed) {
            return Err(Error::new(ErrorKind::Cancelled, "the download was cancelled"));
        }
        Ok(())
    }
}
