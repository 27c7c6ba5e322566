//! What belongs to the whole process, and so not to the library: its signals and its limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::signal;
use signal_hook::flag;

/// Until writing starts there is nothing to clean up, and a signal ends the process at once, with
/// the status of an error. After that it only sets a flag, so that the writer can undo its work.
#[derive(Clone)]
pub(crate) struct Signals {
    exits_at_once: Arc<AtomicBool>,
    interrupted: Arc<AtomicBool>,
}

impl Signals {
    pub(crate) fn catch() -> Self {
        let (exits_at_once, interrupted) = (Arc::new(AtomicBool::new(true)), Arc::default());
        // A signal that cannot be caught keeps its usual effect.
        for signal in stopping_signals() {
            let status = crate::FAILED.into();
            let _ = flag::register_conditional_shutdown(signal, status, exits_at_once.clone());
            let _ = flag::register(signal, Arc::clone(&interrupted));
        }
        // Caught, a file size limit is an error from the write, like a full disk.
        #[cfg(unix)]
        let _ = flag::register(signal::SIGXFSZ, Arc::default());
        Self { exits_at_once, interrupted }
    }

    pub(crate) fn interrupted(&self) -> Arc<AtomicBool> {
        self.interrupted.clone()
    }

    pub(crate) fn wait_for_clean_up(&self) {
        self.exits_at_once.store(false, Ordering::SeqCst);
    }
}

#[cfg(unix)]
fn stopping_signals() -> Vec<i32> {
    let mut signals = vec![signal::SIGINT, signal::SIGTERM, signal::SIGQUIT];
    // Under `nohup`, a conversion is meant to outlive its terminal.
    if !is_ignored(signal::SIGHUP) {
        signals.push(signal::SIGHUP);
    }
    signals
}

#[cfg(not(unix))]
fn stopping_signals() -> Vec<i32> {
    vec![signal::SIGINT, signal::SIGTERM]
}

#[cfg(unix)]
#[allow(unsafe_code, reason = "only sigaction tells how a signal is handled")]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only writes to it.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}

/// Every shard stays open, and a large model has more than the usual 256 or 1,024.
pub(crate) fn allow_many_open_files() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, getrlimit, setrlimit};

        let mut limit = getrlimit(Resource::Nofile);
        // macOS calls its maximum unlimited, and refuses more than this.
        limit.current = limit.current.max(limit.maximum.or(Some(10_240)));
        // If that is refused, the error comes when a file cannot be opened.
        let _ = setrlimit(Resource::Nofile, limit);
    }
}
